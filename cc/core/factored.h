// A second moment kept as two means, one along each of two axes of the variable.
//
// With q = g^2 + epsilon, R <- R + (1 - d)(mean_j q - R) and C likewise along i. The gradient is
// then multiplied by 1 / sqrt(R / mean_i R) and by 1 / sqrt(C). The two factors stay apart because
// R * C underflows.
#ifndef TF_OPTIM_CORE_FACTORED_H_
#define TF_OPTIM_CORE_FACTORED_H_

#include "cc/core/rules/adafactor.h"
#include "cc/core/traversal.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

constexpr int64_t kStridedRowsAhead = 4;

TF_OPTIM_INLINE int64_t Segments(const Axis& axis) { return DivideUp(axis.length, axis.segment); }

// A unit of kAxisSums sums one segment, for up to a tile of inner positions.
TF_OPTIM_INLINE int64_t AxisSumUnits(const Axis& axis) {
  return axis.outer * Segments(axis) * DivideUp(axis.inner, kTile);
}

// The units of axes[0], which come before those of axes[1].
TF_OPTIM_INLINE int64_t RowSumUnits(const Tensor& t) {
  return t.last_two_axes ? 0 : AxisSumUnits(t.axes[0]);
}

// A unit of kAxisMoments finishes up to a tile of the moment.
TF_OPTIM_INLINE int64_t AxisMomentUnits(const Axis& axis) {
  return DivideUp(axis.outer * axis.inner, kTile);
}

// A unit of kAxisFactors normalises R along i, for one position on all the other axes.
TF_OPTIM_INLINE int64_t AxisFactorUnits(const Tensor& t) {
  return t.axes[0].outer * t.axes[0].inner / t.axes[1].length;
}

// By value, since an index that is known only at run time would move `t` out of a GPU's registers.
TF_OPTIM_INLINE Axis AxisOf(const Tensor& t, bool earlier) {
  const Axis first = t.axes[0], second = t.axes[1];
  if (earlier) return second;
  return first;
}

TF_OPTIM_INLINE float* ScratchAt(const Settings& s, int64_t offset) {
  return reinterpret_cast<float*>(s.scratch + offset);
}

// The final gradient at any offset, with zeros in closed blocks.
template <class L>
TF_OPTIM_INLINE const float* LoadOpenGradient(const Tensor& t, const Settings& s, int64_t offset,
                                              int size, int64_t ahead, float* out) {
  const Tile tile = {offset, size, 0, CursorAt(t, offset), ahead, true, true};
  const float* g = LoadFinalGradient<L>(t, s, tile, out);
  if (t.gate == nullptr) return g;
  Tile part = {};
  ForEachTileIn(t, offset, offset + size, kTile, /*closed_too=*/true, part, [&] {
    const int lo = static_cast<int>(part.offset - offset);
    L::Each(lo, lo + part.size, [=](int i, int) { out[i] = part.open ? g[i] : 0.0f; });
  });
  return out;
}

// Writes partial sums of squares, laid out as [segment, outer, inner]. It takes up to `most` units,
// if they lie side by side and fit a tile of L, and returns how many it took.
template <class L>
TF_OPTIM_STAGE int64_t SumAlongAxis(const Tensor& t, const Settings& s, const Axis& axis,
                                    int64_t unit, int64_t most) {
  const int64_t pieces = DivideUp(axis.inner, kTile), segments = Segments(axis);
  const int64_t inner = unit % pieces * kTile;
  const int64_t segment = unit / pieces % segments, outer = unit / pieces / segments;
  const int64_t begin = segment * axis.segment, end = Min(begin + axis.segment, axis.length);
  float* partial =
      ScratchAt(s, axis.partials) + (segment * axis.outer + outer) * axis.inner + inner;

  // Along the last axis a tile holds many positions of one sum, else one position of many sums.
  const bool last_axis = axis.inner == 1;
  const int64_t widest = L::kInPlace ? Min<int64_t>(most * kTile, kLongTile) : kTile;
  const int width = static_cast<int>(Min(axis.inner - inner, widest));
  const int64_t ahead = width == axis.inner ? 0 : kStridedRowsAhead * axis.inner;
  alignas(64) float storage[L::kSize], sums[L::kSize];
  L::Each(0, width, [&](int i, int) { sums[i] = 0.0f; });
  double total = 0;
  for (int64_t at = begin; at < end; at += last_axis ? kTile : 1) {
    const int size = last_axis ? static_cast<int>(Min<int64_t>(end - at, kTile)) : width;
    const int64_t offset = (outer * axis.length + at) * axis.inner + inner;
    if (!t.sparse) PrefetchAlone<L>(t.gradient, {offset, size, 0, 0, ahead, true, true});
    const float* g = LoadOpenGradient<L>(t, s, offset, size, ahead, storage);
    if (last_axis) {
      total += Dot<L>(g, g, size);
      continue;
    }
    if (!t.last_two_axes) {
      L::Each(0, size, [&](int i, int) { sums[i] += g[i] * g[i]; });
      continue;
    }
    // Each unit's part of this tile is also one segment of a row.
    const Axis& rows = t.axes[0];
    ForEachGroup<L>(Tile{offset, size, inner / kTile, 0, 0, true, true},
                    [&](const Tile& part, int from) TF_OPTIM_INLINE_LAMBDA {
                      const float own = L::Sum(part.size, [&](int i, int) TF_OPTIM_INLINE_LAMBDA {
                        const float square = g[from + i] * g[from + i];
                        sums[from + i] += square;
                        return square;
                      });
                      const float row_sum = static_cast<float>(L::Total(own));
                      const int64_t index = part.group * rows.outer + outer * axis.length + at;
                      if (L::Leader()) ScratchAt(s, rows.partials)[index] = row_sum;
                    });
  }
  if (last_axis) {
    total = L::Total(total);
    if (L::Leader()) *partial = static_cast<float>(total);
  } else {
    L::Write(partial, width, [&](int i, int) { return sums[i]; });
  }
  return L::kInPlace ? DivideUp(width, kTile) : 1;
}

