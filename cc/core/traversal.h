// Cuts a variable into tiles: dense ranges, lazy rows and gated blocks.
#ifndef TF_OPTIM_CORE_TRAVERSAL_H_
#define TF_OPTIM_CORE_TRAVERSAL_H_

#include "cc/core/gradient.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// How far ahead scattered rows are requested.
constexpr int64_t kIdsAhead = 4;

// Long tiles pay where arithmetic sets the pace, and need all their arrays to be prefetched, since
// the hardware does that well only if they take short turns. See Note [Steady prefetching].
TF_OPTIM_INLINE bool TakesLongTiles(const Tensor& t, Pass pass) {
  const bool narrow = (t.slot_count > 0 ? t.slots[0] : t.weight).dtype != DType::kFloat32;
  const bool busy = t.factored ? t.slot_count == 0 : narrow && pass == Pass::kUpdate;
  return busy && pass != Pass::kMeasure && t.row_moment_count == 0 && t.accumulator == nullptr &&
         (!t.has_average || t.average.dtype == DType::kBFloat16);
}

// The last run of the stretch, from `run` on, whose gates are all open or all closed.
TF_OPTIM_INLINE int64_t LastRunLike(const float* gates, int64_t run, int64_t runs) {
  const bool open = gates[run] != 0;
  while (run + 1 < runs && (gates[run + 1] != 0) == open) ++run;
  return run;
}

// Sets the offset, size, group and `open` of `tile` for each tile of elements [begin, end) in turn,
// and calls visit().
template <class Visit>
TF_OPTIM_INLINE void ForEachTileIn(const Tensor& t, int64_t begin, int64_t end, int longest,
                                   bool closed_too, Tile& tile, Visit&& visit) {
  const Geometry& m = t.geometry;
  const bool uncut = m.run == kEndlessRun;
  int64_t row = uncut || begin < m.cols ? 0 : begin / m.cols;
  int64_t col = begin - row * m.cols;
  int64_t run = uncut || col < m.run ? 0 : col / m.run;
  for (int64_t at = begin; at < end;) {
    tile.group = (row * m.runs + run) * m.groups_per_run + (col - run * m.run) / kTile;
    tile.open = true;
    if (t.gate != nullptr) {
      const float* gates = t.gate + row / m.block_rows * m.runs;
      tile.open = gates[run] != 0;
      // Neighbouring runs can share tiles, unless each has its own groups of int8 state.
      if (!tile.open || !t.grouped) run = LastRunLike(gates, run, m.runs);
    }
    ++run;
    const int64_t run_end = Min(run * m.run, m.cols);
    const int64_t stop = uncut ? end : Min(at + run_end - col, end);
    for (; at < stop && (tile.open || closed_too); at += longest, tile.group += longest / kTile) {
      tile.offset = at;
      tile.size = static_cast<int>(Min<int64_t>(stop - at, longest));
      visit();
    }
    at = stop;
    col = run_end;
    if (run == m.runs) {
      ++row;
      col = run = 0;
    }
  }
}

// Like ForEachTileIn for rows [first, last) of a gated matrix. The rows of a band of blocks have
// the same tiles, so it finds them once. Where they leave gaps, each requests a later one.
template <class Visit>
TF_OPTIM_INLINE void ForEachTileByStrips(const Tensor& t, int64_t first, int64_t last,
                                         bool closed_too, Visit&& visit) {
  constexpr int kStripsAtOnce = 32, kTilesAhead = 4;
  const Geometry& m = t.geometry;
  for (int64_t top = first, bottom; top < last; top = bottom) {
    bottom = Min((top / m.block_rows + 1) * m.block_rows, last);
    Tile strips[kStripsAtOnce];
    int count = 0;
    const auto walk_down = [&] {
      int64_t covered = 0;
      for (int k = 0; k < count; ++k) covered += strips[k].size;
      for (int k = 0; k < count && covered < m.cols; ++k) {
        const int later = k + kTilesAhead;
        strips[k].ahead = strips[later % count].offset + later / count * m.cols - strips[k].offset;
      }
      for (int64_t row = top; row < bottom; ++row) {
        for (Tile* tile = strips; tile < strips + count; ++tile) {
          visit(*tile);
          tile->offset += m.cols;
          tile->group += m.runs * m.groups_per_run;
        }
      }
      count = 0;
    };
    Tile found = {};
    found.live = true;
    ForEachTileIn(t, top * m.cols, (top + 1) * m.cols, kTile, closed_too, found, [&] {
      strips[count++] = found;
      if (count == kStripsAtOnce) walk_down();
    });
    walk_down();
  }
}

