// A tile of bfloat16 or int8 slots, which never exists as float32. One loop decodes a block, takes
// it through the rule and rounds it, so the codec's work fills the wait for roots and divisions.
// Only int8's last rounding comes later, because it needs the range of the whole group.
#ifndef TF_OPTIM_CPU_BLOCK_SLOTS_H_
#define TF_OPTIM_CPU_BLOCK_SLOTS_H_

#include "cc/core/slots.h"
#include "cc/cpu/block_codecs.h"
#include "cc/cpu/lanes.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

#ifndef PD
#define PD 512
#endif
// The arithmetic leaves too few loads in flight for the hardware's prefetcher.
constexpr int64_t kBlocksAhead = PD;  // in elements

// A slot's tile between its two roundings.
struct RoundedGroup {
  Halves blocks[kTile / kBlock];
  int lowest, highest;
};

template <bool kSigned>
TF_OPTIM_RARE void CompressOddGroup(const RoundedGroup& group, const Tile& tile, Noise noise,
                                    const Buffer& to) {
  alignas(64) uint16_t bits[kTile];
  for (int at = 0; at < tile.size; at += kBlock) StoreHalves(group.blocks[at / kBlock], bits + at);
  Compress<CpuLanes, Minifloat<kSigned>>(bits, tile, noise, to);
}

template <bool kSigned>
TF_OPTIM_INLINE void CompressGroup(const RoundedGroup& group, const Tile& tile, Noise noise,
                                   const Buffer& to) {
  const auto covering = Minifloat<kSigned>::Covering(group.lowest, group.highest);
  if (!BlockMinifloat::Suits(covering, group.lowest, group.highest)) {
    return CompressOddGroup<kSigned>(group, tile, noise, to);
  }
  const BlockMinifloat codec(to.ranges[tile.group] = covering.Pack());
  uint8_t* bytes = static_cast<uint8_t*>(to.data) + tile.offset;
  const Halves* block = group.blocks;
  Halves low = BlockNoise(noise).Low();
  for (const uint8_t* end = bytes + tile.size; bytes < end; bytes += kBlock) {
    StoreBytes(codec.Encode(*block++, low >> 8, kSigned), bytes);
    low += static_cast<uint16_t>(BlockNoise::kStep);
  }
}

// It has the members of WideSlots. `Code` is uint8_t for int8 and uint16_t for bfloat16.
template <class Code>
class BlockSlots {
 public:
  static TF_OPTIM_INLINE bool Serves(const Tensor& t, const Tile& tile) {
    bool serves = t.slot_count > 0 && tile.size % kWidestBlock == 0;
    for (int k = 0; k < t.slot_count; ++k) {
      serves &= t.slots[k].dtype == (kInt8 ? DType::kUInt8 : DType::kBFloat16);
    }
    return serves;
  }

  TF_OPTIM_INLINE void Load(const Tensor& t, const Settings& s, const Tile& tile,
                            Request<CpuLanes>*) {
    noise_ = Noise(s.key, kSlotStream, tile.offset);
    ahead_ = tile.ahead == 0 ? kBlocksAhead : 0;
    for (int k = 0; k < t.slot_count; ++k) {
      PrefetchAhead<CpuLanes>(t.slots[k], tile);
      codes_[k] = static_cast<Code*>(t.slots[k].data) + tile.offset;
      if (kInt8) ranges_[k] = t.slots[k].ranges[tile.group];
    }
#ifndef NOAV
    if (t.has_average && ahead_ != 0) {
      const int bytes = ElementBytes(t.average);
      CpuLanes::Prefetch(t.average.data, (tile.offset + ahead_) * bytes, tile.size * bytes);
    }
#endif
  }

  template <class R>
  TF_OPTIM_INLINE void Step(const R& rule, int size, const float* g, float scale, float* p,
                            float decay) {
    if constexpr (R::kSlots > 0) StepBlocks(rule, size, g, scale, p, decay);
  }

  TF_OPTIM_INLINE void Store(const Tensor& t, const Settings&, const Tile& tile) const {
    for (int k = 0; kInt8 && k < t.slot_count; ++k) {
      if (t.slots[k].is_signed) {
        CompressGroup<true>(groups_[k], tile, noise_, t.slots[k]);
      } else {
        CompressGroup<false>(groups_[k], tile, noise_, t.slots[k]);
      }
    }
  }

 private:
  static constexpr bool kInt8 = sizeof(Code) == 1;