// Updates a tile of a moment from the partial sums, and leaves 1 / sqrt(moment) as its factors.
template <class L>
TF_OPTIM_STAGE void UpdateAxisMoment(const Settings& s, const Axis& axis, int64_t unit) {
  FactoredRule rule;
  memcpy(static_cast<void*>(&rule), s.coefficients, sizeof rule);
  const int64_t count = axis.outer * axis.inner, offset = unit * kTile;
  const int size = static_cast<int>(Min<int64_t>(count - offset, kTile));
  alignas(64) float sums[L::kSize];
  L::Each(0, size, [&](int i, int) { sums[i] = 0.0f; });
  for (int64_t segment = 0, segments = Segments(axis); segment < segments; ++segment) {
    const float* partial = ScratchAt(s, axis.partials) + segment * count + offset;
    L::Each(0, size, [&](int i, int pos) { sums[i] += partial[pos]; });
  }
  float* moment = axis.moment + offset;
  float* factor = ScratchAt(s, axis.factors) + offset;
  const float length = static_cast<float>(axis.length);
  L::Each(0, size, [&](int i, int pos) {
    moment[pos] =
        LerpPositive(moment[pos], sums[i] / length + rule.epsilon_1, rule.one_minus_decay);
    factor[pos] = 1 / sqrtf(moment[pos]);
  });
}

// Multiplies the factors of R by sqrt(mean_i R).
template <class L>
TF_OPTIM_STAGE void NormaliseAxisFactors(const Tensor& t, const Settings& s, int64_t unit) {
  const int64_t length = t.axes[1].length;
  const int64_t stride = t.axes[1].inner / t.axes[0].length;  // of i, in R
  const int64_t origin = unit / stride * length * stride + unit % stride;
  const float* moment = t.axes[0].moment + origin;
  float* factor = ScratchAt(s, t.axes[0].factors) + origin;
  double total = 0;
  for (int64_t at = 0; at < length; at += kTile) {
    total += L::Sum(static_cast<int>(Min<int64_t>(length - at, kTile)),
                    [=](int, int pos) { return moment[(at + pos) * stride]; });
  }
  const float root = sqrtf(static_cast<float>(L::Total(total) / static_cast<double>(length)));
  for (int64_t at = 0; at < length; at += kTile) {
    L::Each(0, static_cast<int>(Min<int64_t>(length - at, kTile)),
            [=](int, int pos) { factor[(at + pos) * stride] *= root; });
  }
}

// Calls visit(lo, hi, factored) for stretches that cover a tile. factored(x, pos) multiplies x by
// the row and column factors of that position.
template <class Visit>
TF_OPTIM_INLINE void ForEachStretch(const Tensor& t, const Settings& s, const Tile& tile,
                                    Visit&& visit) {
  // The variable is [a, i, b, j, c]. R lacks j and C lacks i. Within a stretch along the last axis
  // that is longer than 1, each factor is either constant or contiguous.
  const Axis &j = t.axes[0], &i_axis = t.axes[1];
  const float* row_factors = ScratchAt(s, j.factors);
  const float* column_factors = ScratchAt(s, i_axis.factors);
  const int64_t stretch = j.inner > 1 ? j.inner : j.length;
  for (int lo = 0; lo < tile.size;) {
    const int64_t at = tile.offset + lo, line = at / stretch, within = at - line * stretch;
    const int hi = static_cast<int>(Min<int64_t>(lo + stretch - within, tile.size));
    const int64_t slab = at / i_axis.inner;
    const int64_t column = at + (slab / i_axis.length - slab) * i_axis.inner - lo;
    if (j.inner == 1) {
      const float row_factor = row_factors[line];
      visit(lo, hi, [=](float x, int pos) TF_OPTIM_INLINE_LAMBDA {
        return x * row_factor * column_factors[column + pos];
      });
    } else {
      const int64_t row = line / j.length * j.inner + within - lo;
      visit(lo, hi, [=](float x, int pos) TF_OPTIM_INLINE_LAMBDA {
        return x * row_factors[row + pos] * column_factors[column + pos];
      });
    }
    lo = hi;
  }
}

// Multiplies a tile of the gradient by its factors. A CPU does that in the loop that uses them.
template <class L>
TF_OPTIM_STAGE void ApplyFactors(const Tensor& t, const Settings& s, const Tile& tile,
                                 const float* g, float* out) {
  ForEachStretch(t, s, tile, [=](int lo, int hi, auto factored) TF_OPTIM_INLINE_LAMBDA {
    L::Each(lo, hi, [=](int i, int pos) { out[i] = factored(g[i], pos); });
  });
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_FACTORED_H_
