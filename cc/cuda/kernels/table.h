// The argument of a kernel that serves many variables. The host and NVRTC both compile this file.
//
// CUDA copies an argument during the launch, so a table needs no device memory, no transfer and no
// waiting. Declare it `const __grid_constant__`, or each thread takes its own copy.
#ifndef TF_OPTIM_CUDA_KERNELS_TABLE_H_
#define TF_OPTIM_CUDA_KERNELS_TABLE_H_

#include "cc/core/types.h"

namespace tf_optim {

// Every kernel runs in blocks of this size.
constexpr int kWarpSize = 32;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// Any driver takes a small table. A large one needs CUDA 12.1, which allows twice as much, but each
// launch copies all of it.
constexpr int kSmallTableBytes = 4096;
constexpr int kLargeTableBytes = 16384;
constexpr int kMaxEntries = 256;

union Word {
  void* pointer;
  int64_t number;
  int32_t halves[2];
};

struct TableHead {
  Call call;
  Sums* partials;  // one for each chunk
  int32_t count;
  int32_t entry_words;
  uint32_t first_blocks[kMaxEntries];  // apart from the entries, so that a search stays in cache
};

constexpr int WordsInTable(int bytes) { return (bytes - sizeof(TableHead)) / sizeof(Word); }

// A small table is the start of a large one.
template <int kBytes>
struct Table {
  TableHead head;
  Word words[WordsInTable(kBytes)];
};

static_assert(sizeof(Table<kSmallTableBytes>) == kSmallTableBytes);

// How many of its Sums, from the first on, a pass can add to.
constexpr int SumsOfPass(Pass pass) {
  if (pass == Pass::kMeasure || pass == Pass::kStatistics) return kSumCount;
  return pass == Pass::kUpdate ? kSquares + 1 : 0;
}

// The words of an entry of the kernel in totals.h.
enum TotalsWord { kFirstChunk, kChunksAndId, kTotalsWords };

}  // namespace tf_optim

#endif  // TF_OPTIM_CUDA_KERNELS_TABLE_H_
