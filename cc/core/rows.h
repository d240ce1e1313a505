// Updates the second moments that a row-wise rule keeps for each row.
//
// No tile of such a variable leaves its row, and a unit of work is whole rows. So the same lanes
// meet a row's tiles, in order, and the first of them that is open does this for the others.
#ifndef TF_OPTIM_CORE_ROWS_H_
#define TF_OPTIM_CORE_ROWS_H_

#include "cc/core/factored.h"
#include "cc/core/rules/rowwise.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The row that is being updated.
struct CurrentRow {
  int64_t end;  // the offset after its last element, or 0 before the first row
  RowMoments moments;
};

// This lane's sum of the final gradient's squares over [begin, end), less the closed blocks.
template <class L>
TF_OPTIM_STAGE double SquaresOver(const Tensor& t, const Settings& s, int64_t begin, int64_t end) {
  alignas(64) float storage[L::kSize];
  double total = 0;
  for (int64_t at = begin; at < end; at += kTile) {
    const int size = static_cast<int>(Min<int64_t>(end - at, kTile));
    const float* g = LoadOpenGradient<L>(t, s, at, size, 0, storage);
    total += Dot<L>(g, g, size);
  }
  return total;
}

// Does nothing unless `tile` starts a row. `squares` is this lane's sum over the tile.
template <class L, class R>
TF_OPTIM_INLINE void EnterRow(const Tensor& t, const Settings& s, const Tile& tile, double squares,
                              CurrentRow& current) {
  if (tile.offset < current.end) return;
  const int64_t row = tile.offset / t.row_size, rest = tile.offset + tile.size;
  current.end = (row + 1) * t.row_size;
  TF_OPTIM_UNROLL
  for (int k = 0; k < R::kRowMoments; ++k) {
    if (tile.ahead != 0) L::Prefetch(t.row_moments[k], (row + tile.ahead / t.row_size) * 4, 4);
    current.moments.before[k] = t.row_moments[k][row];
  }
  if (rest < current.end) squares += SquaresOver<L>(t, s, rest, current.end);
  current.moments.square = static_cast<float>(L::Total(squares) / static_cast<double>(t.row_size));

  R rule = MakeRule<R>(s);
  rule.row = current.moments;
  float weight = 0, slot[kMaxSlots] = {}, after[kMaxRowMoments];
  rule.Step(0, weight, slot, after);
  L::Sync();  // every lane has read the old moments
  TF_OPTIM_UNROLL
  for (int k = 0; k < R::kRowMoments; ++k) {
    if (L::Leader()) t.row_moments[k][row] = after[k];
  }
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_ROWS_H_
