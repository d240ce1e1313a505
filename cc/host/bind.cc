#include "cc/host/bind.h"

#include <algorithm>
#include <initializer_list>

#include "cc/core/target.h"

namespace tf_optim {
namespace {

using DTypes = std::initializer_list<DType>;
constexpr DType kFloat32 = DType::kFloat32, kFloat16 = DType::kFloat16;
constexpr DType kBFloat16 = DType::kBFloat16, kUInt8 = DType::kUInt8;

// Hands out a list of arrays in order, checking each against what is expected next.
class Reader {
 public:
  Reader(const char* name, const std::vector<Array>& arrays, size_t first = 0)
      : name_(name), arrays_(arrays), next_(std::min(first, arrays.size())) {}

  // Passes over `count` arrays, if the first of them has shape [0].
  bool SkipIfMissing(size_t count) {
    if (arrays_.size() - next_ < count) return false;
    const Shape& shape = arrays_[next_].shape;
    if (shape.size() != 1 || shape[0] != 0) return false;
    // A vector's sparse gradient with no rows has that shape too.
    if (count > 1 && arrays_[next_ + 1].shape != Shape{0, 0}) return false;
    next_ += count;
    return true;
  }

  const Array& Next(int id, const char* role, DTypes dtypes) {
    if (next_ == arrays_.size()) {
      Refuse("variable ", id, " lacks its ", role, ": only ", next_, " ", name_, " were given");
    }
    const Array& array = arrays_[next_++];
    if (std::find(dtypes.begin(), dtypes.end(), array.dtype) == dtypes.end()) {
      std::string allowed;
      for (DType dtype : dtypes) (allowed += allowed.empty() ? "" : " or ") += Describe(dtype);
      Refuse("variable ", id, ": its ", role, " must be ", allowed, ", got ",
             Describe(array.dtype));
    }
    return array;
  }

  const Array& Next(int id, const char* role, DTypes dtypes, const Shape& shape) {
    const Array& array = Next(id, role, dtypes);
    if (array.shape != shape) {
      Refuse("variable ", id, ": its ", role, " must have shape ", Describe(shape), ", got ",
             Describe(array.shape));
    }
    return array;
  }

  void ExpectEnd() const {
    if (next_ != arrays_.size()) {
      Refuse("the plan uses ", next_, " ", name_, ", but ", arrays_.size(), " were given");
    }
  }

