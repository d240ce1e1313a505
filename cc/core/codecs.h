// Conversions between float32 and the stored formats, one element at a time.
//
// Every encoder rounds stochastically: it adds random bits below the last kept bit and truncates.
// Rounding to nearest would lose any change under half a unit, so that a weight would not move
// and a second moment could never fall. All of it is integer arithmetic, which vectorises on any
// instruction set. docs/saving.md specifies the formats.
#ifndef TF_OPTIM_CORE_CODECS_H_
#define TF_OPTIM_CORE_CODECS_H_

#include "cc/core/target.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct BFloat16 {
  static constexpr uint32_t kLargest = 0x7f7f0000u;

  static TF_OPTIM_INLINE float Decode(uint16_t code) { return FromBits(uint32_t{code} << 16); }

  static TF_OPTIM_INLINE uint16_t Encode(float x, uint32_t noise) {
    // Noise would carry the largest values into infinity, and some NaNs into the sign.
    return EncodeSlot(x, MagnitudeOf(x) < kLargest ? noise : 0);
  }

  // A slot can do without that care: it is such a value only once its weight has diverged.
  static TF_OPTIM_INLINE uint16_t EncodeSlot(float x, uint32_t noise) {
#ifdef __CUDACC__
    // A GPU's NaN is 0x7fffffff, which any noise would turn into -0.
    if (x != x) noise = 0;
#endif
    return static_cast<uint16_t>((BitsOf(x) + (noise >> 16)) >> 16);
  }
};

struct Float16 {
  static constexpr uint32_t kRebias = (127u - 15u) << 23;
  static constexpr uint32_t kSmallestNormal = 113u << 23;  // 2^-14
  static constexpr uint32_t kInfinity = 0x7c00u;

  // A subnormal half is handled as the normal number 2^-14 larger, which has the same fraction.
  // A code is the lower half of a word, which keeps a compiler in 32-bit lanes.
  static TF_OPTIM_INLINE float Decode(uint32_t code) {
    const int32_t magnitude = code & 0x7fff;
    const uint32_t shifted = magnitude << 13;
    const float subnormal = FromBits(shifted + kSmallestNormal) - FromBits(kSmallestNormal);
    const uint32_t normal = shifted + (magnitude >= int32_t{kInfinity} ? 2 * kRebias : kRebias);
    return FromBits((magnitude < 0x400 ? BitsOf(subnormal) : normal) | (code & 0x8000u) << 16);
  }

  // A finite value beyond the range becomes the largest half.
  static TF_OPTIM_INLINE uint32_t Encode(float x, uint32_t noise) {
    const int32_t magnitude = MagnitudeOf(x);  // signed, as vector comparisons are
    const uint32_t subnormal =
        BitsOf(FromBits(magnitude) + FromBits(kSmallestNormal)) - kSmallestNormal;
    const uint32_t aligned = magnitude < int32_t{kSmallestNormal} ? subnormal : magnitude - kRebias;
    const uint32_t finite = Min((aligned + (noise >> 19)) >> 13, kInfinity - 1);
    const uint32_t special = magnitude > int32_t{kInfinityBits} ? 0x7e00u : kInfinity;
    return (magnitude < int32_t{kInfinityBits} ? finite : special) | (BitsOf(x) >> 16 & 0x8000u);
  }
};

// An 8-bit float whose range and precision are chosen per group. It converts to and from the bits
// of a bfloat16, so that a vector holds twice as many elements as it would of float32.
//
// Dropping the low `shift` bits of a bfloat16 magnitude numbers the values of a coarser grid. A
// code is that number minus the group's `base`, and code 0 is zero. `shift` is the smallest of 2
// to 5 (which leaves 5 to 2 fraction bits) at which the codes span the group's non-zero values.
template <bool kSigned>
struct Minifloat {
  static constexpr int kLevels = kSigned ? 127 : 255;
  static constexpr int kFinestShift = 2;
  static constexpr int kCoarsestShift = 5;
  static constexpr int16_t kLargest = 0x7f60;  // the largest finite value on every grid

  int base;
  int shift;

  static TF_OPTIM_INLINE Minifloat Unpack(int16_t range) {
    return {(range & 0x7fff) >> 2, kFinestShift + (range & 3)};
  }

  TF_OPTIM_INLINE int16_t Pack() const {
    return static_cast<int16_t>(base << 2 | (shift - kFinestShift));
  }

  // `lowest` and `highest` are the extreme non-zero magnitudes, or 0 if there is none.
  static TF_OPTIM_INLINE Minifloat Covering(int lowest, int highest) {
    highest = Min(highest, int{kLargest});
    const auto base_at = [=](int shift) {
      return ((highest + (1 << shift) - 1) >> shift) - kLevels;
    };
    int shift = kFinestShift;
    for (int finer = kFinestShift; finer < kCoarsestShift; ++finer) {
      shift += base_at(finer) >= lowest >> finer;
    }
    return {Max(base_at(shift), 0), shift};
  }

  // Both multiply where they could shift. Compilers keep a product in 16-bit lanes, and a shift by
  // a variable count they do not.
  struct Scales {
    uint16_t origin;   // what code 0 would mean, if it were not zero
    uint16_t spacing;  // of the grid
    uint16_t gain;     // 256 / spacing
  };

  TF_OPTIM_INLINE Scales GetScales() const {
    return {static_cast<uint16_t>(base << shift), static_cast<uint16_t>(1 << shift),
            static_cast<uint16_t>(256 >> shift)};
  }

  static TF_OPTIM_INLINE uint16_t Decode(uint8_t byte, Scales s) {
    const uint16_t steps = static_cast<uint16_t>((byte & kLevels) * s.spacing);
    const uint16_t magnitude = steps == 0 ? 0 : static_cast<uint16_t>(steps + s.origin);
    return kSigned ? static_cast<uint16_t>(magnitude | (byte << 8 & 0x8000)) : magnitude;
  }

  // Below the range a signed value (a numerator) becomes zero, and an unsigned one (a denominator)
  // becomes the smallest code. Either way a step can only shrink.
  static TF_OPTIM_INLINE uint8_t Encode(uint16_t bits, uint16_t noise, Scales s) {
    const int16_t magnitude = Min<int16_t>(bits & 0x7fff, kLargest);
    const int16_t least = kSigned || magnitude == 0 ? 0 : s.spacing;
    const uint16_t height = Max<int16_t>(magnitude - s.origin, least);
    const uint16_t code = static_cast<uint16_t>(height * s.gain + (noise >> 8));  // times 256
    return static_cast<uint8_t>((kSigned ? code | (bits & 0x8000) : code) >> 8);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_CODECS_H_
