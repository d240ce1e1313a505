// The pass that writes, for one tile: accumulate, or decay, step and average.
#ifndef TF_OPTIM_CORE_UPDATE_H_
#define TF_OPTIM_CORE_UPDATE_H_

#include "cc/core/factored.h"
#include "cc/core/rows.h"
#include "cc/core/rules.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// A tile of each slot, in float32.
template <class L>
struct WideSlots {
  using Stored = float;
  float* values[kMaxSlots];

  TF_OPTIM_INLINE void Load(const Tensor& t, const Settings&, const Tile& tile, int k,
                            Request<L>& request, float* storage) {
    values[k] = k < t.slot_count ? request.TakeSlot(t.slots[k], tile, storage) : storage;
  }
  TF_OPTIM_INLINE float Get(int k, int i) const { return values[k][i]; }
  TF_OPTIM_INLINE void Set(int k, int i, int, float x) const { values[k][i] = x; }
  TF_OPTIM_INLINE void Store(const Tensor& t, const Settings& s, const Tile& tile, int k) const {
    StoreSlot<L>(values[k], tile, s.key, kSlotStream, t.slots[k]);
  }
};

// The same in bfloat16, with the same results. The rule's loop converts as it goes, which lets a
// CPU do that while it waits for memory and for the rule's divisions.
template <class L>
struct NarrowSlots {
  using Stored = uint16_t;
  uint16_t* bits[kMaxSlots];
  Noise noise;

  TF_OPTIM_INLINE void Load(const Tensor& t, const Settings& s, const Tile& tile, int k,
                            Request<L>&, uint16_t* storage) {
    if (k >= t.slot_count) return;
    bits[k] = LoadNarrow<L>(t.slots[k], tile, storage);
    if (k == 0) noise = Noise(s.key, kSlotStream, tile.offset);
  }
  TF_OPTIM_INLINE float Get(int k, int i) const { return BFloat16::Decode(bits[k][i]); }
  TF_OPTIM_INLINE void Set(int k, int i, int pos, float x) const {
    bits[k][i] = BFloat16::EncodeSlot(x, noise.At(pos));
  }
  TF_OPTIM_INLINE void Store(const Tensor& t, const Settings&, const Tile& tile, int k) const {
    StoreNarrow<L>(bits[k], tile, noise, t.slots[k]);
  }
};

// Scales the gradient, decays the weights and applies the rule, in one loop.
template <class L, class R, class Slots>
TF_OPTIM_STAGE void ApplyRule(const Settings& s, const RowMoments& row, int size, const float* g,
                              float scale, float* p, const Slots& slots) {
  R rule = MakeRule<R>(s);
  if constexpr (R::kRowSlots != 0) rule.row = row;
  rule.Prepare(s);
  const float decay = s.decay;
  const uint32_t decays = decay != 0 ? ~0u : 0;  // a mask, since infinity * 0 is NaN
  const auto step = [=](int i, int pos) TF_OPTIM_INLINE_LAMBDA {
    float slot[kMaxSlots] = {};
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slot[k] = slots.Get(k, i);
    float weight = p[i];
    weight -= FromBits(BitsOf(weight * decay) & decays);
    rule.Step(g[i] * scale, weight, slot);
    p[i] = weight;
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slots.Set(k, i, pos, slot[k]);
  };
  // In each of these two copies of the loop, the compiler knows which way the rule's branch goes.
  if (L::kInPlace && rule.Branches()) {
    L::Each(0, size, step);
  } else {
    L::Each(0, size, step);
  }
}

template <class L>
TF_OPTIM_INLINE void ClearAccumulator(const Tensor& t, const Tile& tile) {
  if (t.accumulator == nullptr) return;
  L::Write(t.accumulator + tile.offset, tile.size, [](int, int) { return 0.0f; });
}

// Moves the average towards the weights `p`, and overwrites the stored weights if that is due.
template <class L>
TF_OPTIM_INLINE void AdvanceAverage(const Tensor& t, const Settings& s, const Tile& tile,
                                    const float* p, Request<L>& request) {
  alignas(64) float storage[L::kSize];
  float* average = request.Take(t.average, tile, storage);
  const float rate = s.average_rate;
  if (rate == 1) {
    L::Each(0, tile.size, [=](int i, int) { average[i] = p[i]; });
  } else {
    L::Each(0, tile.size, [=](int i, int) { average[i] = Approach(average[i], p[i], rate); });
  }
  Store<L>(average, tile, s.key, kAverageStream, t.average);
  if (s.overwrite && s.moving && tile.open) {
    RoundAsStored<L>(average, tile, s.key, kAverageStream, t.average.dtype);
    Store<L>(average, tile, s.key, kWeightStream, t.weight);
  }
}

// A closed block or an idle row, on a real update.
template <class L>
TF_OPTIM_INLINE void UpdateIdleTile(const Tensor& t, const Settings& s, const Tile& tile) {
  if (tile.live) ClearAccumulator<L>(t, tile);  // the gate may have closed since a micro-step
  if (t.has_average && (tile.open || s.first_update)) {
    alignas(64) float storage[L::kSize];
    Request<L> weight, average;
    const bool aligned = IsAligned<L>(t.weight, tile) & IsAligned<L>(t.average, tile);
    L::Together(aligned, [&](auto lanes) TF_OPTIM_INLINE_LAMBDA {
      weight.template Issue<decltype(lanes)>(t.weight, tile);
      average.template Issue<decltype(lanes)>(t.average, tile);
    });
    AdvanceAverage<L>(t, s, tile, weight.Take(t.weight, tile, storage), average);
  }
}

