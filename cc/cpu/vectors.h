// The few vector operations that a compiler does not find by itself: changes of element width,
// and a minimum across a register. Arithmetic uses the operators of GCC's and Clang's vector types.
//
// A block is the elements that fill one register at 16 bits each, or two at 32. `Words` hold them
// in the order of memory. `Halves` hold them in whichever order is cheapest to widen and narrow,
// so only these functions may take Halves from an array or put them there.
//
//   LoadHalves, StoreHalves      a block of 16-bit elements
//   LoadBytes, StoreBytes        a block of bytes, as the upper bytes of Halves
//   ...BytesInOrder              the same, for Halves that are in the order of memory
//   Widen(h, part), Narrow       Halves as the upper halves of two Words
//   WherePositive(x, test)       x where test > 0, and 0 where test == 0
//   SubtractOrZero(a, b)         a - b, or 0 where that is negative
//   Least(h)                     the smallest element
#ifndef TF_OPTIM_CPU_VECTORS_H_
#define TF_OPTIM_CPU_VECTORS_H_

#include "cc/core/target.h"

// Any other processor goes without blocks.
#if defined(__AVX512BW__)
#include <immintrin.h>
#define TF_OPTIM_VECTOR_BYTES 64
#elif defined(__AVX2__)
#include <immintrin.h>
#define TF_OPTIM_VECTOR_BYTES 32
#elif defined(__x86_64__)
#include <emmintrin.h>
#define TF_OPTIM_VECTOR_BYTES 16
#elif defined(__AARCH64EL__)
#include <arm_neon.h>
#define TF_OPTIM_VECTOR_BYTES 16
#else
#define TF_OPTIM_VECTOR_BYTES 0
#endif

#if TF_OPTIM_VECTOR_BYTES > 0

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

using Floats = float __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));
using SignedWords = int32_t __attribute__((vector_size(TF_OPTIM_VECTOR_BYTES)));

constexpr int kWordsPerVector = sizeof(Words) / sizeof(uint32_t);
constexpr int kBlock = 2 * kWordsPerVector;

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

#if !defined(__AVX2__)
TF_OPTIM_INLINE Halves LoadHalves(const uint16_t* from) { return LoadVector<Halves>(from); }
TF_OPTIM_INLINE void StoreHalves(Halves h, uint16_t* to) { StoreVector(h, to); }
TF_OPTIM_INLINE Halves WherePositive(Halves x, Halves test) { return test != 0 ? x : Halves{}; }
#endif

#if defined(__AVX2__)

// Halves take turns between the two Words, which needs no shuffle. With AVX2 they hold elements
// 0, 8, 1, 9 ... 7, 15.
TF_OPTIM_INLINE Words Widen(Halves h, int part) {
  return part == 0 ? Words(h) << 16 : Words(h) & 0xffff0000;
}

// Of 128 bits of Halves, the positions of the upper bytes from one Words and then from the other.
constexpr int64_t kUpperBytes = 0x0f0b07030d090501;

TF_OPTIM_INLINE uint16_t Least(__m256i h) {
  const __m128i least = _mm_min_epu16(_mm256_castsi256_si128(h), _mm256_extracti128_si256(h, 1));
  return static_cast<uint16_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(least)));
}

#endif

#if defined(__AVX512BW__)

