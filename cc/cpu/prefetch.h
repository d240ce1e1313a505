// Ways to request memory early, where the hardware's prefetcher leaves time unused.
// An address here need not be valid.
#ifndef TF_OPTIM_CPU_PREFETCH_H_
#define TF_OPTIM_CPU_PREFETCH_H_

#include "cc/core/storage.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

constexpr int kCacheLine = 64;

TF_OPTIM_INLINE void PrefetchLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Only as far as the second level of cache, which can wait for more lines at once than the first.
// Scattered blocks took 0.7 of the time that way.
TF_OPTIM_INLINE void PrefetchFarLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

TF_OPTIM_INLINE uintptr_t AddressOf(const Buffer& buffer, int64_t offset) {
  return reinterpret_cast<uintptr_t>(buffer.data) + offset * ElementBytes(buffer);
}

// A core gets more from memory the more pages it reads at once: a sum of squares took 0.7 of the
// time with eight as with one. So each piece of eight lines stands for a line in each of the next
// eight pages, and by the time a page is read all of it has been requested.
constexpr uintptr_t kPage = 4096, kPagesAtOnce = 8;

TF_OPTIM_INLINE uintptr_t LineOfLaterPage(uintptr_t at, uintptr_t later) {
  return (at & -kPage) + later * kPage +
         (at % kPage + (kPagesAtOnce - later) * kPage) / kPagesAtOnce;
}

// For a pass that reads only one array.
TF_OPTIM_INLINE void PrefetchPages(uintptr_t begin, uintptr_t end) {
  constexpr uintptr_t kPiece = kPagesAtOnce * kCacheLine;
  for (uintptr_t at = (begin + kPiece - 1) & -kPiece; at < end; at += kPiece) {
#pragma GCC unroll 8
    for (uintptr_t k = 1; k <= kPagesAtOnce; ++k) PrefetchLine(LineOfLaterPage(at, k));
  }
}

// The bytes by which requests run ahead of a loop over many arrays, and of one over one or two.
// AVX-512's distance and level of cache were tuned on Zen 5, where Adam takes 0.8 of the time that
// it does with the others. Those were tuned on Zen 3.
#ifdef __AVX512F__
constexpr uintptr_t kNear = 2560, kFar = 8192;
TF_OPTIM_INLINE void PrefetchStreamLine(uintptr_t address) { PrefetchLine(address); }
#else
constexpr uintptr_t kNear = 1024, kFar = 8192;
TF_OPTIM_INLINE void PrefetchStreamLine(uintptr_t address) { PrefetchFarLine(address); }
#endif

// Note [Steady prefetching]
// A step on narrow state spends as long on arithmetic as on memory, so the two must overlap all the
// time. But the hardware's prefetcher rests while a loop works on a tile that is in the cache, and
// a burst of requests stalls the core. So the loops request the next tile a line at a time, through
// these cursors. Each takes turns between two arrays.
class Cursor {
 public:
  // Stays on a line that is in the cache anyway.
  TF_OPTIM_INLINE explicit Cursor(const void* idle = nullptr)
      : at_(reinterpret_cast<uintptr_t>(idle)) {}

  // Starts at element `offset`, and moves on by `elements` in two turns. Of arrays whose elements
  // differ in size, it follows only `a`.
  TF_OPTIM_INLINE Cursor(const Buffer& a, const Buffer& b, int64_t offset, int elements)
      : at_(AddressOf(a, offset)),
        stride_(ElementBytes(a) == ElementBytes(b) ? AddressOf(b, offset) - at_ : 0),
        two_strides_(elements * ElementBytes(a)) {}

  TF_OPTIM_INLINE void Turn() {
    PrefetchLine(at_);
    at_ += stride_;
    stride_ = two_strides_ - stride_;
  }

 private:
  uintptr_t at_, stride_ = 0, two_strides_ = 0;
};

// Elements between two turns of a loop with a root or a division in it, and of any other loop.
constexpr int kSlowTurn = 16;
constexpr int kQuickTurn = 32;

// Whether the tiles of a variable follow each other in memory, around this one.
TF_OPTIM_INLINE bool IsInStream(const Tensor& t, const Tile& tile) {
  return tile.ahead == 0 && t.update_by == Traversal::kRanges && (t.gate == nullptr || t.by_strips);
}

// Runs ahead of a loop over float32 arrays, by a line of each in a turn.
template <int kCount>
struct Streams {
  const float* arrays[kCount];
  uintptr_t distance;  // in bytes; at 0 it requests what the loop is about to read anyway

  TF_OPTIM_INLINE void Turn() {
    for (const float* array : arrays)
      PrefetchStreamLine(reinterpret_cast<uintptr_t>(array) + distance);
    distance += kSlowTurn * sizeof(float);
  }
};

// With float32 slots, the loop of the rule runs ahead on its own arrays and on a float32 EMA. With
// narrow slots, it requests the first half of the next tile's weights and gradient, and all of its
// first two slots.
template <int kSlots>
class RuleCursors {
 public:
  TF_OPTIM_INLINE RuleCursors(const Tensor& t, const Tile& tile, const float* g, const float* p,
                              float* const* slots)
      : streams_{{g, p, p}, IsInStream(t, tile) ? kNear : 0},
        floats_(&t),
        slots_(&t),
        narrow_(kSlots > 0 && tile.ahead == 0 && t.slots[0].dtype != DType::kFloat32) {
    for (int k = 0; k < kSlots; ++k) streams_.arrays[3 + k] = slots[k];
    if (t.has_average && t.average.dtype == DType::kFloat32) {
      streams_.arrays[2] = static_cast<const float*>(t.average.data) + tile.offset;
    }
    if (!narrow_) return;
    const int64_t next = tile.offset + kLongTile;
    floats_ = Cursor(t.weight, t.sparse ? t.weight : t.gradient, next, kSlowTurn);
    slots_ = Cursor(t.slots[0], t.slots[kSlots > 1], next, 2 * kSlowTurn);
  }

  TF_OPTIM_INLINE void Turn() {
    if (!narrow_) return streams_.Turn();
    floats_.Turn();
    slots_.Turn();
  }

 private:
  Streams<3 + kSlots> streams_;
  Cursor floats_, slots_;
  bool narrow_;
};

// The encoders, which are two loops for most rules, request the second half.
TF_OPTIM_INLINE Cursor EncoderCursor(const Tensor& t, const Tile& tile) {
  if (tile.ahead != 0) return Cursor(&t);
  const int64_t middle = tile.offset + kLongTile + tile.size / 2;
  return Cursor(t.weight, t.sparse ? t.weight : t.gradient, middle, kQuickTurn / 2);
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_PREFETCH_H_
