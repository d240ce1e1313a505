// One CPU thread as the only lane of a tile. See Note [Lanes] in cc/core/target.h.
//
// These are plain loops, which the compiler vectorises for each instruction set.
#ifndef TF_OPTIM_CPU_LANES_H_
#define TF_OPTIM_CPU_LANES_H_

#include "cc/cpu/prefetch.h"
#include "cc/cpu/vectors.h"

// Arrays in a tile loop either are the same or do not overlap.
#ifdef __clang__
#define TF_OPTIM_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TF_OPTIM_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Sixteen sums, whatever the vector width, so that all instruction sets agree. They are vectors
// because a compiler may leave an array in memory, where each addition waits for the last store.
class RunningSums {
 public:
  static constexpr int kWidth = 16;

  TF_OPTIM_INLINE void Add(const float* terms) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      Vector part;
      memcpy(&part, terms + k * (kWidth / kVectors), sizeof part);
      sums_[k] += part;
    }
  }

  TF_OPTIM_INLINE float Total() const {
    Four quarters[4];
    memcpy(quarters, sums_, sizeof quarters);
    const Four four = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
    return (four[0] + four[2]) + (four[1] + four[3]);
  }

 private:
  static constexpr int kBytes = TF_OPTIM_VECTOR_BYTES > 0 ? TF_OPTIM_VECTOR_BYTES : 16;
  static constexpr int kVectors = kWidth * sizeof(float) / kBytes;
  using Vector = float __attribute__((vector_size(kBytes)));
  using Four = float __attribute__((vector_size(16)));

  Vector sums_[kVectors] = {};
};

class CpuBlocks;
class CpuNarrow;

struct CpuLanes {
  using Blocks = CpuBlocks;
  using Narrow = CpuNarrow;
  template <int kSlots>
  using Cursors = RuleCursors<kSlots>;

  static constexpr int kSize = kLongTile;
  static constexpr bool kInPlace = true;
  static constexpr int kRowsAtOnce = 1;

  template <class F>
  static TF_OPTIM_INLINE void Each(int lo, int hi, F&& f) {
    TF_OPTIM_INDEPENDENT
    for (int i = lo; i < hi; ++i) f(i, i);
  }

  template <class T, class U, class Decode>
  static TF_OPTIM_INLINE void Read(const T* source, int size, U* x, Decode decode) {
    Each(0, size, [=](int i, int) { x[i] = decode(source[i]); });
  }

  static TF_OPTIM_INLINE bool IsAligned(uintptr_t, int, int) { return true; }

  template <class F>
  static TF_OPTIM_INLINE void Together(bool, F&& f) {
    f(CpuLanes{});
  }

  template <class T, class Encode>
  static TF_OPTIM_INLINE void Write(T* target, int size, Encode encode) {
    Each(0, size, [=](int i, int) { target[i] = encode(i, i); });
  }

  struct NoCursors {
    TF_OPTIM_INLINE void Turn() {}
  };

  // Adds the sum of f(n, i) to totals[n], for each n in one loop.
  template <int kCount, class F, class Total, class Ahead>
  static TF_OPTIM_INLINE void AddSums(int size, F&& f, Total* totals, Ahead ahead) {
    constexpr int kWidth = RunningSums::kWidth;
    static_assert(kWidth == kSlowTurn);
    RunningSums sums[kCount];
    int at = 0;
    for (; at + kWidth <= size; at += kWidth) {
      ahead.Turn();
      alignas(64) float terms[kCount][kWidth];
      TF_OPTIM_INDEPENDENT
#pragma GCC unroll 1
      for (int k = 0; k < kWidth; ++k) {
        TF_OPTIM_UNROLL
        for (int n = 0; n < kCount; ++n) terms[n][k] = f(n, at + k);
      }
      TF_OPTIM_UNROLL
      for (int n = 0; n < kCount; ++n) sums[n].Add(terms[n]);
    }
    TF_OPTIM_UNROLL
    for (int n = 0; n < kCount; ++n) {
      float total = sums[n].Total();
      TF_OPTIM_INDEPENDENT
      for (int i = at; i < size; ++i) total += f(n, i);
      totals[n] += total;
    }
  }

  template <class F, class Ahead = NoCursors>
  static TF_OPTIM_INLINE float Sum(int size, F&& f, Ahead ahead = {}) {
    float total = -0.0f;
    AddSums<1>(size, [&](int, int i) TF_OPTIM_INLINE_LAMBDA { return f(i, i); }, &total, ahead);
    return total;
  }

  static TF_OPTIM_INLINE uint32_t Max(uint32_t x) { return x; }
  static TF_OPTIM_INLINE uint32_t Min(uint32_t x) { return x; }
  static TF_OPTIM_INLINE bool Any(bool x) { return x; }
  static TF_OPTIM_INLINE double Total(double x) { return x; }
  static TF_OPTIM_INLINE void Sync() {}
  static TF_OPTIM_INLINE bool Leader() { return true; }

  static TF_OPTIM_INLINE void Prefetch(const void* base, int64_t offset, int bytes) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(base) + static_cast<uintptr_t>(offset);
    for (int at = 0; at < bytes; at += kCacheLine) PrefetchFarLine(first + at);
  }

  static TF_OPTIM_INLINE void PrefetchStream(const Buffer& from, const Tile& tile) {
    PrefetchPages(AddressOf(from, tile.offset), AddressOf(from, tile.offset + tile.size));
  }

  // For a factored rule, whose only large arrays are the gradient and the weights.
  static TF_OPTIM_INLINE Streams<2> FactoredAhead(const Tensor& t, const Tile& tile, const float* g,
                                                  const float* p) {
    return {{g, p}, IsInStream(t, tile) ? kFar : 0};
  }
};

template <>
constexpr bool kHasBlocks<CpuLanes> = TF_OPTIM_VECTOR_BYTES > 0;

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_LANES_H_
