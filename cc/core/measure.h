// The read-only passes, for one tile.
#ifndef TF_OPTIM_CORE_MEASURE_H_
#define TF_OPTIM_CORE_MEASURE_H_

#include "cc/core/factored.h"
#include "cc/core/rules.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

template <class L, class R>
TF_OPTIM_INLINE void AddSumsOf(const Tensor& t, const Settings& s, const Tile& tile, const float* g,
                               Sums& sums) {
  alignas(64) float weight_storage[L::kSize], slot_storage[kMaxSlots][L::kSize];
  const float* p = nullptr;
  if (R::kTermsReadWeights) {
    PrefetchAhead<L>(t.weight, tile);
    p = Load<L>(t.weight, tile, weight_storage);
  }
  const float* slots[kMaxSlots] = {};
  TF_OPTIM_UNROLL
  for (int k = 0; k < R::kSlots; ++k) slots[k] = LoadSlot<L>(t.slots[k], tile, slot_storage[k]);
  const R rule = MakeRule<R>(s);
  const auto term = [&](int which, int i, float gradient) TF_OPTIM_INLINE_LAMBDA {
    float slot[kMaxSlots] = {};
    TF_OPTIM_UNROLL
    for (int k = 0; k < R::kSlots; ++k) slot[k] = slots[k][i];
    return rule.Term(which, gradient, R::kTermsReadWeights ? p[i] : 0.0f, slot);
  };
  constexpr int kCount = kSumCount - kRuleSums;
  double* totals = sums.value + kRuleSums;
  if constexpr (!L::kInPlace) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kCount; ++k) {
      totals[k] += L::Sum(tile.size, [&](int i, int) { return term(k, i, g[i]); });
    }
  } else if constexpr (R::kFactored) {
    ForEachStretch(t, s, tile, [&](int lo, int hi, auto factored) TF_OPTIM_INLINE_LAMBDA {
      const auto own = [&](int k, int i) TF_OPTIM_INLINE_LAMBDA {
        return term(k, lo + i, factored(g[lo + i], lo + i));
      };
      L::template AddSums<kCount>(hi - lo, own, totals, L::FactoredAhead(t, tile, g + lo, p + lo));
    });
  } else {
    const auto own = [&](int k, int i) TF_OPTIM_INLINE_LAMBDA { return term(k, i, g[i]); };
    L::template AddSums<kCount>(tile.size, own, totals, typename L::NoCursors{});
  }
}

// Adds the rule's own sums, if it takes them in pass kPass. The work is in a function of its own,
// because NVRTC 12.0 instantiates both sides of an `if constexpr` on L inside a generic lambda.
template <class L, Pass kPass>
TF_OPTIM_INLINE void AddRuleSums(const Tensor& t, const Settings& s, const Tile& tile,
                                 const float* g, Sums& sums) {
  Rules::Visit(t.rule, [&](auto tag) TF_OPTIM_STAGE_LAMBDA {
    using R = typename decltype(tag)::Type;
    if constexpr (R::kSumsPass == kPass) AddSumsOf<L, R>(t, s, tile, g, sums);
  });
}

template <class L>
TF_OPTIM_STAGE void MeasureTile(const Tensor& t, const Settings& s, const Tile& tile, Sums& sums) {
  alignas(64) float storage[L::kSize];
  if (!t.sparse) PrefetchAlone<L>(t.gradient, tile);
  const float* g = LoadRawGradient<L>(t, tile, storage);
  // Cleaning hides an overflow from the squares, and can be why a row is idle.
  if (Cleans(s)) sums.value[kOverflows] += LargestMagnitude<L>(g, tile.size) >= kInfinityBits;
  if (!tile.live) return;
  g = Condition<L>(s, g, tile.size, storage);
  g = AddAccumulated<L>(t, tile, g, s.micro_step_weight, storage);
  const double squares = Dot<L>(g, g, tile.size);
  g = ClipByValue<L>(s, g, tile.size, storage);
  sums.value[kSquares] += squares;
  if (!Cleans(s)) sums.value[kOverflows] += squares - squares != 0;
  sums.value[kClippedSquares] += s.clip_value == 0 ? squares : Dot<L>(g, g, tile.size);
  AddRuleSums<L, Pass::kMeasure>(t, s, tile, g, sums);
}

template <class L>
TF_OPTIM_STAGE void AddTileStatistics(const Tensor& t, const Settings& s, const Tile& tile,
                                      Sums& sums) {
  alignas(64) float storage[L::kSize];
  const float* g = LoadFinalGradient<L>(t, s, tile, storage);
  if (!L::kInPlace && t.factored) {
    ApplyFactors<L>(t, s, tile, g, storage);
    g = storage;
  }
  AddRuleSums<L, Pass::kStatistics>(t, s, tile, g, sums);
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_MEASURE_H_
