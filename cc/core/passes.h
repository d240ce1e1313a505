// The entry point of the kernels: one pass over some units of one variable.
#ifndef TF_OPTIM_CORE_PASSES_H_
#define TF_OPTIM_CORE_PASSES_H_

#include "cc/core/measure.h"
#include "cc/core/update.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Runs units [first, last), and adds this lane's share of the results to `sums`. Units of one pass
// are independent of each other.
template <class L, Pass kPass>
TF_OPTIM_INLINE void RunUnits(const Tensor& t, const Settings& s, int64_t first, int64_t last,
                              Sums& sums) {
  const bool updating = s.action == Action::kUpdate;
  if constexpr (kPass == Pass::kMeasure) {
    ForEachTile<L>(t, s, kPass, first, last, [&](const Tile& tile) TF_OPTIM_STAGE_LAMBDA {
      if (tile.open && (tile.live || !t.sparse)) MeasureTile<L>(t, s, tile, sums);
    });
  } else if constexpr (kPass == Pass::kUpdate) {
    if (!updating && (s.action == Action::kSkip || t.accumulator == nullptr)) return;
    CurrentRow row = {};
    ForEachTile<L>(t, s, kPass, first, last, [&](const Tile& tile) TF_OPTIM_STAGE_LAMBDA {
      if (!tile.open || !tile.live) {
        if (updating) UpdateIdleTile<L>(t, s, tile);
      } else if (updating) {
        UpdateTile<L>(t, s, tile, row, sums);
      } else {
        AccumulateTile<L>(t, s, tile);
      }
    });
  } else if constexpr (kPass == Pass::kStatistics) {
    if (!updating) return;
    ForEachTile<L>(t, s, kPass, first, last, [&](const Tile& tile) TF_OPTIM_STAGE_LAMBDA {
      if (tile.open && tile.live) AddTileStatistics<L>(t, s, tile, sums);
    });
  } else {
    for (int64_t unit = first; updating && unit < last; ++unit) {
      if constexpr (kPass == Pass::kAxisFactors) {
        NormaliseAxisFactors<L>(t, s, unit);
      } else if constexpr (kPass == Pass::kAxisSums) {
        const int64_t split = RowSumUnits(t);
        SumAlongAxis<L>(t, s, AxisOf(t, unit >= split), unit < split ? unit : unit - split);
      } else {
        const int64_t split = AxisMomentUnits(t.axes[0]);
        UpdateAxisMoment<L>(s, AxisOf(t, unit >= split), unit < split ? unit : unit - split);
      }
    }
  }
}

template <Pass kValue>
struct PassTag {
  static constexpr Pass kPass = kValue;
};

// Calls visit(PassTag<pass>{}), on the host.
template <class Visitor>
void VisitPass(Pass pass, Visitor&& visit) {
  switch (pass) {
    case Pass::kMeasure:
      return visit(PassTag<Pass::kMeasure>{});
    case Pass::kAxisSums:
      return visit(PassTag<Pass::kAxisSums>{});
    case Pass::kAxisMoments:
      return visit(PassTag<Pass::kAxisMoments>{});
    case Pass::kAxisFactors:
      return visit(PassTag<Pass::kAxisFactors>{});
    case Pass::kStatistics:
      return visit(PassTag<Pass::kStatistics>{});
    case Pass::kUpdate:
      return visit(PassTag<Pass::kUpdate>{});
  }
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_PASSES_H_