template <class L>
TF_OPTIM_INLINE void AccumulateTile(const Tensor& t, const Settings& s, const Tile& tile) {
  alignas(64) float storage[L::kSize];
  const float* g = Condition<L>(s, LoadRawGradient<L>(t, tile, storage), tile.size, storage);
  g = AddAccumulated<L>(t, tile, g, 1.0f, storage);
  L::Write(t.accumulator + tile.offset, tile.size, [=](int i, int) { return g[i]; });
}

// The dense arrays that an update reads.
template <class L>
struct UpdateRequests {
  Request<L> gradient, weight, slots[kMaxSlots], accumulator, average;

  TF_OPTIM_INLINE void Issue(const Tensor& t, const Tile& tile) {
    bool aligned = true;
    ForEach(t, [&](Request<L>&, const Buffer& from)
                   TF_OPTIM_INLINE_LAMBDA { aligned &= IsAligned<L>(from, tile); });
    L::Together(aligned, [&](auto lanes) TF_OPTIM_INLINE_LAMBDA {
      ForEach(t, [&](Request<L>& request, const Buffer& from) TF_OPTIM_INLINE_LAMBDA {
        request.template Issue<decltype(lanes)>(from, tile);
      });
    });
  }

  template <class Visit>
  TF_OPTIM_INLINE void ForEach(const Tensor& t, Visit&& visit) {
    if (!t.sparse) visit(gradient, t.gradient);
    visit(weight, t.weight);
    TF_OPTIM_UNROLL
    for (int k = 0; k < kMaxSlots; ++k) {
      if (k < t.slot_count) visit(slots[k], t.slots[k]);
    }
    if (t.accumulator != nullptr) visit(accumulator, Float32Buffer(t.accumulator));
    if (t.has_average) visit(average, t.average);
  }
};

template <class L, class Slots>
TF_OPTIM_STAGE void UpdateTileWith(const Tensor& t, const Settings& s, const Tile& tile,
                                   CurrentRow& row, Sums& sums) {
  alignas(64) float gradient_storage[L::kSize], weight_storage[L::kSize];
  alignas(64) typename Slots::Stored slot_storage[kMaxSlots][L::kSize];
  const int size = tile.size;

  if (kCompiled.sparse && t.sparse) GatherRows<L>(t, tile, gradient_storage);
  UpdateRequests<L> requests;
  requests.Issue(t, tile);
  const float* g = gradient_storage;
  if (!t.sparse) g = requests.gradient.Take(t.gradient, tile, gradient_storage);
  float* stored_p = requests.weight.Take(t.weight, tile, weight_storage);
  Slots slots = {};
  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxSlots; ++k) {
    if (k < t.slot_count) PrefetchAhead<L>(t.slots[k], tile);
    slots.Load(t, s, tile, k, requests.slots[k], slot_storage[k]);
  }

  g = Condition<L>(s, g, size, gradient_storage);
  g = AddAccumulated<L>(t, tile, requests.accumulator, g, s.micro_step_weight, gradient_storage);
  ClearAccumulator<L>(t, tile);
  // Where the rule's loop can be the first to read the gradient, it is. It then waits for all its
  // arrays at once, and the norm finds the gradient in the cache.
  const bool reshaped = s.clip_value != 0 || t.factored || t.row_moment_count > 0;
  double squares = 0;
  if (reshaped) {
    sums.value[kSquares] += squares = Dot<L>(g, g, size);
    g = Clip<L>(s, g, size, gradient_storage);
  }
  if (kCompiled.factored && t.factored) {
    ApplyFactors<L>(t, s, tile, g, gradient_storage);
    g = gradient_storage;
  }

  // At rate 0 the rule works on a copy of the weights, which is then dropped.
  float* p = stored_p;
  if (L::kInPlace && !s.moving) {
    p = weight_storage;
    L::Each(0, size, [=](int i, int) { p[i] = stored_p[i]; });
  }
  Rules::Visit(t.rule, [&](auto tag) TF_OPTIM_STAGE_LAMBDA {
    using R = typename decltype(tag)::Type;
    if constexpr (R::kRowSlots != 0) {
      if (s.clip_value != 0 || s.clip_scale != 1) squares = Dot<L>(g, g, size);
      EnterRow<L, R>(t, s, tile, squares, row);
    }
    ApplyRule<L, R>(s, row.moments, size, g, reshaped ? 1.0f : s.clip_scale, p, slots);
  });
  if (!reshaped) sums.value[kSquares] += Dot<L>(g, g, size);

  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxSlots; ++k) {
    if (k < t.slot_count) slots.Store(t, s, tile, k);
  }
  if (s.moving) Store<L>(p, tile, s.key, kWeightStream, t.weight);
  if (!t.has_average) return;
  // The average follows the weights as they are stored.
  if (!L::kInPlace && s.moving) {
    RoundAsStored<L>(p, tile, s.key, kWeightStream, t.weight.dtype);
  } else if (!s.moving || t.weight.dtype != DType::kFloat32) {
    p = Load<L>(t.weight, tile, weight_storage);
  }
  AdvanceAverage<L>(t, s, tile, p, requests.average);
}

template <class L>
TF_OPTIM_INLINE void UpdateTile(const Tensor& t, const Settings& s, const Tile& tile,
                                CurrentRow& row, Sums& sums) {
  if constexpr (L::kInPlace) {
    bool narrow = t.slot_count > 0;
    for (int k = 0; k < t.slot_count; ++k) narrow &= t.slots[k].dtype != DType::kFloat32;
    if (narrow) return UpdateTileWith<L, NarrowSlots<L>>(t, s, tile, row, sums);
  }
  UpdateTileWith<L, WideSlots<L>>(t, s, tile, row, sums);
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_UPDATE_H_
