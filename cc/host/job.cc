#include "cc/host/job.h"

#include <algorithm>

#include "cc/core/factored.h"
#include "cc/host/bind.h"

namespace tf_optim {
namespace {

// A chunk is one CUDA block, and the least that a CPU thread takes at a time.
constexpr int64_t kChunkElements = 64 * kTile;
constexpr int64_t kLeastUnitsPerChunk = 4;  // one for each warp of a block
// Of a sparse gradient, whose scratch must be set aside before its number of rows is known.
constexpr int64_t kMostChunksOfIds = 4096;

// Positions along an axis in one partial sum. Off the last axis, the partial sums then take 1/128
// of the variable's size.
constexpr int64_t kLastAxisSegment = kChunkElements;
constexpr int64_t kStridedSegment = 128;

struct Work {
  int64_t units;
  int64_t elements;
  int64_t least_per_chunk = 0;
};

Work Traverse(const Tensor& t, Traversal by) {
  if (by == Traversal::kIds) {
    const int64_t count = t.listed.count;
    return {count, count * t.row_size, DivideUp(count, kMostChunksOfIds)};
  }
  return {DivideUp(t.size, t.unit_size), t.size};
}

Work WorkOf(Pass pass, const Tensor& t, const RuleInfo& rule) {
  if (t.size == 0) return {};
  if (pass == Pass::kMeasure) return Traverse(t, t.measure_by);
  if (pass == Pass::kUpdate) return Traverse(t, t.update_by);
  if (pass == Pass::kStatistics) return rule.sums_pass == pass ? Traverse(t, t.update_by) : Work{};
  if (!t.factored) return {};
  const Axis &a = t.axes[0], &b = t.axes[1];
  if (pass == Pass::kAxisSums)
    return {RowSumUnits(t) + AxisSumUnits(b), t.last_two_axes ? t.size : 2 * t.size};
  if (pass == Pass::kAxisFactors) return {AxisFactorUnits(t), a.outer * a.inner};
  return {AxisMomentUnits(a) + AxisMomentUnits(b),
          a.outer * a.inner * Segments(a) + b.outer * b.inner * Segments(b)};
}

Sweep MakeSweep(Pass pass, const Plan& plan, const std::vector<Tensor>& tensors) {
  Sweep sweep;
  sweep.pass = pass;
  for (size_t k = 0; k < tensors.size(); ++k) {
    const Work work = WorkOf(pass, tensors[k], plan.variables[k].rule);
    if (work.units == 0) continue;
    const int64_t per_chunk = std::max({kChunkElements / DivideUp(work.elements, work.units),
                                        kLeastUnitsPerChunk, work.least_per_chunk});
    const int64_t chunks = DivideUp(work.units, per_chunk);
    sweep.tasks.push_back({static_cast<int32_t>(k), work.units, per_chunk, sweep.chunks, chunks});
    sweep.chunks += chunks;
    sweep.elements += work.elements;
  }
  return sweep;
}

// Returns the offset of a new part of the scratch buffer.
int64_t Reserve(Job& job, int64_t bytes) {
  const int64_t offset = job.scratch_bytes;
  job.scratch_bytes += DivideUp(bytes, 64) * 64;
  return offset;
}

void ReserveForAxes(Job& job, Tensor& t) {
  t.last_two_axes =
      t.axes[0].inner == 1 && t.axes[1].inner == t.axes[0].length && t.axes[0].length > 1;
  const int64_t last_axis_segment = t.last_two_axes ? kTile : kLastAxisSegment;
  for (Axis& axis : t.axes) {
    const int64_t moment_bytes = axis.outer * axis.inner * int64_t{sizeof(float)};
    axis.segment = axis.inner == 1 ? last_axis_segment : kStridedSegment;
    axis.partials = Reserve(job, moment_bytes * Segments(axis));
    axis.factors = Reserve(job, moment_bytes);
  }
}

}  // namespace

Job MakeJob(const Plan& plan, Phase phase, const Operands& operands) {
  Job job = {};
  job.call = BindCall(plan, phase, operands.settings);
  job.tensors = BindTensors(plan, operands);
  job.id_count = plan.id_count;

  std::vector<Pass> passes = {Pass::kMeasure};
  if (phase == Phase::kApply) {
    passes = {Pass::kAxisSums, Pass::kAxisMoments, Pass::kAxisFactors, Pass::kStatistics,
              Pass::kUpdate};
    for (Tensor& t : job.tensors) {
      if (t.factored) ReserveForAxes(job, t);
    }
  }
  int64_t most_chunks = 1;
  for (Pass pass : passes) {
    Sweep sweep = MakeSweep(pass, plan, job.tensors);
    most_chunks = std::max(most_chunks, sweep.chunks);
    if (sweep.chunks > 0) job.sweeps.push_back(std::move(sweep));
  }
  job.partials = Reserve(job, most_chunks * int64_t{sizeof(Sums)});
  return job;
}

void CheckRowIds(const Job& job) {
  for (const Tensor& t : job.tensors) {
    const RowIds& listed = t.listed;
    for (int64_t k = 0; k < listed.count; ++k) {
      if (listed.ids[k] == kPaddingRow && listed.order[k] == kPaddingRow) continue;
      if (listed.ids[k] < 0 || listed.ids[k] >= t.rows) {
        Refuse("variable ", t.id, ": row id ", listed.ids[k], " is out of range [0, ", t.rows, ")");
      }
      if (listed.order[k] < 0 || listed.order[k] >= listed.count) {
        Refuse("variable ", t.id, ": order ", listed.order[k], " is out of range [0, ",
               listed.count, ")");
      }
    }
    if (!std::is_sorted(listed.ids, listed.ids + listed.count)) {
      Refuse("variable ", t.id, ": its row ids are not sorted");
    }
  }
}

}  // namespace tf_optim
