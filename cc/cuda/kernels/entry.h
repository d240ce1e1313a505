// A Tensor in two parts: the signature, which a kernel is compiled for, and the entry, which
// travels in its table. The host and NVRTC both compile this file.
//
// The kernel puts the two together again in local variables. The compiler then sees the signature
// as constants, and drops every rule, format, traversal and stage that it does not name.
#ifndef TF_OPTIM_CUDA_KERNELS_ENTRY_H_
#define TF_OPTIM_CUDA_KERNELS_ENTRY_H_

#include "cc/core/target.h"
#include "cc/cuda/kernels/table.h"

namespace tf_optim {

// What a pass does not read is zero, so that more variables share a kernel.
struct Signature {
  bool walks;     // the pass reads the gradient
  bool has_rule;  // and the weights and slots
  uint8_t rule;
  uint8_t slot_count;
  uint8_t row_moment_count;
  DType weight;
  DType gradient;
  DType average;
  DType slots[kMaxSlots];
  bool signed_slots[kMaxSlots];
  Traversal by;
  bool sparse;
  bool skip_zero_rows;
  bool accumulates;
  bool has_marks;
  bool has_row_mask;
  bool has_average;
  bool gated;
  bool cut;         // into runs; see Geometry
  bool grouped;     // and its tiles follow the groups of int8 state
  bool tile_units;  // a unit of work is one tile
  bool factored;
  bool last_two_axes;
};

static_assert(alignof(Signature) == 1, "signatures are compared and written out as bytes");

// The part of a Task that a block needs.
struct Share {
  int64_t units;
  int32_t units_per_chunk;
};

inline namespace TF_OPTIM_TARGET {

// Calls field(x) or field(x, y) for each word of an entry, in order. Writing and reading an entry
// both go through here.
template <class T, class S, class Field>
TF_OPTIM_INLINE void VisitEntry(const Signature& s, T& t, S& share, Field&& field) {
  const auto fields = [&](auto&... x) { (field(x), ...); };
  field(t.id, share.units_per_chunk);
  field(share.units);
  if (s.walks) fields(t.size, t.gradient.data);
  if (s.walks && !s.tile_units) field(t.unit_size);
  if (s.sparse || s.has_row_mask || s.by != Traversal::kRanges || s.row_moment_count > 0)
    fields(t.rows, t.row_size);
  if (s.sparse) fields(t.listed.ids, t.listed.order, t.listed.count);
  if (s.has_rule) field(t.weight.data);
  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxSlots; ++k) {
    if (k < s.slot_count) field(t.slots[k].data);
    if (s.slots[k] == DType::kUInt8) field(t.slots[k].ranges);
  }
  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxRowMoments; ++k) {
    if (k < s.row_moment_count) field(t.row_moments[k]);
  }
  if (s.has_average) field(t.average.data);
  if (s.accumulates) field(t.accumulator);
  if (s.has_marks) field(t.marks);
  if (s.has_row_mask) field(t.row_mask);
  auto& m = t.geometry;
  if (s.gated) fields(t.gate, m.block_rows);
  if (s.cut) fields(m.cols, m.run, m.runs, m.groups_per_run);
  if (!s.factored) return;
  TF_OPTIM_UNROLL
  for (int k = 0; k < 2; ++k) {
    auto& a = t.axes[k];
    fields(a.moment, a.outer, a.length, a.inner, a.segment, a.partials, a.factors);
  }
}

// The Tensor that a signature stands for, still without its entry.
TF_OPTIM_INLINE Tensor TensorOf(const Signature& s) {
  Tensor t = {};
  t.rule = s.has_rule ? s.rule : 0xff;
  t.slot_count = s.slot_count;
  t.row_moment_count = s.row_moment_count;
  t.weight.dtype = s.weight;
  t.gradient.dtype = s.gradient;
  t.average.dtype = s.average;
  TF_OPTIM_UNROLL
  for (int k = 0; k < kMaxSlots; ++k) {
    t.slots[k].dtype = s.slots[k];
    t.slots[k].is_signed = s.signed_slots[k];
  }
  t.geometry = {kEndlessRun, kEndlessRun, 1, 0, 1};
  t.unit_size = kTile;
  t.measure_by = t.update_by = s.by;
  t.sparse = s.sparse;
  t.skip_zero_rows = s.skip_zero_rows;
  t.has_average = s.has_average;
  t.grouped = s.grouped;
  t.factored = s.factored;
  t.last_two_axes = s.last_two_axes;
  return t;
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CUDA_KERNELS_ENTRY_H_