  // The rule is written for one element. The compiler turns this loop into one vector of them.
  template <class R>
  static TF_OPTIM_INLINE void StepVector(const R& rule, const float* g, float scale, float* p,
                                         float decay, Floats* slots) {
    alignas(Floats) float weights[kWordsPerVector], x[R::kSlots][kWordsPerVector];
    Floats decayed = LoadVector<Floats>(p);
    if (BitsOf(decay) << 1) decayed -= decayed * decay;
    StoreVector(decayed, weights);
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) StoreVector(slots[k], x[k]);
    TF_OPTIM_INDEPENDENT
#pragma GCC unroll 1
    for (int i = 0; i < kWordsPerVector; ++i) {
      float weight = weights[i], slot[kMaxSlots] = {};
      TF_OPTIM_UNROLL
      for (int k = 0; k < R::kSlots; ++k) slot[k] = x[k][i];
      rule.Step(g[i] * scale, weight, slot);
      p[i] = weight;
      TF_OPTIM_UNROLL
      for (int k = 0; k < R::kSlots; ++k) x[k][i] = slot[k];
    }
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slots[k] = LoadVector<Floats>(x[k]);
  }

  template <class R>
  TF_OPTIM_INLINE void StepBlocks(const R& rule, int size, const float* g, float scale, float* p,
                                  float decay) {
    constexpr int kSlots = R::kSlots;
    const int64_t ahead = ahead_;
    BlockNoise noise(noise_);
    Code* codes[kSlots];
    BlockMinifloat codecs[kSlots];
    Extremes extremes[kSlots];
    TF_OPTIM_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      codes[k] = codes_[k];
      if (kInt8) codecs[k] = BlockMinifloat(ranges_[k]);
    }
#if V & 1
    if constexpr (kInt8) for (uint64_t at = 0; at < static_cast<uint64_t>(size); at += kBlock) {
      TF_OPTIM_UNROLL
      for (int k = 0; k < kSlots; ++k) groups_[k].blocks[at / kBlock] = codecs[k].Decode(LoadBytes(codes[k] + at), R::kSignedSlots >> k & 1);
    }
#endif
#if V & 4
    Halves next[kSlots];
    if constexpr (kInt8) for (int k = 0; k < kSlots; ++k) next[k] = codecs[k].Decode(LoadBytes(codes[k]), R::kSignedSlots >> k & 1);
#endif
    for (uint64_t at = 0; at < static_cast<uint64_t>(size); at += kBlock, noise.Advance()) {
      CpuLanes::Prefetch(g, (at + ahead) * sizeof(float), kBlock * sizeof(float));
      CpuLanes::Prefetch(p, (at + ahead) * sizeof(float), kBlock * sizeof(float));
      Floats first[kSlots], second[kSlots];
      TF_OPTIM_UNROLL
      for (int k = 0; k < kSlots; ++k) {
        CpuLanes::Prefetch(codes[k], (at + ahead) * sizeof(Code), kBlock * sizeof(Code));
        Halves bits;
        if constexpr (kInt8) {
#if V & 1
 bits = groups_[k].blocks[at / kBlock];
#elif V & 4
 bits = next[k]; next[k] = codecs[k].Decode(LoadBytes(codes[k] + at + kBlock), R::kSignedSlots >> k & 1);
#else
          bits = codecs[k].Decode(LoadBytes(codes[k] + at), R::kSignedSlots >> k & 1);
#endif
        } else {
          bits = LoadHalves(codes[k] + at);
        }
        first[k] = Floats(Widen(bits, 0));
        second[k] = Floats(Widen(bits, 1));
      }
      StepVector(rule, g + at, scale, p + at, decay, first);
      StepVector(rule, g + at + kWordsPerVector, scale, p + at + kWordsPerVector, decay, second);
      TF_OPTIM_UNROLL
      for (int k = 0; k < kSlots; ++k) {
        const Halves bits = noise.Round(first[k], second[k]);
        if constexpr (kInt8) {
          if (!(V&2)) extremes[k].Include(bits);
          groups_[k].blocks[at / kBlock] = bits;
        } else {
          StoreHalves(bits, codes[k] + at);
        }
      }
    }
    if constexpr (kInt8) {
      if (V&2) for (uint64_t at = 0; at < static_cast<uint64_t>(size); at += kBlock) for (int k = 0; k < kSlots; ++k) extremes[k].Include(groups_[k].blocks[at / kBlock]);
      TF_OPTIM_UNROLL
      for (int k = 0; k < kSlots; ++k) {
        groups_[k].lowest = extremes[k].Lowest();
        groups_[k].highest = extremes[k].Highest();
      }
    }
  }

  RoundedGroup groups_[kMaxSlots];
  Code* codes_[kMaxSlots];
  int16_t ranges_[kMaxSlots];
  int64_t ahead_;
  Noise noise_;
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_BLOCK_SLOTS_H_
