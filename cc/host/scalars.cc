#include "cc/host/scalars.h"

#include "cc/core/scalars.h"
#include "cc/host/words.h"

namespace tf_optim {
namespace {

constexpr int64_t kMaxCells = 1 << 24;

struct OperationInfo {
  std::string_view name;
  Operation operation;
  int operands;
  bool takes_integers;
};

const OperationInfo& FindOperation(std::string_view name) {
#define TF_OPTIM_INFO(name, operands, integers) {#name, Operation::name, operands, integers},
  static constexpr OperationInfo kOperations[] = {TF_OPTIM_OPERATIONS(TF_OPTIM_INFO)};
#undef TF_OPTIM_INFO
  for (const OperationInfo& info : kOperations) {
    if (info.name == name) return info;
  }
  Refuse("program: unknown operation '", name, "'");
}

std::string_view NameOf(DType dtype) { return dtype == DType::kUInt8 ? "bool" : Describe(dtype); }

DType FindDType(std::string_view name) {
  for (DType dtype : {DType::kFloat64, DType::kFloat32, DType::kInt64, DType::kUInt8}) {
    if (NameOf(dtype) == name) return dtype;
  }
  Refuse("program: unknown dtype '", name, "'");
}

// `filled` is the number of cells before it.
Instruction ParseLine(const std::string_view whole, int64_t filled) {
  std::string_view line = whole;
  const auto number = [&](const char* key, int64_t lowest, int64_t highest) {
    return static_cast<int32_t>(NumberIn("program", key, Take(line, ' '), lowest, highest));
  };
  const OperationInfo& info = FindOperation(Take(line, ' '));
  Instruction in = {};
  in.operation = info.operation;
  in.dtype = FindDType(Take(line, ' '));
  if (!info.takes_integers && !IsReal(in.dtype)) Refuse("program: '", whole, "' needs floats");
  in.count = number("a count", 1, kMaxCount);
  in.target = filled;

  Cells operands[3] = {};  // one that is not there is cell 0, which is filled if any other is
  for (int k = 0; k < info.operands; ++k) {
    operands[k] = {number("a cell", 0, kMaxCells), number("a stride", -kMaxCells, kMaxCells)};
  }
  in.a = operands[0], in.b = operands[1], in.c = operands[2];
  int64_t reach = 0;
  if (IsReduction(in.operation)) {
    in.fold = {number("a length", 1, kMaxCount), number("a step", -kMaxCells, kMaxCells)};
    reach = int64_t{in.fold.length - 1} * in.fold.step;
  }
  if (!line.empty()) Refuse("program: '", whole, "' has too many numbers");
  for (int k = 0; k < info.operands; ++k) {
    const int64_t first = operands[k].first,
                  last = first + int64_t{in.count - 1} * operands[k].stride;
    if (Min(first, last) + Min<int64_t>(reach, 0) < 0 ||
        Max(first, last) + Max<int64_t>(reach, 0) >= filled) {
      Refuse("program: '", whole, "' reads outside the ", filled, " cells that are filled");
    }
  }
  return in;
}

void Attach(ScalarProgram& program, Operation operation, const char* role,
            const std::vector<Array>& arrays) {
  size_t k = 0;
  for (Instruction& in : program.instructions) {
    if (in.operation != operation || k++ >= arrays.size()) continue;
    const Array& array = arrays[k - 1];
    if (array.dtype != in.dtype || ElementCount(array.shape) != in.count) {
      Refuse("program: ", role, " ", k - 1, " must hold ", in.count, " of ", NameOf(in.dtype),
             ", got ", NameOf(array.dtype), " of shape ", Describe(array.shape));
    }
    in.array = array.data;
  }
  if (k != arrays.size()) Refuse("program: it has ", k, " ", role, "s, got ", arrays.size());
}

}  // namespace

ScalarProgram ParseScalars(std::string_view text) {
  ScalarProgram program;
  do {
    const Instruction in = ParseLine(Take(text, '\n'), program.cell_count);
    program.instructions.push_back(in);
    if (in.operation != Operation::store) program.cell_count += in.count;
    if (program.cell_count > kMaxCells) Refuse("program: it fills over ", kMaxCells, " cells");
  } while (!text.empty());
  return program;
}

ScalarProgram BindScalars(ScalarProgram program, const std::vector<Array>& inputs,
                          const std::vector<Array>& outputs) {
  Attach(program, Operation::load, "input", inputs);
  Attach(program, Operation::store, "output", outputs);
  return program;
}

void RunScalars(const ScalarProgram& program, void* scratch) {
  for (const Instruction& in : program.instructions) {
    for (int i = 0; i < in.count; ++i) RunElement(in, i, static_cast<Cell*>(scratch));
  }
}

}  // namespace tf_optim