// Whether a row of a dense gradient holds anything but zeros after cleaning. NaN is not zero.
template <class L>
TF_OPTIM_STAGE bool RowIsNonZero(const Tensor& t, const Settings& s, int64_t row) {
  alignas(64) float storage[L::kSize];
  Tile tile = {};
  for (int64_t col = 0; col < t.row_size; col += kTile) {
    tile.offset = row * t.row_size + col;
    tile.size = static_cast<int>(Min<int64_t>(t.row_size - col, kTile));
    const float* g = Clean<L>(s, Load<L>(t.gradient, tile, storage), tile.size, storage);
    const float count = L::Sum(tile.size, [=](int i, int) { return g[i] != 0 ? 1.0f : 0.0f; });
    if (L::Any(count != 0)) return true;
  }
  return false;
}

// Whether a lazy row takes part in this pass. Under accumulation it does if any micro-step listed
// it, so the update pass also keeps the marks.
template <class L>
TF_OPTIM_INLINE bool RowIsLive(const Tensor& t, const Settings& s, Pass pass, int64_t row,
                               int64_t cursor) {
  const bool listed = t.row_mask != nullptr ? t.row_mask[row] != 0
                      : t.sparse            ? cursor < t.listed.count && t.listed.ids[cursor] == row
                                            : !t.skip_zero_rows || RowIsNonZero<L>(t, s, row);
  if (t.marks == nullptr) return listed;
  const bool marked = t.marks[row] != 0;
  if (pass != Pass::kUpdate) return listed || marked;
  const bool micro_step = s.action == Action::kAccumulate;
  L::Sync();  // every lane has read the mark
  if (L::Leader() && (micro_step ? listed : marked)) t.marks[row] = micro_step;
  return listed || (marked && !micro_step);
}

// Calls visit(tile) for every tile of units [first, last).
template <class L, class Visit>
TF_OPTIM_INLINE void ForEachTile(const Tensor& t, const Settings& s, Pass pass, int64_t first,
                                 int64_t last, Visit&& visit) {
  const Traversal by = pass == Pass::kMeasure ? t.measure_by : t.update_by;
  // With no loops around it, a tile leaves a GPU's registers to its arrays.
  if constexpr (!L::kInPlace && kCompiled.tile_units) {
    if (by == Traversal::kRanges && t.geometry.run == kEndlessRun && t.unit_size == kTile) {
      for (int64_t unit = first; unit < last; ++unit) {
        const int64_t offset = unit * kTile;
        const int size = static_cast<int>(Min<int64_t>(t.size - offset, kTile));
        visit(Tile{offset, size, unit, CursorAt(t, offset), 0, true, true});
      }
      return;
    }
  }
  if constexpr (!kCompiled.other_units) return;
  const int64_t* ids = t.listed.ids;
  int64_t cursor = by == Traversal::kIds ? first : CursorAt(t, first * t.unit_size);
  const auto advance_to = [&](int64_t offset) {
    while (cursor < t.listed.count && ids[cursor] < t.rows &&
           (ids[cursor] < 0 || (ids[cursor] + 1) * t.row_size <= offset)) {
      ++cursor;
    }
  };
  // An update clears a closed block's accumulator, and the first one starts its average.
  const bool closed_too =
      pass == Pass::kUpdate && (t.accumulator != nullptr || (t.has_average && s.first_update));
  if constexpr (L::kInPlace) {
    if (t.by_strips) return ForEachTileByStrips(t, first, last, closed_too, visit);
  }
  const int longest = L::kInPlace && TakesLongTiles(t, pass) ? kLongTile : kTile;
  Tile tile = {};
  tile.live = true;
  for (int64_t unit = first; unit < last; ++unit) {
    int64_t begin, end;
    if (by == Traversal::kRanges) {
      begin = first * t.unit_size;
      end = Min(last * t.unit_size, t.size);
      unit = last;
    } else if (by == Traversal::kRows) {
      begin = unit * t.row_size;
      end = begin + t.row_size;
      advance_to(begin);
      tile.live = RowIsLive<L>(t, s, pass, unit, cursor);
    } else {
      // The first of a run of equal ids does the work of all of them.
      const int64_t id = ids[unit];
      if (id < 0 || id >= t.rows || (unit > 0 && ids[unit - 1] == id)) continue;
      begin = id * t.row_size;
      end = begin + t.row_size;
      cursor = unit;
      const int64_t later = ids[Min(unit + kIdsAhead, t.listed.count - 1)];
      tile.ahead = later > id && later < t.rows ? (later - id) * t.row_size : 0;
    }
    ForEachTileIn(t, begin, end, longest, closed_too, tile, [&]() TF_OPTIM_STAGE_LAMBDA {
      advance_to(tile.offset);
      tile.cursor = cursor;
      visit(tile);
    });
  }
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_TRAVERSAL_H_