// The forms with a mask spare a false warning from GCC 12 about an uninitialised value.
TF_OPTIM_INLINE Halves LoadHalves(const uint16_t* from) {
  const Words sources = Counting() * 0x10001 + 0x100000;
  return Halves(_mm512_permutexvar_epi16(__m512i(sources), LoadVector<__m512i>(from)));
}
TF_OPTIM_INLINE void StoreHalves(Halves h, uint16_t* to) {
  const Words sources = (Counting() & 7) * 0x40004 + (Counting() >> 3) * 0x10001 + 0x20000;
  StoreVector(_mm512_permutexvar_epi16(__m512i(sources), __m512i(h)), to);
}
TF_OPTIM_INLINE Halves LoadBytes(const uint8_t* from) {
  const Words quads = {0, 4, 0, 0, 1, 5, 0, 0, 2, 6, 0, 0, 3, 7, 0, 0};
  const Words sources = (Counting() & 3) * 0x1000100 + 0x4800080;  // 0x80 selects 0
  const __m512i bytes = _mm512_castsi256_si512(LoadVector<__m256i>(from));
  return Halves(_mm512_shuffle_epi8(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(quads), bytes),
                                    __m512i(sources)));
}
TF_OPTIM_INLINE void StoreBytes(Halves h, uint8_t* to) {
  const Words quads = {0, 4, 8, 12, 1, 5, 9, 13};
  const __m512i bytes = _mm512_shuffle_epi8(__m512i(h), _mm512_set1_epi64(kUpperBytes));
  const __m512i ordered = _mm512_maskz_permutexvar_epi32(0xffff, __m512i(quads), bytes);
  StoreVector(_mm512_maskz_extracti64x4_epi64(0xff, ordered, 0), to);
}
TF_OPTIM_INLINE Halves Narrow(Words a, Words b) {
  const __m512i sources = __m512i((Counting() & 3) * 0x404 + 0x302);
  return Halves(_mm512_mask_shuffle_epi8(__m512i(b), 0x3333333333333333, __m512i(a), sources));
}
TF_OPTIM_INLINE Halves WherePositive(Halves x, Halves test) { return test != 0 ? x : Halves{}; }
TF_OPTIM_INLINE Halves SubtractOrZero(Halves a, Halves b) {
  return Halves(_mm512_subs_epu16(__m512i(a), __m512i(b)));
}
TF_OPTIM_INLINE uint16_t Least(Halves h) {
  return Least(_mm256_min_epu16(_mm512_maskz_extracti64x4_epi64(0xff, __m512i(h), 0),
                                _mm512_maskz_extracti64x4_epi64(0xff, __m512i(h), 1)));
}

#elif defined(__AVX2__)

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
  const Words quads = {0, 4, 1, 5};
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(h), _mm256_set1_epi64x(kUpperBytes));
  StoreVector(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, __m256i(quads))), to);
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
TF_OPTIM_INLINE uint16_t Least(Halves h) { return Least(__m256i(h)); }

#elif defined(__x86_64__)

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
TF_OPTIM_INLINE uint16_t Least(Halves h) {
  h = Min(h, Halves(_mm_srli_si128(__m128i(h), 8)));
  h = Min(h, Halves(_mm_srli_si128(__m128i(h), 4)));
  return Min(h, Halves(_mm_srli_si128(__m128i(h), 2)))[0];
}

#else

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
TF_OPTIM_INLINE uint16_t Least(Halves h) { return vminvq_u16(uint16x8_t(h)); }

#endif

#if defined(__AVX512BW__)

TF_OPTIM_INLINE Halves LoadBytesInOrder(const uint8_t* from) {
  return Halves(_mm512_cvtepu8_epi16(LoadVector<__m256i>(from))) << 8;
}
TF_OPTIM_INLINE void StoreBytesInOrder(Halves h, uint8_t* to) {
  StoreVector(_mm512_maskz_cvtepi16_epi8(~0u, __m512i(h >> 8)), to);
}

#elif defined(__AVX2__)

TF_OPTIM_INLINE Halves LoadBytesInOrder(const uint8_t* from) {
  const Halves sources = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m256i twice = _mm256_broadcastsi128_si256(LoadVector<__m128i>(from));
  return Halves(_mm256_shuffle_epi8(twice, __m256i(sources << 8 | 0x80)));
}
TF_OPTIM_INLINE void StoreBytesInOrder(Halves h, uint8_t* to) {
  const __m256i sources = _mm256_set1_epi64x(0x0f0d0b0907050301);
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(h), sources);
  StoreVector(_mm256_castsi256_si128(_mm256_permute4x64_epi64(bytes, 0x08)), to);
}

#else

TF_OPTIM_INLINE Halves LoadBytesInOrder(const uint8_t* from) { return LoadBytes(from); }
TF_OPTIM_INLINE void StoreBytesInOrder(Halves h, uint8_t* to) { StoreBytes(h, to); }

#endif

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_VECTOR_BYTES > 0
#endif  // TF_OPTIM_CPU_VECTORS_H_
