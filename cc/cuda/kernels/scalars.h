// The kernel that runs a passage of a scalar program.
#include "cc/core/scalars.h"
#include "cc/cuda/kernels/table.h"

namespace tf_optim {

// One block, whose barrier makes each instruction's cells visible to the next.
extern "C" __global__ void __launch_bounds__(kThreads)
    tf_optim_scalars(Passage const __grid_constant__ passage) {
  for (int k = 0; k < passage.count; ++k) {
    const Instruction& in = passage.instructions[k];
    for (int i = threadIdx.x; i < in.count; i += kThreads) RunElement(in, i, passage.cells);
    __syncthreads();
  }
}

}  // namespace tf_optim
