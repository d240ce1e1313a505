#include "cc/cuda/scalars.h"

#include <algorithm>

#include "cc/cuda/launch.h"

namespace tf_optim::cuda {

void RunScalars(const ScalarProgram& program, void* scratch, void* handle) {
  const ActiveStream stream(handle);
  CUfunc_st* kernel = stream.Load({Program::kScalars});
  Passage passage = {static_cast<Cell*>(scratch), 0, {}};
  const std::vector<Instruction>& all = program.instructions;
  for (size_t first = 0; first < all.size(); first += passage.count) {
    passage.count = std::min<size_t>(all.size() - first, Passage::kCapacity);
    std::copy_n(all.begin() + first, passage.count, passage.instructions);
    stream.Launch(kernel, 1, &passage);
  }
}

}  // namespace tf_optim::cuda
