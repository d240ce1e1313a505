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

// The extreme non-zero magnitudes of some blocks of bfloat16.
class Extremes {
 public:
  TF_OPTIM_INLINE void Include(Halves bits) {
    const Halves magnitude = bits & 0x7fff;
    highest_ = Max(highest_, SignedHalves(magnitude));
    lowest_ = Min(lowest_, SignedHalves(magnitude + kOffset));
  }

  TF_OPTIM_INLINE int Highest() const { return ~Least(~highest_); }
  TF_OPTIM_INLINE int Lowest() const { return (Least(lowest_) - kOffset) & 0xffff; }

 private:
  static constexpr int16_t kOffset = 0x7fff;  // wraps all but zero around, to negative numbers

  SignedHalves highest_ = {};
  SignedHalves lowest_ = SignedHalves{} + kOffset;
};

// Minifloat, with each code in the upper byte of a half.
class BlockMinifloat {
 public:
  BlockMinifloat() = default;

  TF_OPTIM_INLINE explicit BlockMinifloat(int16_t range) {
    const auto codec = Minifloat<true>::Unpack(range);  // which is the same without a sign
    const auto scales = codec.GetScales();
    origin_ = Halves{} + scales.origin;
    gain_ = Halves{} + scales.gain;
    drop_ = 8 - codec.shift;
  }

  TF_OPTIM_INLINE Halves Decode(Halves bytes, bool is_signed) const {
    const Halves code = is_signed ? bytes & 0x7fff : bytes, steps = code >> drop_;
    return WherePositive(steps + origin_, steps) | (bytes ^ code);
  }

  // For a group of which Suits holds. `noise` has 8 bits.
  TF_OPTIM_INLINE Halves Encode(Halves bits, Halves noise, bool is_signed) const {
    const Halves magnitude = bits & 0x7fff;
    const Halves code = SubtractOrZero(magnitude, origin_) * gain_ + noise;
    return is_signed ? code | (bits ^ magnitude) : code;
  }

  // Whether no value has to be lowered to the largest code, or raised to the smallest.
  template <bool kSigned>
  static TF_OPTIM_INLINE bool Suits(Minifloat<kSigned> codec, int lowest, int highest) {
    return highest <= codec.kLargest &&
           (kSigned || highest == 0 || lowest >> codec.shift > codec.base);
  }

 private:
  Halves origin_, gain_;
  int drop_;
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_BLOCK_CODECS_H_
