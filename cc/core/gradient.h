// The stages that a tile of the gradient passes through before it reaches the rule.
//
// Each takes the tile as `g`, which may be the caller's own read-only memory, and returns either
// `g` or `out`. A stage that is off costs one branch.
#ifndef TF_OPTIM_CORE_GRADIENT_H_
#define TF_OPTIM_CORE_GRADIENT_H_

#include "cc/core/settings.h"
#include "cc/core/storage.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The first entry of the ids that is not below `row`.
TF_OPTIM_INLINE int64_t FindRow(const RowIds& listed, int64_t row) {
  int64_t lo = 0, hi = listed.count;
  while (lo < hi) {
    const int64_t middle = lo + (hi - lo) / 2;
    if (listed.ids[middle] < row) {
      lo = middle + 1;
    } else {
      hi = middle;
    }
  }
  return lo;
}

// The cursor for a tile that starts at `offset`.
TF_OPTIM_INLINE int64_t CursorAt(const Tensor& t, int64_t offset) {
  return t.sparse ? FindRow(t.listed, offset / t.row_size) : 0;
}

// Adds positions [lo, hi) of the rows that L::kRowsAtOnce entries of the ids, from `first` on,
// stand for. Their order is kept, and so are the bits of the sum, but they share one wait for
// memory.
template <class L, class T, class Decode>
TF_OPTIM_INLINE void AddRepeats(const Tensor& t, int64_t first, int64_t start, int lo, int hi,
                                Decode decode, float* out) {
  uint32_t words[L::kRowsAtOnce][L::kSize];
  const T* values = static_cast<const T*>(t.gradient.data);
  uint32_t valid = 0;
  TF_OPTIM_UNROLL
  for (int r = 0; r < L::kRowsAtOnce; ++r) {
    const int64_t source = t.listed.order[first + r];
    const bool exists = source >= 0 && source < t.listed.count;
    valid |= uint32_t{exists} << r;
    L::FetchSpan(values, (exists ? source : 0) * t.row_size - start, lo, hi, words[r]);
  }
  L::Each(lo, hi, [&](int i, int) {
    TF_OPTIM_UNROLL
    for (int r = 0; r < L::kRowsAtOnce; ++r) {
      if (valid >> r & 1) out[i] += decode(L::template Unpack<T>(words[r], i));
    }
  });
}

// Sums the rows of a sparse gradient that overlap a tile. A GPU cannot report a bad id in time, so
// every index is checked here as well, and a bad one contributes nothing.
template <class L>
TF_OPTIM_STAGE void GatherRows(const Tensor& t, const Tile& tile, float* out) {
  L::Each(0, tile.size, [=](int i, int) { out[i] = 0.0f; });
  for (int64_t k = tile.cursor; k < t.listed.count; ++k) {
    const int64_t id = t.listed.ids[k], source = t.listed.order[k];
    if (id >= t.rows) break;
    if (id < 0 || source < 0 || source >= t.listed.count) continue;
    const int64_t start = id * t.row_size - tile.offset;  // of the row, as a position in the tile
    if (start >= tile.size) break;
    if (start + t.row_size <= 0) continue;
    const int lo = static_cast<int>(Max<int64_t>(start, 0));
    const int hi = static_cast<int>(Min<int64_t>(start + t.row_size, tile.size));
    const auto add = [&](auto code, auto decode) TF_OPTIM_INLINE_LAMBDA {
      using T = decltype(code);
      if constexpr (L::kRowsAtOnce > 1) {
        const int64_t last = k + L::kRowsAtOnce - 1;
        const int edges = static_cast<int>(start | t.row_size) | hi;
        if (last < t.listed.count && t.listed.ids[last] == id &&
            L::IsAligned(reinterpret_cast<uintptr_t>(t.gradient.data), sizeof(T), edges)) {
          // Finding the end first takes the reads of the ids out of the loop's chain of waits.
          const int64_t end = Max(FindRow(t.listed, id + 1), last + 1);
          for (; k + L::kRowsAtOnce <= end; k += L::kRowsAtOnce) {
            AddRepeats<L, T>(t, k, start, lo, hi, decode, out);
          }
          --k;
          return;
        }
      }
      const T* values = static_cast<const T*>(t.gradient.data);
      const int64_t origin = source * t.row_size - start;
      L::Each(lo, hi, [=](int i, int pos) { out[i] += decode(values[origin + pos]); });
    };
    if (t.gradient.dtype == DType::kFloat32) {
      add(float{}, [](float value) { return value; });
    } else if (kCompiled.bfloat16 && t.gradient.dtype == DType::kBFloat16) {
      add(uint16_t{}, [](uint16_t code) { return BFloat16::Decode(code); });
    } else if (kCompiled.float16) {
      add(uint16_t{}, [](uint16_t code) { return Float16::Decode(code); });
    }
  }
}

