// The 32 threads of a warp as the lanes of a tile. See Note [Lanes] in cc/core/target.h.
//
// A lane holds two quads of four consecutive elements, half a tile apart. The warp's accesses to
// one quad are then contiguous, and 16 bytes wide in float32. Every loop here is unrolled, because
// an array stays in registers only if all its indices are constants.
#ifndef TF_OPTIM_CUDA_KERNELS_LANES_H_
#define TF_OPTIM_CUDA_KERNELS_LANES_H_

#include "cc/core/target.h"
#include "cc/cuda/kernels/table.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// How a tile is read: by quads if it is aligned, always or never so, or from the words of a Fetch.
enum class Access { kEither, kQuads, kElements, kFetched };

template <Access kAccess>
class WarpLanesWith {
 public:
  static constexpr int kSize = kTile / kWarpSize;
  static constexpr bool kInPlace = false;
  static constexpr int kRowsAtOnce = 8;
  using Fetched = WarpLanesWith<Access::kFetched>;

  template <class F>
  static TF_OPTIM_INLINE void Each(int lo, int hi, F&& f) {
    TF_OPTIM_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if ((lo == 0 || Offset(i) >= lo - First()) && Offset(i) < hi - First()) f(i, Position(i));
    }
  }

  // This sets all of `x`, so that no register has to keep an earlier tile's value.
  template <class T, class U, class Decode>
  static TF_OPTIM_INLINE void Read(const T* source, int size, U* x, Decode decode) {
    uint32_t words[kSize];
    if constexpr (kAccess == Access::kFetched) {
      TF_OPTIM_UNROLL
      for (int k = 0; k < kWords<T> * kQuads; ++k)
        words[k] = reinterpret_cast<const uint32_t*>(source)[k];
    } else {
      Fetch(source, size, words);
    }
    TF_OPTIM_UNROLL
    for (int i = 0; i < kSize; ++i) x[i] = decode(Unpack<T>(words, i));
  }

  // Leaves the lane's elements in `words`, packed as in memory. Unpacking would be to wait for
  // them.
  template <class T>
  static TF_OPTIM_INLINE void Fetch(const T* source, int size, uint32_t* words) {
    if (kAccess == Access::kEither ? HoldsWholeQuads(source, size) : kAccess == Access::kQuads) {
      return FetchSpan(source, 0, 0, size, words);
    }
    T codes[kSize] = {};
    Each(0, size, [&](int i, int) { codes[i] = (source + First())[Offset(i)]; });
    TF_OPTIM_UNROLL
    for (int k = 0; k < kSize; ++k) words[k] = 0;
    TF_OPTIM_UNROLL
    for (int i = 0; i < kSize; ++i) words[i / kPerWord<T>] |= WordOf(codes[i]) << ShiftOf<T>(i);
  }

  // A lane whose quad lies outside the span reads the first one again, which needs no branch.
  template <class T>
  static TF_OPTIM_INLINE void FetchSpan(const T* source, int64_t origin, int lo, int hi,
                                        uint32_t* words) {
    TF_OPTIM_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int pos = Position(q * kQuad);
      const T* at = source + (origin + (pos >= lo && pos < hi ? pos : lo));
      const PackedQuad<T> quad = *reinterpret_cast<const PackedQuad<T>*>(at);
      TF_OPTIM_UNROLL
      for (int k = 0; k < kWords<T>; ++k) words[q * kWords<T> + k] = quad.words[k];
    }
  }

  template <class T>
  static TF_OPTIM_INLINE T Unpack(const uint32_t* words, int i) {
    if constexpr (sizeof(T) == sizeof(float)) {
      return FromBits(words[i]);
    } else {
      return static_cast<T>(words[i / kPerWord<T>] >> ShiftOf<T>(i));
    }
  }

  static TF_OPTIM_INLINE bool IsAligned(uintptr_t address, int element_bytes, int size) {
    return ((address & (kQuad * element_bytes - 1)) | (size & (kQuad - 1))) == 0;
  }

  template <class F>
  static TF_OPTIM_INLINE void Together(bool aligned, F&& f) {
    if (aligned) {
      f(WarpLanesWith<Access::kQuads>{});
    } else {
      f(WarpLanesWith<Access::kElements>{});
    }
    Sync();  // no load may be put off beyond this
  }

  template <class T, class Encode>
  static TF_OPTIM_INLINE void Write(T* target, int size, Encode encode) {
    Quad<T> quads[kQuads] = {};
    Each(0, size, [&](int i, int pos) { quads[i / kQuad].value[i % kQuad] = encode(i, pos); });
    if (HoldsWholeQuads(target, size)) {
      EachQuad(size, [&](int q) { StoreQuad(quads[q], target + First() + Offset(q * kQuad)); });
    } else {
      Each(0, size,
           [&](int i, int) { (target + First())[Offset(i)] = quads[i / kQuad].value[i % kQuad]; });
    }
  }

  template <class F>
  static TF_OPTIM_INLINE float Sum(int size, F&& f) {
    float sum = 0;
    Each(0, size, [&](int i, int pos) { sum += f(i, pos); });
    return sum;
  }

