// The few vector operations that a compiler does not find by itself: changes of element width,
// and a minimum across a register. Arithmetic uses the operators of GCC's and Clang's vector types.
//
// A block is the elements that fill one register at 16 bits each, or two at 32. `Words` hold them
// in the order of memory. `Halves` hold them in whichever order is cheapest to widen and narrow,
// so only these functions may take Halves from an array or put them there.
//
//   LoadHalves, StoreHalves      a block of 16-bit elements
//   LoadBytes, StoreBytes        a block of bytes, as the upper bytes of Halves
//   Widen(h, part), Narrow       Halves as the upper halves of two Words
//   WherePositive(x, test)       x where test > 0, and 0 where test == 0
//   SubtractOrZero(a, b)         a - b, or 0 where that is negative
//   Least(h)                     the smallest element
#ifndef TF_OPTIM_CPU_VECTORS_H_
#define TF_OPTIM_CPU_VECTORS_H_

#include "cc/core/target.h"

#if defined(__AVX512BW__)
#define TF_OPTIM_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define TF_OPTIM_VECTOR_BYTES 32
#else
#define TF_OPTIM_VECTOR_BYTES 16
#endif

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__ARM_NEON) && defined(__AARCH64EL__)
#include <arm_neon.h>
#endif

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

using Floats = float __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using SignedHalves = int16_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));

constexpr int kWordsPerVector = sizeof(Words) / sizeof(uint32_t);
constexpr int kBlock = 2 * kWordsPerVector;
constexpr int kWidestBlock = 32;  // of any instruction set

template <class Vector>
TF_OPTIM_INLINE Vector LoadVector(const void* from) {
  Vector x;
  memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
TF_OPTIM_INLINE void StoreVector(Vector x, void* to) {
  memcpy(to, &x, sizeof x);
}

// 0, 1, 2 ...
TF_OPTIM_INLINE Words Counting() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return LoadVector<Words>(kNumbers);
}

#if TF_OPTIM_VECTOR_BYTES != 32
TF_OPTIM_INLINE Halves LoadHalves(const uint16_t* from) { return LoadVector<Halves>(from); }
TF_OPTIM_INLINE void StoreHalves(Halves h, uint16_t* to) { StoreVector(h, to); }
TF_OPTIM_INLINE Halves WherePositive(Halves x, Halves test) { return test != 0 ? x : Halves{}; }
#endif

#if TF_OPTIM_VECTOR_BYTES > 16
// The instruction compares without sign.
TF_OPTIM_INLINE int16_t Least(__m256i x) {
  const __m128i least = _mm_min_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
  const __m128i biased = _mm_xor_si128(least, _mm_set1_epi16(INT16_MIN));
  return static_cast<int16_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(biased)) ^ 0x8000);
}
#endif

#if TF_OPTIM_VECTOR_BYTES == 64

TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  return Halves(_mm512_cvtepu8_epi16(LoadVector<__m256i>(from))) << 8;
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  StoreVector(_mm512_maskz_cvtepi16_epi8(~0u, __m512i(h >> 8)), to);
}
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  const Words sources = (Counting() + static_cast<uint32_t>(part * kWordsPerVector)) << 16;
  return Words(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(sources), __m512i(h)));
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  const Words odd = Counting() * 0x40004 + 0x30001;  // as halves: 1, 3, 5 ...
  return Halves(_mm512_permutex2var_epi16(__m512i(a), __m512i(odd), __m512i(b)));
}
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Halves(_mm512_subs_epu16(__m512i(a), __m512i(b)));
}
TF_OPTIM_INLINE int16_t Least(SignedHalves h) {
  return Least(_mm256_min_epi16(_mm512_maskz_extracti64x4_epi64(0xff, __m512i(h), 0),
                                _mm512_maskz_extracti64x4_epi64(0xff, __m512i(h), 1)));
}

#elif TF_OPTIM_VECTOR_BYTES == 32

