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

// The loop of the rule requests the first half of the next tile's weights and gradient, and all of
// its first two slots.
struct RuleCursors {
  Cursor floats, slots;

  TF_OPTIM_INLINE RuleCursors(const Tensor& t, const Tile& tile) : floats(&t), slots(&t) {
    if (tile.ahead != 0 || t.slot_count == 0 || t.slots[0].dtype == DType::kFloat32) return;
    const int64_t next = tile.offset + kLongTile;
    floats = Cursor(t.weight, t.sparse ? t.weight : t.gradient, next, kSlowTurn);
    slots = Cursor(t.slots[0], t.slots[t.slot_count > 1], next, 2 * kSlowTurn);
  }

  TF_OPTIM_INLINE void Turn() {
    floats.Turn();
    slots.Turn();
  }
};

// The loops of a factored rule, whose only large arrays are the weights and the gradient, request
// them as PrefetchPages does, but a line at a time.
class PageCursors {
 public:
  TF_OPTIM_INLINE PageCursors(const Tensor& t, const Tile& tile, bool wanted)
      : weight_(AddressOf(t.weight, tile.offset)),
        gradient_(AddressOf(t.gradient, tile.offset)),
        on_(wanted && !t.sparse && t.gate == nullptr && t.weight.dtype == DType::kFloat32 &&
            t.gradient.dtype == DType::kFloat32) {}

  TF_OPTIM_INLINE void Turn() {
    if (!on_) return;
    PrefetchFarLine(Scattered(weight_ += kCacheLine));
    PrefetchFarLine(Scattered(gradient_ += kCacheLine));
  }

 private:
  static TF_OPTIM_INLINE uintptr_t Scattered(uintptr_t at) {
    return LineOfLaterPage(at, at / kCacheLine % kPagesAtOnce + 1);
  }

  uintptr_t weight_, gradient_;
  bool on_;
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