#if __CUDA_ARCH__ >= 800
  static TF_OPTIM_INLINE uint32_t Max(uint32_t x) { return __reduce_max_sync(kAllLanes, x); }
  static TF_OPTIM_INLINE uint32_t Min(uint32_t x) { return __reduce_min_sync(kAllLanes, x); }
#else
  static TF_OPTIM_INLINE uint32_t Max(uint32_t x) {
    return Combine(x, [](uint32_t a, uint32_t b) { return tf_optim::Max(a, b); });
  }
  static TF_OPTIM_INLINE uint32_t Min(uint32_t x) {
    return Combine(x, [](uint32_t a, uint32_t b) { return tf_optim::Min(a, b); });
  }
#endif
  static TF_OPTIM_INLINE double Total(double x) {
    return Combine(x, [](double a, double b) { return a + b; });
  }
  static TF_OPTIM_INLINE bool Any(bool x) { return __any_sync(kAllLanes, x); }
  static TF_OPTIM_INLINE void Sync() { __syncwarp(kAllLanes); }
  static TF_OPTIM_INLINE bool Leader() { return Lane() == 0; }

  // The warp's position in its block. The shuffle tells the compiler that the lanes agree on it, so
  // what follows from it can live in the warp's uniform registers.
  static TF_OPTIM_INLINE int Warp() {
    return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  }

  // The other warps of the multiprocessor hide the latency instead.
  static TF_OPTIM_INLINE void Prefetch(const void*, int64_t, int) {}

 private:
  static constexpr unsigned kAllLanes = 0xffffffffu;
  static constexpr int kQuad = 4;
  static constexpr int kQuads = kSize / kQuad;

  template <class T>
  struct alignas(kQuad * sizeof(T)) Quad {
    T value[kQuad];
  };

  static TF_OPTIM_INLINE int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  // A position is the lane's first one plus a constant. Where the two are kept apart, a lane's
  // elements share one register for their address and one for their test.
  static TF_OPTIM_INLINE int First() { return Lane() * kQuad; }
  static TF_OPTIM_INLINE int Offset(int i) { return i / kQuad * kWarpSize * kQuad + i % kQuad; }
  static TF_OPTIM_INLINE int Position(int i) { return First() + Offset(i); }

  template <class T>
  static TF_OPTIM_INLINE bool HoldsWholeQuads(const T* data, int size) {
    return IsAligned(reinterpret_cast<uintptr_t>(data), sizeof(T), size);
  }

  template <class T>
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  template <class T>
  static constexpr int kWords = kQuad / kPerWord<T>;  // of a quad

  template <class T>
  struct alignas(sizeof(Quad<T>)) PackedQuad {
    uint32_t words[kWords<T>];
  };

  template <class T>
  static TF_OPTIM_INLINE int ShiftOf(int i) {
    return i % kPerWord<T> * 8 * sizeof(T);
  }
  static TF_OPTIM_INLINE uint32_t WordOf(float x) { return BitsOf(x); }
  static TF_OPTIM_INLINE uint32_t WordOf(uint16_t x) { return x; }
  static TF_OPTIM_INLINE uint32_t WordOf(uint8_t x) { return x; }

  // __stwb is a store with the default caching. Given an assignment, the compiler merges the wide
  // path with the ragged one, and stores element by element in both.
  static TF_OPTIM_INLINE void StoreQuad(const Quad<float>& quad, float* target) {
    const float* x = quad.value;
    __stwb(reinterpret_cast<float4*>(target), float4{x[0], x[1], x[2], x[3]});
  }
  static TF_OPTIM_INLINE void StoreQuad(const Quad<uint16_t>& quad, uint16_t* target) {
    const uint16_t* x = quad.value;
    __stwb(reinterpret_cast<ushort4*>(target), ushort4{x[0], x[1], x[2], x[3]});
  }
  static TF_OPTIM_INLINE void StoreQuad(const Quad<uint8_t>& quad, uint8_t* target) {
    const uint8_t* x = quad.value;
    __stwb(reinterpret_cast<uchar4*>(target), uchar4{x[0], x[1], x[2], x[3]});
  }

  template <class F>
  static TF_OPTIM_INLINE void EachQuad(int size, F&& f) {
    TF_OPTIM_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      if (Offset(q * kQuad) < size - First()) f(q);
    }
  }

  // A butterfly. Since `f` commutes, every lane ends with the same bits.
  template <class T, class F>
  static TF_OPTIM_INLINE T Combine(T x, F f) {
    TF_OPTIM_UNROLL
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      x = f(x, __shfl_xor_sync(kAllLanes, x, distance));
    }
    return x;
  }
};

using WarpLanes = WarpLanesWith<Access::kEither>;

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CUDA_KERNELS_LANES_H_
