// The update of 16-bit weights with narrow slots: one loop decodes, steps and encodes.
//
// A 32-bit word holds two elements. Taking the even and the odd one apart needs a shift and a mask,
// and no shuffle, so a compiler vectorises the loop over words for any rule. The weights and the
// slots get the bits that the general stages in cc/core/update.h would give them.
#ifndef TF_OPTIM_CPU_NARROW_H_
#define TF_OPTIM_CPU_NARROW_H_

#include "cc/core/update.h"
#include "cc/cpu/blocks.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Two 16-bit elements, the earlier in the lower half. A row may start at an odd element.
typedef uint32_t Pair __attribute__((aligned(2), may_alias));

template <class Codec>
struct PairCodec {
  static TF_OPTIM_INLINE float Decode(uint32_t pair, int odd) {
    return Codec::Decode(odd ? pair >> 16 : pair);
  }
  static TF_OPTIM_INLINE uint32_t Encode(const float* x, const uint32_t* noise) {
    return Codec::Encode(x[0], noise[0]) | Codec::Encode(x[1], noise[1]) << 16;
  }
};

// The same as above, in terms that keep a compiler in 32-bit lanes.
template <>
struct PairCodec<BFloat16> {
  static TF_OPTIM_INLINE float Decode(uint32_t pair, int odd) {
    return FromBits(odd ? pair & 0xffff0000 : pair << 16);
  }
  static TF_OPTIM_INLINE uint32_t EncodeSlot(const float* x, const uint32_t* noise) {
    return (BitsOf(x[0]) + (noise[0] >> 16)) >> 16 |
           ((BitsOf(x[1]) + (noise[1] >> 16)) & 0xffff0000);
  }
  static TF_OPTIM_INLINE uint32_t Encode(const float* x, const uint32_t* noise) {
    const auto safe = [&](int k) TF_OPTIM_INLINE_LAMBDA {
      return noise[k] & -uint32_t{int32_t(MagnitudeOf(x[k])) < int32_t{BFloat16::kLargest}};
    };
    const uint32_t kept[] = {safe(0), safe(1)};
    return EncodeSlot(x, kept);
  }
};

// A tile of each array, as pairs. An int8 slot's is a copy in bfloat16.
struct PairTiles {
  const Pair* gradient;
  Pair* weight;
  Pair* slots[kMaxSlots];
};

// Requests a line of each array in a turn. See Note [Steady prefetching].
template <int kCount>
struct PairCursors {
  uintptr_t at[kCount];
  int stride[kCount];

  TF_OPTIM_INLINE void Turn() {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kCount; ++k) {
      PrefetchLine(at[k]);
      at[k] += stride[k];
    }
  }
};

// Returns the sum of the squares of the conditioned gradient. The loop is bound by arithmetic, so
// with kPlain it leaves out the scales and the decay, which must be off.
template <class R, class Codec, bool kPlain>
TF_OPTIM_STAGE float StepPairs(const Tensor& t, const Settings& s, const Tile& tile,
                               const PairTiles& tiles) {
  using Weights = PairCodec<Codec>;
  using Slots = PairCodec<BFloat16>;
  R rule = MakeRule<R>(s);
  rule.Prepare(s);
  if constexpr (R::kTellsRowsApart) rule.skips_unlisted_rows = 0;
  const WeightDecay decay(kPlain ? 0 : s.decay);
  const float gradient_scale = kPlain ? 1 : s.gradient_scale,
              clip_scale = kPlain ? 1 : s.clip_scale;
  const uint32_t weight_noise = Noise(s.key, kWeightStream, tile.offset).first;
  const uint32_t slot_noise = Noise(s.key, kSlotStream, tile.offset).first;
  const PairTiles own = tiles;

  const auto step = [=](int i, int) TF_OPTIM_INLINE_LAMBDA {
    float squares = 0, p[2], slots[2][kMaxSlots] = {};
    TF_OPTIM_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      TF_OPTIM_UNROLL
      for (int k = 0; k < R::kSlots; ++k) slots[odd][k] = Slots::Decode(own.slots[k][i], odd);
      const float g = Weights::Decode(own.gradient[i], odd) * gradient_scale;
      p[odd] = decay(Weights::Decode(own.weight[i], odd));
      rule.Step(g * clip_scale, p[odd], slots[odd]);
      squares = odd ? squares + g * g : g * g;
    }
    const uint32_t offset = Multiples<uint32_t, 2 * kGolden>::At(i);
    const uint32_t for_weights[] = {offset + weight_noise, offset + (weight_noise + kGolden)};
    const uint32_t for_slots[] = {offset + slot_noise, offset + (slot_noise + kGolden)};
    own.weight[i] = Weights::Encode(p, for_weights);
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) {
      const float both[] = {slots[0][k], slots[1][k]};
      own.slots[k][i] = Slots::EncodeSlot(both, for_slots);
    }
    return squares;
  };

  PairCursors<2 + R::kSlots> cursors;
  const int64_t next = tile.offset + (tile.ahead != 0 ? tile.ahead : kLongTile);
  TF_OPTIM_UNROLL
  for (int k = 0; k < 2 + R::kSlots; ++k) {
    const Buffer& array = k == 0 ? t.gradient : k == 1 ? t.weight : t.slots[k - 2];
    cursors.at[k] = AddressOf(array, next);
    cursors.stride[k] = 2 * kSlowTurn * ElementBytes(array);
  }
  const int count = tile.size / (2 * kSlowTurn) * kSlowTurn;  // so that no loop is left for a rest
  // In each copy of the loop, the compiler knows which way the rule's branch goes.
  if (rule.Branches()) {
    return kPlain ? StepPairs<R, Codec, false>(t, s, tile, tiles)
                  : CpuLanes::Sum(count, step, cursors);
  }
  return CpuLanes::Sum(count, step, cursors);
}

