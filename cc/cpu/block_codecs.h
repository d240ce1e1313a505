// The slots' codecs of cc/core/codecs.h, a block at a time and with the same bits.
//
// A step on narrow state is bound by the number of vector instructions, so these leave out the
// ones that only odd values need. A group that has such values takes the general encoder.
#ifndef TF_OPTIM_CPU_BLOCK_CODECS_H_
#define TF_OPTIM_CPU_BLOCK_CODECS_H_

#include "cc/core/codecs.h"
#include "cc/core/random.h"
#include "cc/cpu/vectors.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The words of a Noise, for one block after another.
class BlockNoise {
 public:
  TF_OPTIM_INLINE explicit BlockNoise(Noise noise) {
    TF_OPTIM_UNROLL
    for (int part = 0; part < 2; ++part) {
      words_[part] = noise.first + (Counting() + uint32_t(part * kWordsPerVector)) * kGolden;
    }
  }

  // BFloat16::EncodeSlot.
  TF_OPTIM_INLINE Halves Round(Floats a, Floats b) const {
    return Narrow(Words(a) + (words_[0] >> 16), Words(b) + (words_[1] >> 16));
  }

  // BFloat16::Encode.
  TF_OPTIM_INLINE Halves RoundWithCare(Floats a, Floats b) const {
    const auto add = [](Floats x, Words noise) TF_OPTIM_INLINE_LAMBDA {
      const SignedWords magnitude = SignedWords(Words(x) & kMagnitudeMask);
      return Words(x) + (noise >> 16 & Words(magnitude < int32_t{BFloat16::kLargest}));
    };
    return Narrow(add(a, words_[0]), add(b, words_[1]));
  }

  // Noise::LowAt.
  TF_OPTIM_INLINE Halves Low() const { return Narrow(words_[0] << 16, words_[1] << 16); }

  TF_OPTIM_INLINE void Advance() {
    words_[0] += kStep;
    words_[1] += kStep;
  }

  static constexpr uint32_t kStep = kBlock * kGolden;

 private:
  Words words_[2];
};

// A slot that cannot be negative skips this. If it has a sign bit all the same, as a NaN may, that
// shows as a magnitude beyond the largest.
template <bool kSigned>
TF_OPTIM_INLINE Halves Magnitudes(Halves bits) {
  return kSigned ? bits & 0x7fff : bits;
}

// The extreme non-zero magnitudes of some blocks of bfloat16, or 0 if there is none.
class Extremes {
 public:
  TF_OPTIM_INLINE void Include(Halves magnitudes) {
    highest_ = Max(highest_, magnitudes);
    below_lowest_ = Min(below_lowest_, magnitudes - 1);  // zeros wrap around, out of the minimum
  }

  TF_OPTIM_INLINE int Highest() const { return 0xffff - Least(~highest_); }
  TF_OPTIM_INLINE int Lowest() const { return (Least(below_lowest_) + 1) & 0xffff; }

 private:
  Halves highest_ = {};
  Halves below_lowest_ = ~Halves{};
};

// Minifloat, with each code in the upper byte of a half.
template <bool kSigned>
class BlockMinifloat {
 public:
  using Codec = Minifloat<kSigned>;

  TF_OPTIM_INLINE explicit BlockMinifloat(Codec codec)
      : origin_(Halves{} + codec.GetScales().origin),
        gain_(Halves{} + codec.GetScales().gain),
        drop_(8 - codec.shift) {}

  TF_OPTIM_INLINE Halves Decode(Halves bytes) const {
    const Halves code = Magnitudes<kSigned>(bytes), steps = code >> drop_;
    return WherePositive(steps + origin_, steps) | (bytes ^ code);
  }

  // For a group of which Suits holds. `noise` has 8 bits.
  TF_OPTIM_INLINE Halves Encode(Halves bits, Halves noise) const {
    const Halves magnitude = Magnitudes<kSigned>(bits);
    return (SubtractOrZero(magnitude, origin_) * gain_ + noise) | (bits ^ magnitude);
  }

  // Whether no value has to be lowered to the largest code, or raised to the smallest.
  static TF_OPTIM_INLINE bool Suits(Codec codec, int lowest, int highest) {
    return (highest <= Codec::kLargest) &
           (kSigned | (highest == 0) | (lowest >> codec.shift > codec.base));
  }

 private:
  Halves origin_, gain_;
  int drop_;
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_BLOCK_CODECS_H_