// AVX2 moves halves cheaply only within each 128 bits. So they hold elements 0, 8, 1, 9 ... 7, 15.
TF_OPTIM_INLINE Halves LoadHalves(const uint16_t* from) {
  const __m256i quads = _mm256_permute4x64_epi64(LoadVector<__m256i>(from), 0xd8);
  const Halves sources = {0, 4, 1, 5, 2, 6, 3, 7, 0, 4, 1, 5, 2, 6, 3, 7};
  return Halves(_mm256_shuffle_epi8(quads, __m256i(sources * 0x202 + 0x100)));
}
TF_OPTIM_INLINE void StoreHalves(Halves h, uint16_t* to) {
  const Halves sources = {0, 2, 4, 6, 1, 3, 5, 7, 0, 2, 4, 6, 1, 3, 5, 7};
  const __m256i quads = _mm256_shuffle_epi8(__m256i(h), __m256i(sources * 0x202 + 0x100));
  StoreVector(_mm256_permute4x64_epi64(quads, 0xd8), to);
}
TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  const Halves sources = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  const __m256i twice = _mm256_broadcastsi128_si256(LoadVector<__m128i>(from));
  return Halves(_mm256_shuffle_epi8(twice, __m256i(sources << 8 | 0x80)));  // 0x80 selects 0
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  const __m256i quads = _mm256_shuffle_epi8(__m256i(h), _mm256_set1_epi64x(0x0f0b07030d090501));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
  StoreVector(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(quads, order)), to);
}
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  return part == 0 ? Words(h) << 16 : Words(h) & 0xffff0000;
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  return Halves(_mm256_blend_epi16(__m256i(a >> 16), __m256i(b), 0xaa));
}
TF_OPTIM_INLINE Halves WherePositive(Halves x, Halves test) {
  return Halves(_mm256_sign_epi16(__m256i(x), __m256i(test)));
}
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Halves(_mm256_subs_epu16(__m256i(a), __m256i(b)));
}
TF_OPTIM_INLINE int16_t Least(SignedHalves h) { return Least(__m256i(h)); }

#elif defined(__SSE2__)

TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  return Halves(_mm_unpacklo_epi8(__m128i{}, _mm_cvtsi64_si128(LoadVector<int64_t>(from))));
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  StoreVector(_mm_cvtsi128_si64(_mm_packus_epi16(__m128i(h >> 8), __m128i{})), to);
}
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  return Words(part == 0 ? _mm_unpacklo_epi16(__m128i{}, __m128i(h))
                         : _mm_unpackhi_epi16(__m128i{}, __m128i(h)));
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  return Halves(_mm_packs_epi32(_mm_srai_epi32(__m128i(a), 16), _mm_srai_epi32(__m128i(b), 16)));
}
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Halves(_mm_subs_epu16(__m128i(a), __m128i(b)));
}
TF_OPTIM_INLINE int16_t Least(SignedHalves h) {
  __m128i x = _mm_min_epi16(__m128i(h), _mm_srli_si128(__m128i(h), 8));
  x = _mm_min_epi16(x, _mm_srli_si128(x, 4));
  return SignedHalves(_mm_min_epi16(x, _mm_srli_si128(x, 2)))[0];
}

#elif defined(__ARM_NEON) && defined(__AARCH64EL__)

TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  return Halves(vshll_n_u8(vld1_u8(from), 8));
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  vst1_u8(to, vshrn_n_u16(uint16x8_t(h), 8));
}
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  return Words(part == 0 ? vshll_n_u16(vget_low_u16(uint16x8_t(h)), 16)
                         : vshll_high_n_u16(uint16x8_t(h), 16));
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  return Halves(vuzp2q_u16(uint16x8_t(a), uint16x8_t(b)));
}
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Halves(vqsubq_u16(uint16x8_t(a), uint16x8_t(b)));
}
TF_OPTIM_INLINE int16_t Least(SignedHalves h) { return vminvq_s16(int16x8_t(h)); }

#else  // any other processor, an element at a time

TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  Halves h = {};
  for (int k = 0; k < kBlock; ++k) h[k] = static_cast<uint16_t>(from[k] << 8);
  return h;
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  for (int k = 0; k < kBlock; ++k) to[k] = static_cast<uint8_t>(h[k] >> 8);
}
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  const int k = part * kWordsPerVector;
  return Words{h[k], h[k + 1], h[k + 2], h[k + 3]} << 16;
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  Halves h = {};
  for (int k = 0; k < kWordsPerVector; ++k) {
    h[k] = static_cast<uint16_t>(a[k] >> 16);
    h[k + kWordsPerVector] = static_cast<uint16_t>(b[k] >> 16);
  }
  return h;
}
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Max(a, b) - b;
}
TF_OPTIM_INLINE int16_t Least(SignedHalves h) {
  int16_t least = h[0];
  for (int k = 1; k < kBlock; ++k) least = Min<int16_t>(least, h[k]);
  return least;
}

#endif

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_VECTORS_H_
