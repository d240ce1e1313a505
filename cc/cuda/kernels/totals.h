// The kernel that adds up what the blocks of a pass leave.
#include "cc/cuda/kernels/block_sum.h"

namespace tf_optim {

// A block adds up the chunks of one variable.
extern "C" __global__ void __launch_bounds__(kThreads)
    tf_optim_totals(Table<kSmallTableBytes> const __grid_constant__ table) {
  const Word* entry = table.words + blockIdx.x * kTotalsWords;
  const Sums* partials = table.head.partials + entry[kFirstChunk].number;
  const int64_t chunks = entry[kChunksAndId].halves[0], id = entry[kChunksAndId].halves[1];
  Sums sums = {};
  for (int64_t chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kSumCount; ++k) sums.value[k] += partials[chunk].value[k];
  }
  StoreBlockTotal<kSumCount>(sums, table.head.call.sums[id]);
}

}  // namespace tf_optim
