// Adds up the sums of all the threads of a block.
//
// No sum uses atomics. Lanes, warps and chunks are each added in a fixed order, so the same call
// always gives the same bits.
#ifndef TF_OPTIM_CUDA_KERNELS_BLOCK_SUM_H_
#define TF_OPTIM_CUDA_KERNELS_BLOCK_SUM_H_

#include "cc/cuda/kernels/lanes.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Sums from number kUsed on are zero.
template <int kUsed>
TF_OPTIM_INLINE void StoreBlockTotal(const Sums& own, Sums& result) {
  __shared__ Sums of_warp[kWarps];
  TF_OPTIM_UNROLL
  for (int k = 0; k < kSumCount; ++k) {
    const double total = k < kUsed ? WarpLanes::Total(own.value[k]) : 0;
    if (WarpLanes::Leader()) of_warp[threadIdx.x / kWarpSize].value[k] = total;
  }
  __syncthreads();
  if (threadIdx.x >= kSumCount) return;
  double total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp].value[threadIdx.x];
  result.value[threadIdx.x] = total;
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CUDA_KERNELS_BLOCK_SUM_H_