template <class L>
TF_OPTIM_INLINE const float* LoadRawGradient(const Tensor& t, const Tile& tile, float* out) {
  if (!kCompiled.sparse || !t.sparse) {
    PrefetchAhead<L>(t.gradient, tile);
    return Load<L>(t.gradient, tile, out);
  }
  GatherRows<L>(t, tile, out);
  return out;
}

TF_OPTIM_INLINE bool Cleans(const Settings& s) {
  return s.zero_infs || s.zero_nans || s.saturate != 0;
}

template <class L>
TF_OPTIM_INLINE const float* Clean(const Settings& s, const float* g, int size, float* out) {
  if (!Cleans(s)) return g;
  const bool zero_infs = s.zero_infs, zero_nans = s.zero_nans;
  const uint32_t infinite = zero_infs ? kInfinityBits : 0;
  const uint32_t largest_kept = zero_nans ? kInfinityBits : kMagnitudeMask;
  const float limit = s.saturate != 0 ? s.saturate : FromBits(kInfinityBits);
  L::Each(0, size, [=](int i, int) {
    const uint32_t magnitude = MagnitudeOf(g[i]);
    const float clamped = Clamp(g[i], limit);
    out[i] = ((magnitude == infinite) | (magnitude > largest_kept)) ? 0.0f : clamped;
  });
  return out;
}

template <class L>
TF_OPTIM_INLINE const float* Scale(const float* g, float factor, int size, float* out) {
  if (factor == 1) return g;
  L::Each(0, size, [=](int i, int) { out[i] = g[i] * factor; });
  return out;
}

template <class L>
TF_OPTIM_INLINE const float* Condition(const Settings& s, const float* g, int size, float* out) {
  return Scale<L>(Clean<L>(s, g, size, out), s.gradient_scale, size, out);
}

// (accumulator + g) * weight, where the accumulator's tile has been requested.
template <class L>
TF_OPTIM_INLINE const float* AddAccumulated(const Tensor& t, const Tile& tile,
                                            Request<L>& accumulated, const float* g, float weight,
                                            float* out) {
  if (t.accumulator == nullptr) return g;
  alignas(64) float storage[L::kSize];
  const float* earlier = accumulated.Take(Float32Buffer(t.accumulator), tile, storage);
  L::Each(0, tile.size, [=](int i, int) { out[i] = (earlier[i] + g[i]) * weight; });
  return out;
}

template <class L>
TF_OPTIM_INLINE const float* AddAccumulated(const Tensor& t, const Tile& tile, const float* g,
                                            float weight, float* out) {
  if (t.accumulator == nullptr) return g;
  Request<L> accumulated;
  accumulated.template Issue<L>(Float32Buffer(t.accumulator), tile);
  return AddAccumulated<L>(t, tile, accumulated, g, weight, out);
}

template <class L>
TF_OPTIM_INLINE const float* ClipByValue(const Settings& s, const float* g, int size, float* out) {
  const float limit = s.clip_value;
  if (limit == 0) return g;
  L::Each(0, size, [=](int i, int) { out[i] = Clamp(g[i], limit); });
  return out;
}

template <class L>
TF_OPTIM_INLINE const float* Clip(const Settings& s, const float* g, int size, float* out) {
  return Scale<L>(ClipByValue<L>(s, g, size, out), s.clip_scale, size, out);
}

// The gradient of a real update, as the rule sees it.
template <class L>
TF_OPTIM_INLINE const float* LoadFinalGradient(const Tensor& t, const Settings& s, const Tile& tile,
                                               float* out) {
  const float* g = Condition<L>(s, LoadRawGradient<L>(t, tile, out), tile.size, out);
  return Clip<L>(s, AddAccumulated<L>(t, tile, g, s.micro_step_weight, out), tile.size, out);
}

// This lane's sum of x * y. It is finite whenever the inputs are: a tile that overflows float32 is
// summed again in float64.
template <class L>
TF_OPTIM_STAGE double Dot(const float* x, const float* y, int size) {
  const float quick = L::Sum(size, [=](int i, int) { return x[i] * y[i]; });
  if (MagnitudeOf(quick) < kInfinityBits) return quick;
  double exact = 0;
  L::Each(0, size, [&](int i, int) { exact += static_cast<double>(x[i]) * y[i]; });
  return exact;
}

template <class L>
TF_OPTIM_STAGE uint32_t LargestMagnitude(const float* x, int size) {
  uint32_t largest = 0;
  L::Each(0, size, [&](int i, int) { largest = Max(largest, MagnitudeOf(x[i])); });
  return largest;
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_GRADIENT_H_