 private:
  const char* name_;
  const std::vector<Array>& arrays_;
  size_t next_;
};

Buffer BufferOf(const Array& array) { return {array.data, nullptr, array.dtype, true}; }

// The product of shape[begin:end].
int64_t Extent(const Shape& shape, size_t begin, size_t end) {
  return ElementCount(Shape(shape.begin() + begin, shape.begin() + end));
}

bool HasRows(const VariablePlan& plan) {
  return plan.packed_gate || plan.lazy || plan.rule.row_slots != 0;
}

// tf_optim/_state/geometry.py makes the same cuts.
Geometry CutIntoRuns(const Tensor& t, const VariablePlan& plan, const Shape& shape) {
  Geometry m = {};
  m.cols = plan.gate_block ? shape.back() : HasRows(plan) ? t.row_size : t.size;
  m.cols = std::max<int64_t>(m.cols, 1);
  m.run = plan.gate_block ? std::min((*plan.gate_block)[1], m.cols) : m.cols;
  m.runs = DivideUp(m.cols, m.run);
  m.groups_per_run = DivideUp(m.run, kTile);
  m.block_rows = plan.gate_block ? (*plan.gate_block)[0] : 1;
  return m;
}

void BindSlots(const VariablePlan& plan, const Shape& shape, Reader& state, Tensor& t) {
  const Geometry& m = t.geometry;
  for (unsigned by_row = plan.rule.row_slots; by_row || t.slot_count < plan.rule.slots;
       by_row >>= 1) {
    if (by_row & 1) {
      const Array& moment = state.Next(t.id, "row moment", {kFloat32}, {t.rows});
      t.row_moments[t.row_moment_count++] = static_cast<float*>(moment.data);
      continue;
    }
    const int k = t.slot_count++;
    Buffer& slot = t.slots[k];
    slot = BufferOf(state.Next(t.id, "slot", {kFloat32, kBFloat16, kUInt8}, shape));
    slot.is_signed = plan.rule.signed_slots >> k & 1;
    if (slot.dtype != kUInt8) continue;
    const Shape groups = {t.size / m.cols * m.runs * m.groups_per_run};
    slot.ranges = static_cast<int16_t*>(state.Next(t.id, "ranges", {DType::kInt16}, groups).data);
    t.grouped = true;
  }
}

void BindAxes(const Pair& axes, const Shape& shape, Reader& state, Tensor& t) {
  if (axes[0] >= axes[1] || axes[1] >= static_cast<int64_t>(shape.size())) {
    Refuse("variable ", t.id, ": cannot factor shape ", Describe(shape), " over axes ", axes[0],
           " and ", axes[1]);
  }
  t.factored = true;
  for (int k = 0; k < 2; ++k) {
    const size_t dropped = axes[1 - k];
    Shape kept = shape;
    kept.erase(kept.begin() + dropped);
    Axis& axis = t.axes[k];
    axis.moment = static_cast<float*>(state.Next(t.id, "factored moment", {kFloat32}, kept).data);
    if (t.size == 0) continue;
    axis.outer = Extent(shape, 0, dropped);
    axis.length = shape[dropped];
    axis.inner = Extent(shape, dropped + 1, shape.size());
  }
}

void BindGradient(const VariablePlan& plan, const Shape& shape, Reader& inputs, Tensor& t) {
  const DTypes floats = {kFloat32, kFloat16, kBFloat16};
  if (!plan.sparse) {
    t.gradient = BufferOf(inputs.Next(t.id, "gradient", floats, shape));
    return;
  }
  const Array& values = inputs.Next(t.id, "gradient", floats);
  if (values.shape.size() != shape.size() ||
      !std::equal(shape.begin() + 1, shape.end(), values.shape.begin() + 1)) {
    Refuse("variable ", t.id, ": a sparse gradient of shape ", Describe(values.shape),
           " does not hold rows of shape ", Describe(shape));
  }
  const Shape count = {values.shape[0]};
  t.sparse = true;
  t.gradient = BufferOf(values);
  t.listed.ids = static_cast<int64_t*>(inputs.Next(t.id, "ids", {DType::kInt64}, count).data);
  t.listed.order = static_cast<int64_t*>(inputs.Next(t.id, "order", {DType::kInt64}, count).data);
  t.listed.count = count[0];
}

void BindGate(const VariablePlan& plan, const Shape& shape, Reader& inputs, Tensor& t) {
  if (!plan.packed_gate && !plan.gate_block) return;
  Shape gates = {t.rows};
  if (plan.gate_block) {
    const int64_t rows = t.size / t.geometry.cols, cols = t.size > 0 ? shape.back() : 0;
    gates = {DivideUp(rows, t.geometry.block_rows), DivideUp(cols, t.geometry.run)};
  }
  t.gate = static_cast<float*>(inputs.Next(t.id, "gate", {kFloat32}, gates).data);
}

void ChooseTraversals(const VariablePlan& plan, bool accumulates, Tensor& t) {
  const bool has_idle_rows =
      plan.lazy && (t.sparse || plan.skip_zero_rows || plan.row_mask || accumulates);
  const Traversal all = has_idle_rows ? Traversal::kRows : Traversal::kRanges;
  // The ids alone will do unless something lives on the other rows: earlier micro-steps, an
  // average that advances, or slots that a rule sums over.
  const bool ids_suffice = t.sparse && !accumulates;
  const bool sums_slots = plan.rule.sums_pass == Pass::kMeasure;
  t.measure_by = ids_suffice && (plan.lazy || !sums_slots) ? Traversal::kIds : all;
  t.update_by = ids_suffice && plan.lazy && !plan.average ? Traversal::kIds : all;

  const bool gated = plan.packed_gate || plan.gate_block;
  const bool rowwise = t.row_moment_count > 0, whole_rows = has_idle_rows || rowwise;
  // A range would run on into the next row, which a row's moments do not allow.
  const bool cut = gated || t.grouped || (rowwise && !has_idle_rows);
  if (!cut) t.geometry = CutIntoRuns(t, VariablePlan{}, {});
  const bool one_run = t.geometry.run >= t.size;
  t.unit_size = whole_rows ? t.row_size : one_run ? kTile : t.geometry.cols;
  t.by_strips = t.geometry.block_rows > 1 && t.geometry.runs > 1 && !whole_rows && !t.sparse;
}

Tensor BindTensor(const Plan& call, const VariablePlan& plan, Reader& weights, Reader& state,
                  Reader& inputs) {
  const bool accumulates = call.accumulates;
  const DTypes floats = {kFloat32, kFloat16, kBFloat16};
  Tensor t = {};
  t.id = plan.id;
  t.rule = static_cast<uint8_t>(plan.rule.index);
  const Array& weight = weights.Next(t.id, "weights", floats);
  const Shape& shape = weight.shape;
  const size_t least_rank = plan.gate_block ? 2 : plan.sparse || HasRows(plan);
  if (shape.size() < least_rank) {
    Refuse("variable ", t.id, ": its rows or gate need rank ", least_rank, " or more, got shape ",
           Describe(shape));
  }
  t.weight = BufferOf(weight);
  t.size = ElementCount(shape);
  t.rows = shape.empty() ? 1 : shape[0];
  t.row_size = t.size > 0 ? t.size / t.rows : 0;
  t.geometry = CutIntoRuns(t, plan, shape);
  t.skip_zero_rows = plan.skip_zero_rows;

  BindSlots(plan, shape, state, t);
  if (plan.axes) BindAxes(*plan.axes, shape, state, t);
  if (accumulates) {
    t.accumulator = static_cast<float*>(state.Next(t.id, "accumulator", {kFloat32}, shape).data);
    if (plan.lazy) {
      t.marks = static_cast<uint8_t*>(state.Next(t.id, "row marks", {kUInt8}, {t.rows}).data);
    }
  }
  t.has_average = plan.average;
  if (plan.average) t.average = BufferOf(state.Next(t.id, "average", floats, shape));
  const bool missing = call.optional && inputs.SkipIfMissing(plan.sparse ? 3 : 1);
  if (missing) {
    t.sparse = true;  // with no rows
  } else {
    BindGradient(plan, shape, inputs, t);
  }
  BindGate(plan, shape, inputs, t);
  if (plan.row_mask) {
    t.row_mask = static_cast<uint8_t*>(inputs.Next(t.id, "row mask", {kUInt8}, {t.rows}).data);
  }
  ChooseTraversals(plan, accumulates, t);
  if (missing && !accumulates) t.size = 0;  // which no pass visits
  return t;
}

}  // namespace

Call BindCall(const Plan& plan, Phase phase, const std::vector<Array>& settings) {
  Call call = {};
  const size_t common = kCommonSettings, most = common + kMaxCoefficients;
  if (settings.size() < common || settings.size() > most) {
    Refuse("expected from ", common, " to ", most, " settings, got ", settings.size());
  }
  call.setting_count = static_cast<int32_t>(settings.size());
  for (const VariablePlan& variable : plan.variables) {
    const size_t needed = common + variable.rule.coefficients;
    if (phase == Phase::kApply && settings.size() != needed) {
      Refuse("rule ", variable.rule.name, " needs ", needed, " settings, got ", settings.size());
    }
  }
  for (size_t k = 0; k < settings.size(); ++k) {
    const Array& setting = settings[k];
    if (setting.dtype != DType::kFloat64 ||
        (!setting.shape.empty() && setting.shape != Shape{plan.id_count})) {
      Refuse("setting ", k, " must be float64 of shape [] or [", plan.id_count, "], got ",
             Describe(setting.dtype), " of shape ", Describe(setting.shape));
    }
    call.settings[k] = {static_cast<const double*>(setting.data), !setting.shape.empty()};
  }
  call.seed = plan.seed;
  call.zero_infs = plan.zero_infs;
  call.zero_nans = plan.zero_nans;
  return call;
}

std::vector<Tensor> BindTensors(const Plan& plan, const Operands& operands) {
  Reader weights("state arrays", operands.state), inputs("inputs", operands.inputs);
  Reader state("state arrays", operands.state, plan.variables.size());
  std::vector<Tensor> tensors;
  tensors.reserve(plan.variables.size());
  for (const VariablePlan& variable : plan.variables) {
    tensors.push_back(BindTensor(plan, variable, weights, state, inputs));
  }
  state.ExpectEnd();
  inputs.ExpectEnd();
  return tensors;
}

}  // namespace tf_optim
