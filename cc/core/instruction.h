// One line of a scalar program. cc/host/scalars.h describes the programs. Plain data, like types.h.
#ifndef TF_OPTIM_CORE_INSTRUCTION_H_
#define TF_OPTIM_CORE_INSTRUCTION_H_

#include "cc/core/types.h"

namespace tf_optim {

// A float of either width is held as a double, and a bool as 0 or 1.
union Cell {
  double real;
  int64_t whole;
};

// Each operation, with its number of operands and whether it takes integers and bools too.
// clang-format off
#define TF_OPTIM_OPERATIONS(X)                                                                  \
  X(load, 0, true) X(store, 1, true) X(copy, 1, true) X(select, 3, true)                        \
  X(add, 2, true) X(subtract, 2, true) X(multiply, 2, true) X(minimum, 2, true)                 \
  X(maximum, 2, true) X(equal, 2, true) X(not_equal, 2, true) X(less, 2, true)                  \
  X(less_equal, 2, true) X(sum, 1, true) X(least, 1, true) X(greatest, 1, true)                 \
  X(from_integer, 1, false) X(is_finite, 1, false) X(divide, 2, false) X(modulo, 2, false)      \
  X(power, 2, false) X(sqrt, 1, false) X(exp, 1, false) X(log, 1, false) X(cos, 1, false)       \
  X(sinh, 1, false) X(asinh, 1, false) X(floor, 1, false) X(abs, 1, false) X(to_integer, 1, false)
// clang-format on

enum class Operation : uint8_t {
#define TF_OPTIM_NAME(name, operands, integers) name,
  TF_OPTIM_OPERATIONS(TF_OPTIM_NAME)
#undef TF_OPTIM_NAME
};

// Element i is in cell `first + i * stride`.
struct Cells {
  int32_t first;
  int32_t stride;
};

// A reduction's element i combines `length` cells, which start at its operand's and are `step`
// apart.
struct Fold {
  int32_t length;
  int32_t step;
};

struct Instruction {
  Operation operation;
  DType dtype;  // kUInt8 stands for bool
  uint16_t count;
  int32_t target;  // the first of `count` cells
  Cells a;
  Cells b;
  union {
    Cells c;
    Fold fold;
    void* array;  // of a load or a store
  };
};

// As many instructions as any CUDA driver takes in a kernel's argument.
struct Passage {
  static constexpr int kCapacity = 127;

  Cell* cells;
  int64_t count;
  Instruction instructions[kCapacity];
};

static_assert(sizeof(Passage) <= 4096);

}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_INSTRUCTION_H_
