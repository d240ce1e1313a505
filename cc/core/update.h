// The pass that writes, for one tile: accumulate, or decay, step and average.
#ifndef TF_OPTIM_CORE_UPDATE_H_
#define TF_OPTIM_CORE_UPDATE_H_

#include "cc/core/factored.h"
#include "cc/core/rows.h"
#include "cc/core/rules.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// A tile of each slot, in float32.
struct SlotTiles {
  float* values[kMaxSlots];
};

class WeightDecay {
 public:
  TF_OPTIM_INLINE explicit WeightDecay(float share) : share_(share), mask_(share != 0 ? ~0u : 0) {}

  TF_OPTIM_INLINE float operator()(float weight) const {
    return weight - FromBits(BitsOf(weight * share_) & mask_);
  }

 private:
  float share_;
  uint32_t mask_;  // since infinity * 0 is NaN
};

// Scales the gradient, decays the weights and applies the rule, in one loop, which on a CPU also
// prefetches and applies the factors. Returns the sum of the squares of `g`, or NaN if the loop
// does not take it.
template <class L, class R>
TF_OPTIM_STAGE float ApplyRule(const Tensor& t, const Settings& s, const Tile& tile,
                               const RowMoments& row, const float* g, float scale, float* p,
                               const SlotTiles& slots) {
  R rule = MakeRule<R>(s);
  if constexpr (R::kRowSlots != 0) rule.row = row;
  rule.Prepare(s);
  const R on_unlisted_rows = rule;
  if constexpr (R::kTellsRowsApart) rule.skips_unlisted_rows = 0;
  const WeightDecay decay(s.decay);
  const auto step_with = [=](const R& own, int i, auto factored) TF_OPTIM_INLINE_LAMBDA {
    float slot[kMaxSlots] = {};
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slot[k] = slots.values[k][i];
    const float gradient = g[i];
    float weight = decay(p[i]);
    own.Step(factored(gradient * scale, i), weight, slot);
    p[i] = weight;
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slots.values[k][i] = slot[k];
    return gradient * gradient;
  };
  const auto unfactored = [](float x, int) TF_OPTIM_INLINE_LAMBDA { return x; };
  const auto step = [=](int i, int)
                        TF_OPTIM_INLINE_LAMBDA { return step_with(rule, i, unfactored); };
  if (R::kTellsRowsApart && t.row_mask != nullptr) {
    int64_t index = tile.offset / t.row_size;
    for (int lo = 0, hi; lo < tile.size; lo = hi, ++index) {
      hi = static_cast<int>(Min<int64_t>((index + 1) * t.row_size - tile.offset, tile.size));
      const R own = t.row_mask[index] != 0 ? rule : on_unlisted_rows;
      L::Each(lo, hi, [=](int i, int) TF_OPTIM_INLINE_LAMBDA { step_with(own, i, unfactored); });
    }
    return FromBits(kMagnitudeMask);
  }
  if constexpr (L::kInPlace && R::kFactored) {
    float total = 0;
    ForEachStretch(t, s, tile, [&](int lo, int hi, auto factored) TF_OPTIM_INLINE_LAMBDA {
      total += L::Sum(
          hi - lo,
          [=](int i, int) TF_OPTIM_INLINE_LAMBDA { return step_with(rule, lo + i, factored); },
          L::FactoredAhead(t, tile, g + lo, p + lo));
    });
    return total;
  } else if constexpr (L::kInPlace) {
    const typename L::template Cursors<R::kSlots> cursors(t, tile, g, p, slots.values);
    // In each of these two copies of the loop, the compiler knows which way the rule's branch goes.
    if (rule.Branches()) return L::Sum(tile.size, step, cursors);
    return L::Sum(tile.size, step, cursors);
  } else {
    L::Each(0, tile.size, step);
    return FromBits(kMagnitudeMask);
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
  const float rate = s.average_weight;
  if constexpr (kHasBlocks<L>) {
    if (t.average.dtype == DType::kBFloat16 && rate != 1 && !s.overwrite && L::Blocks::Fit(tile)) {
      return L::Blocks::Average(p, rate, tile, s.key, t.average);
    }
  }
  alignas(64) float storage[L::kSize];
  float* average = request.Take(t.average, tile, storage);
  if (rate == 1) {
    L::Each(0, tile.size, [=](int i, int) { average[i] = p[i]; });
  } else {
    L::Each(0, tile.size, [=](int i, int) { average[i] = Lerp(average[i], p[i], rate); });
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

// UpdateTile, for a tile that L::Narrow takes in one loop.
template <class L>
TF_OPTIM_STAGE void UpdateNarrowTile(const Tensor& t, const Settings& s, const Tile& tile,
                                     Sums& sums) {
  alignas(64) float storage[L::kSize];
  const float squares = L::Narrow::Step(t, s, tile);
  if (MagnitudeOf(squares) < kInfinityBits) {
    sums.value[kSquares] += squares;
  } else {
    const float* g = Condition<L>(s, Load<L>(t.gradient, tile, storage), tile.size, storage);
    sums.value[kSquares] += Dot<L>(g, g, tile.size);
  }
  if (!t.has_average) return;
  Request<L> average;
  AdvanceAverage<L>(t, s, tile, Load<L>(t.weight, tile, storage), average);
}

template <class L>
TF_OPTIM_STAGE void UpdateTile(const Tensor& t, const Settings& s, const Tile& tile,
                               CurrentRow& row, Sums& sums) {
  if constexpr (kHasBlocks<L>) {
    if (L::Narrow::Suits(t, s, tile)) return UpdateNarrowTile<L>(t, s, tile, sums);
  }
  alignas(64) float gradient_storage[L::kSize], weight_storage[L::kSize];
  alignas(64) float slot_storage[kMaxSlots][L::kSize];
  const int size = tile.size;

  if (kCompiled.sparse && t.sparse) GatherRows<L>(t, tile, gradient_storage);
  UpdateRequests<L> requests;
  requests.Issue(t, tile);
  const float* g = gradient_storage;
  if (!t.sparse) g = requests.gradient.Take(t.gradient, tile, gradient_storage);
  float* stored_p = requests.weight.Take(t.weight, tile, weight_storage);
  SlotTiles slots;
  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxSlots; ++k) {
    slots.values[k] = slot_storage[k];
    if (k >= t.slot_count) continue;
    PrefetchAhead<L>(t.slots[k], tile);
    slots.values[k] = requests.slots[k].TakeSlot(t.slots[k], tile, slot_storage[k]);
  }

  g = Condition<L>(s, g, size, gradient_storage);
  g = AddAccumulated<L>(t, tile, requests.accumulator, g, s.micro_step_weight, gradient_storage);
  ClearAccumulator<L>(t, tile);
  // Where the rule's loop can be the first to read the gradient, it is. It then waits for all its
  // arrays at once.
  const bool factors_apart = !L::kInPlace && kCompiled.factored && t.factored;
  const bool reshaped = s.clip_value != 0 || factors_apart || t.row_moment_count > 0;
  double squares = 0;
  if (reshaped) {
    sums.value[kSquares] += squares = Dot<L>(g, g, size);
    g = Clip<L>(s, g, size, gradient_storage);
  }
  if (factors_apart) {
    ApplyFactors<L>(t, s, tile, g, gradient_storage);
    g = gradient_storage;
  }

  // At rate 0 the rule works on a copy of the weights, which is then dropped.
  float* p = stored_p;
  if (L::kInPlace && !s.moving) {
    p = weight_storage;
    L::Each(0, size, [=](int i, int) { p[i] = stored_p[i]; });
  }
  float in_loop = FromBits(kMagnitudeMask);
  Rules::Visit(t.rule, [&](auto tag) TF_OPTIM_STAGE_LAMBDA {
    using R = typename decltype(tag)::Type;
    if constexpr (R::kRowSlots != 0) {
      if (s.clip_value != 0 || s.clip_scale != 1) squares = Dot<L>(g, g, size);
      EnterRow<L, R>(t, s, tile, squares, row);
    }
    in_loop = ApplyRule<L, R>(t, s, tile, row.moments, g, reshaped ? 1.0f : s.clip_scale, p, slots);
  });
  if (!reshaped) {
    sums.value[kSquares] += MagnitudeOf(in_loop) < kInfinityBits ? in_loop : Dot<L>(g, g, size);
  }

  StoreSlots<L>(slots.values, tile, s.key, t);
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

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_UPDATE_H_
