// A scalar program: the small arithmetic around a step, as text, so that one launch can run it.
//
// A program fills a row of cells from the start, and never changes one. Each line is
//
//   OPERATION DTYPE COUNT [FIRST STRIDE]... [LENGTH STEP]
//
// and appends COUNT results. Element i of an operand is the cell FIRST + i * STRIDE, which an
// earlier line must have filled. cc/core/instruction.h lists the operations. DTYPE is float64,
// float32, int64 or bool: that of the operands, or for `copy` and `from_integer` of the result.
//
//   load                  appends the whole of the next input
//   store                 writes the whole of the next output, and appends nothing
//   select                its first operand is the condition
//   sum, least, greatest  each result combines LENGTH cells, which are STEP apart
#ifndef TF_OPTIM_HOST_SCALARS_H_
#define TF_OPTIM_HOST_SCALARS_H_

#include <string_view>

#include "cc/core/instruction.h"
#include "cc/host/array.h"

namespace tf_optim {

constexpr int64_t kMaxCount = 0xffff;

struct ScalarProgram {
  std::vector<Instruction> instructions;
  int64_t cell_count = 0;

  int64_t ScratchBytes() const { return cell_count * sizeof(Cell); }
};

// Both throw std::invalid_argument. Whatever passes the two stays inside its arrays and cells.
ScalarProgram ParseScalars(std::string_view text);
// A bool array has the dtype kUInt8.
ScalarProgram BindScalars(ScalarProgram program, const std::vector<Array>& inputs,
                          const std::vector<Array>& outputs);

// Runs a bound program on this thread.
void RunScalars(const ScalarProgram& program, void* scratch);

}  // namespace tf_optim

#endif  // TF_OPTIM_HOST_SCALARS_H_
