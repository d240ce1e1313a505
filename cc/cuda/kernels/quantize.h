// The kernel that rounds to a simulated format.
#include "cc/core/quantize.h"
#include "cc/cuda/kernels/lanes.h"

namespace tf_optim {

// A warp rounds one tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    tf_optim_quantize(QuantizeCall const __grid_constant__ call) {
  const int64_t tile = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (tile * kTile < call.size) QuantizeRange<WarpLanes>(call, tile, tile + 1);
}

}  // namespace tf_optim
