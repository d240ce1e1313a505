// Counter-based random bits. tf_optim/_state/random.py produces the same ones.
#ifndef TF_OPTIM_CORE_RANDOM_H_
#define TF_OPTIM_CORE_RANDOM_H_

#include "cc/core/target.h"
#include "cc/core/types.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// An element's slots share their bits. That is cheaper, and in a ratio of slots the errors of
// rounding both the same way partly cancel.
enum Stream : uint32_t { kWeightStream, kAverageStream, kSlotStream };

// 2^32 divided by the golden ratio.
constexpr uint32_t kGolden = 0x9e3779b9u;

// The finaliser of MurmurHash3: each input bit affects each output bit.
TF_OPTIM_INLINE uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

TF_OPTIM_INLINE uint32_t Absorb(uint32_t key, uint32_t word) { return Mix(key + kGolden + word); }

// pos * kStep, for a position in a tile. A CPU looks it up, which saves a vector multiplication.
template <class Word, Word kStep>
struct Multiples {
  alignas(64) Word table[kLongTile];

  constexpr Multiples() : table() {
    for (int pos = 0; pos < kLongTile; ++pos) table[pos] = static_cast<Word>(Word(pos) * kStep);
  }

  static TF_OPTIM_INLINE Word At(int pos) {
#ifdef __CUDACC__
    return static_cast<Word>(Word(pos) * kStep);
#else
    static constexpr Multiples kMultiples;
    return kMultiples.table[pos];
#endif
  }
};

// The bits for the elements of a tile: a hash of (seed, step, variable, stream), plus the
// element's index times kGolden. For any one element they are uniform and independent from step
// to step, which is all that unbiased rounding needs, and they cost one addition per vector.
struct Noise {
  uint32_t first;

  Noise() = default;

  TF_OPTIM_INLINE Noise(uint32_t key, uint32_t stream, int64_t offset)
      : first(Absorb(key, stream) + static_cast<uint32_t>(offset) * kGolden) {}

  // For the part of the tile that starts at `pos`.
  TF_OPTIM_INLINE Noise From(int pos) const {
    Noise later;
    later.first = first + static_cast<uint32_t>(pos) * kGolden;
    return later;
  }

  TF_OPTIM_INLINE uint32_t At(int pos) const {
    return first + Multiples<uint32_t, kGolden>::At(pos);
  }

  // The low half of the same word, for a second rounding of the same element.
  TF_OPTIM_INLINE uint16_t LowAt(int pos) const {
    return static_cast<uint16_t>(first + Multiples<uint16_t, kGolden & 0xffff>::At(pos));
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RANDOM_H_
