// The kernel of one pass, for the variables of one signature. cc/cuda/programs.cc defines:
//
//   TF_OPTIM_PASS            the number of a Pass
//   TF_OPTIM_TABLE_BYTES     the size of the argument
//   TF_OPTIM_BLOCKS          how many blocks must fit on a multiprocessor, or 0
//   TF_OPTIM_SIGNATURE       the bytes of a Signature, separated by commas
//   TF_OPTIM_COMPILED_PARTS  what that signature uses; see cc/core/compiled.h
#include "cc/core/passes.h"
#include "cc/cuda/kernels/block_sum.h"
#include "cc/cuda/kernels/entry.h"

namespace tf_optim {

// The position of the entry that `block` works on.
TF_OPTIM_INLINE int FindEntry(const TableHead& head, uint32_t block) {
  int lo = 0, hi = head.count;
  while (hi - lo > 1) {
    const int middle = (lo + hi) / 2;
    if (head.first_blocks[middle] <= block) {
      lo = middle;
    } else {
      hi = middle;
    }
  }
  return lo;
}

struct EntryReader {
  const Word* next;

  TF_OPTIM_INLINE void operator()(int64_t& x) { x = next++->number; }

  TF_OPTIM_INLINE void operator()(int32_t& x, int32_t& y) {
    x = next->halves[0];
    y = next++->halves[1];
  }

  template <class T>
  TF_OPTIM_INLINE void operator()(T*& x) {
    x = static_cast<T*>(next++->pointer);
  }
};

// A block runs one chunk. Its warps take the units in turn, so they move through memory together.
extern "C" __global__ void __launch_bounds__(kThreads, TF_OPTIM_BLOCKS)
    tf_optim_sweep(Table<TF_OPTIM_TABLE_BYTES> const __grid_constant__ table) {
  constexpr Pass kPass = static_cast<Pass>(TF_OPTIM_PASS);
  const uint8_t bytes[sizeof(Signature)] = {TF_OPTIM_SIGNATURE};
  Signature signature;
  memcpy(&signature, bytes, sizeof signature);

  const TableHead& head = table.head;
  const int index = FindEntry(head, blockIdx.x);
  Tensor t = TensorOf(signature);
  Share share;
  VisitEntry(signature, t, share, EntryReader{table.words + index * head.entry_words});
  // The stages test these pointers, and a test among the loads of a tile would part them.
  if (signature.accumulates && t.accumulator == nullptr) __builtin_unreachable();
  if (signature.gated && t.gate == nullptr) __builtin_unreachable();

  __shared__ Settings settings;
  if (threadIdx.x == 0) LoadSettings(head.call, t, kPass, settings);
  __syncthreads();

  const int64_t first = int64_t{blockIdx.x - head.first_blocks[index]} * share.units_per_chunk;
  const int64_t last = Min(first + share.units_per_chunk, share.units);
  Sums sums = {};
  for (int64_t unit = first + WarpLanes::Warp(); unit < last; unit += kWarps) {
    RunUnits<WarpLanes, kPass>(t, settings, unit, unit + 1, sums);
  }
  if constexpr (SumsOfPass(kPass) > 0) {
    StoreBlockTotal<SumsOfPass(kPass)>(sums, head.partials[blockIdx.x]);
  }
}

}  // namespace tf_optim
