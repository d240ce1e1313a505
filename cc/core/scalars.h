// Runs one instruction of a scalar program.
#ifndef TF_OPTIM_CORE_SCALARS_H_
#define TF_OPTIM_CORE_SCALARS_H_

#include "cc/core/instruction.h"
#include "cc/core/target.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

TF_OPTIM_INLINE bool IsReal(DType dtype) {
  return dtype == DType::kFloat64 || dtype == DType::kFloat32;
}

// For + - * / and the root, rounding twice gives just what float32 arithmetic does.
TF_OPTIM_INLINE Cell Real(double x, DType dtype) {
  return {dtype == DType::kFloat32 ? static_cast<float>(x) : x};
}

TF_OPTIM_INLINE Cell Whole(int64_t x) {
  Cell cell;
  cell.whole = x;
  return cell;
}

// With the divisor's sign, as in Python.
TF_OPTIM_INLINE double Modulo(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (b < 0) != (rest < 0) ? rest + b : rest;
}

TF_OPTIM_INLINE Cell OnReals(Operation operation, DType dtype, double a, double b) {
  // clang-format off
  switch (operation) {
    case Operation::add: case Operation::sum: return Real(a + b, dtype);
    case Operation::subtract: return Real(a - b, dtype);
    case Operation::multiply: return Real(a * b, dtype);
    case Operation::divide: return Real(a / b, dtype);
    case Operation::modulo: return Real(Modulo(a, b), dtype);
    case Operation::minimum: case Operation::least: return {b != b ? b : Min(a, b)};
    case Operation::maximum: case Operation::greatest: return {b != b ? b : Max(a, b)};
    case Operation::power: return Real(pow(a, b), dtype);
    case Operation::sqrt: return Real(sqrt(a), dtype);
    case Operation::exp: return Real(exp(a), dtype);
    case Operation::log: return Real(log(a), dtype);
    case Operation::cos: return Real(cos(a), dtype);
    case Operation::sinh: return Real(sinh(a), dtype);
    case Operation::asinh: return Real(asinh(a), dtype);
    case Operation::floor: return {floor(a)};
    case Operation::abs: return {fabs(a)};
    case Operation::equal: return Whole(a == b);
    case Operation::not_equal: return Whole(a != b);
    case Operation::less: return Whole(a < b);
    case Operation::less_equal: return Whole(a <= b);
    case Operation::is_finite: return Whole(a - a == 0);
    case Operation::to_integer: return Whole(fabs(a) < 0x1p63 ? static_cast<int64_t>(a) : -1 - int64_t{0x7fffffffffffffff});
    default: return Real(a, dtype);
  }
  // clang-format on
}

// An overflow wraps around.
TF_OPTIM_INLINE Cell OnWholes(Operation operation, int64_t a, int64_t b) {
  const uint64_t x = a, y = b;
  // clang-format off
  switch (operation) {
    case Operation::add: case Operation::sum: return Whole(x + y);
    case Operation::subtract: return Whole(x - y);
    case Operation::multiply: return Whole(x * y);
    case Operation::minimum: case Operation::least: return Whole(Min(a, b));
    case Operation::maximum: case Operation::greatest: return Whole(Max(a, b));
    case Operation::equal: return Whole(a == b);
    case Operation::not_equal: return Whole(a != b);
    case Operation::less: return Whole(a < b);
    case Operation::less_equal: return Whole(a <= b);
    default: return Whole(a);
  }
  // clang-format on
}

TF_OPTIM_INLINE Cell LoadCell(const void* array, DType dtype, int i) {
  if (dtype == DType::kFloat32) return {static_cast<const float*>(array)[i]};
  if (dtype == DType::kUInt8) return Whole(static_cast<const uint8_t*>(array)[i] != 0);
  return static_cast<const Cell*>(array)[i];
}

TF_OPTIM_INLINE void StoreCell(Cell x, void* array, DType dtype, int i) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[i] = static_cast<float>(x.real);
  } else if (dtype == DType::kUInt8) {
    static_cast<uint8_t*>(array)[i] = x.whole != 0;
  } else {
    static_cast<Cell*>(array)[i] = x;
  }
}

TF_OPTIM_INLINE bool IsReduction(Operation operation) {
  return operation == Operation::sum || operation == Operation::least ||
         operation == Operation::greatest;
}

// Element `i` of an instruction. It reads only cells that earlier instructions wrote, so the
// elements may run in any order or at once. One thread makes a whole sum, from first to last.
TF_OPTIM_INLINE void RunElement(const Instruction& in, int i, Cell* cells) {
  const auto at = [&](Cells from) { return cells + from.first + i * from.stride; };
  Cell* result = cells + in.target + i;
  if (in.operation == Operation::load) {
    *result = LoadCell(in.array, in.dtype, i);
  } else if (in.operation == Operation::store) {
    StoreCell(*at(in.a), in.array, in.dtype, i);
  } else if (in.operation == Operation::select) {
    *result = *at(at(in.a)->whole != 0 ? in.b : in.c);
  } else if (in.operation == Operation::from_integer) {
    const int64_t x = at(in.a)->whole;
    result->real = in.dtype == DType::kFloat32 ? static_cast<float>(x) : static_cast<double>(x);
  } else {
    const bool folds = IsReduction(in.operation);
    Cell x = *at(in.a);
    for (int k = 1; k < (folds ? in.fold.length : 2); ++k) {
      const Cell y = folds ? at(in.a)[k * in.fold.step] : *at(in.b);
      x = IsReal(in.dtype) ? OnReals(in.operation, in.dtype, x.real, y.real)
                           : OnWholes(in.operation, x.whole, y.whole);
    }
    *result = x;
  }
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_SCALARS_H_
