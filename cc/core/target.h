// What lets one kernel source compile for every CPU instruction set and for CUDA.
//
// Note [One namespace per target]
// The linker keeps one copy of each inline function. If two instruction sets gave a function the
// same name, the baseline path could end up calling the AVX-512 copy. So all kernel code lives in
// the inline namespace TF_OPTIM_TARGET, and calls no inline function of the standard library.
//
// Note [Lanes]
// A tile is processed by one or more lanes: one CPU thread, or the 32 threads of a warp. Kernel
// code is a template over a class L that hides the difference. A lane keeps its share of a tile
// in `float x[L::kSize]`. `i` indexes that array, and `pos` is the position in the tile.
//
//   kSize                      elements of a tile that one lane holds
//   kInPlace                   whether float32 memory can stand in for that array
//   Each(lo, hi, f)            f(i, pos) for this lane's elements with lo <= pos < hi
//   Read(src, n, x, decode)    x[i] = decode(src[pos]) for pos < n; x may be of any type
//   Write(dst, n, encode)      dst[pos] = encode(i, pos) for pos < n
//   Sum(n, f)                  this lane's float sum of f(i, pos), in a fixed order
//   Max, Min, Any, Total       a value combined over the lanes, returned to all of them
//   Sync()                     orders the lanes' earlier memory accesses before their later ones
//   Leader()                   true in exactly one lane
//   Prefetch(base, at, bytes)  a hint; the address need not be valid
//   IsAligned(at, bytes, n)    whether n elements of that size at that address allow wide accesses
//   Together(aligned, f)       f(lanes), with lanes whose Fetches are all in flight at once
//   Fetch(src, n, words)       unless kInPlace: starts a Read, which Fetched::Read finishes
//   AddSums, *Cursors, FactoredAhead, PrefetchStream   if kInPlace: see cc/cpu/lanes.h
//   kRowsAtOnce                how many repeats of a sparse row to request before adding any
//   FetchSpan, Unpack          if that is above 1: a Fetch of aligned positions [lo, hi), and x[i]
//
// All lanes take the same branches, except inside the functions that they pass to the above.
#ifndef TF_OPTIM_CORE_TARGET_H_
#define TF_OPTIM_CORE_TARGET_H_

#include <math.h>
#include <string.h>

#include <cstdint>

#if defined(__CUDACC__)
#define TF_OPTIM_TARGET gpu
#elif !defined(TF_OPTIM_TARGET)
#define TF_OPTIM_TARGET host
#endif

// TF_OPTIM_STAGE marks a loop over a tile. A CPU calls it, which keeps the code small and lets
// scripts/check_vectors.py find it. A GPU inlines it, because a tile lives in registers only as
// long as its address is never taken. The same goes for a lambda that holds stages.
#define TF_OPTIM_INLINE_LAMBDA __attribute__((always_inline))
#ifdef __CUDACC__
#define TF_OPTIM_INLINE __device__ __forceinline__
#define TF_OPTIM_STAGE __device__ __forceinline__
#define TF_OPTIM_STAGE_LAMBDA TF_OPTIM_INLINE_LAMBDA
#define TF_OPTIM_UNROLL _Pragma("unroll")
#else
#define TF_OPTIM_INLINE inline __attribute__((always_inline))
#define TF_OPTIM_STAGE inline __attribute__((noinline))
#define TF_OPTIM_STAGE_LAMBDA
#define TF_OPTIM_UNROLL _Pragma("GCC unroll 4")
#endif

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

constexpr uint32_t kMagnitudeMask = 0x7fffffffu;
constexpr uint32_t kInfinityBits = 0x7f800000u;

TF_OPTIM_INLINE uint32_t BitsOf(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

TF_OPTIM_INLINE float FromBits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

TF_OPTIM_INLINE uint32_t MagnitudeOf(float x) { return BitsOf(x) & kMagnitudeMask; }

// Both return `a` if it is NaN.
template <class T>
TF_OPTIM_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TF_OPTIM_INLINE T Max(T a, T b) {
  return b > a ? b : a;
}

// Lets NaN through, so that a later finite test still sees it.
TF_OPTIM_INLINE float Clamp(float x, float limit) { return Max(Min(x, limit), -limit); }

TF_OPTIM_INLINE int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_TARGET_H_