class CpuNarrow {
 public:
  // Whether a tile needs no other stage. It is the same on every instruction set.
  static TF_OPTIM_INLINE bool Suits(const Tensor& t, const Settings& s, const Tile& tile) {
    if (t.weight.dtype == DType::kFloat32 || t.gradient.dtype != t.weight.dtype) return false;
    bool suits = CpuBlocks::Fit(tile) && s.moving && !Cleans(s) && s.clip_value == 0 && !t.sparse &&
                 !t.factored && t.accumulator == nullptr && t.row_mask == nullptr &&
                 t.row_moment_count == 0;
    for (int k = 0; k < t.slot_count; ++k) suits &= t.slots[k].dtype != DType::kFloat32;
    return suits;
  }

  // Writes the weights and the slots. Returns the sum of the gradient's squares, in float32.
  static TF_OPTIM_STAGE float Step(const Tensor& t, const Settings& s, const Tile& tile) {
    RoundedTile decoded[kMaxSlots];
    const auto pairs_of = [&](const Buffer& b) { return AsPairs(TileOf<uint16_t>(b, tile)); };
    PairTiles tiles = {pairs_of(t.gradient), pairs_of(t.weight), {}};
    for (int k = 0; k < t.slot_count; ++k) {
      const bool is_int8 = t.slots[k].dtype == DType::kUInt8;
      if (is_int8) CpuBlocks::LoadBits(t.slots[k], tile, decoded[k].blocks);
      tiles.slots[k] = is_int8 ? AsPairs(decoded[k].blocks) : pairs_of(t.slots[k]);
    }
    const bool is_plain = s.gradient_scale == 1 && s.clip_scale == 1 && s.decay == 0;
    float squares = 0;
    Rules::Visit(t.rule, [&](auto tag) TF_OPTIM_STAGE_LAMBDA {
      using R = typename decltype(tag)::Type;
      if constexpr (!R::kFactored && R::kRowSlots == 0) {
        squares = t.weight.dtype != DType::kBFloat16
                      ? StepPairs<R, Float16, false>(t, s, tile, tiles)
                  : is_plain ? StepPairs<R, BFloat16, true>(t, s, tile, tiles)
                             : StepPairs<R, BFloat16, false>(t, s, tile, tiles);
      }
    });
    for (int k = 0; k < t.slot_count; ++k) {
      if (t.slots[k].dtype == DType::kUInt8)
        CpuBlocks::StoreBits(decoded[k], tile, s.key, t.slots[k]);
    }
    return squares;
  }

 private:
  static TF_OPTIM_INLINE Pair* AsPairs(uint16_t* bits) { return reinterpret_cast<Pair*>(bits); }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_NARROW_H_
