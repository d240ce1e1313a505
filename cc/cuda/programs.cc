#include "cc/cuda/programs.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace tf_optim::cuda {
namespace {

constexpr const char* kKindNames[] = {"sweep", "totals", "quantize", "scalars"};
constexpr const char* kPassNames[] = {"measure",      "axis sums",  "axis moments",
                                      "axis factors", "statistics", "update"};

Signature SignatureOf(const Tensor& t, Pass pass) {
  Signature s = {};
  s.factored = t.factored && pass != Pass::kMeasure;
  s.walks = pass != Pass::kAxisMoments && pass != Pass::kAxisFactors;
  if (!s.walks) return s;

  s.gradient = t.gradient.dtype;
  s.sparse = t.sparse;
  s.accumulates = t.accumulator != nullptr;
  s.gated = t.gate != nullptr;
  s.cut = s.gated || t.geometry.run < t.size;
  s.grouped = s.gated && t.grouped;
  if (pass == Pass::kAxisSums) {
    s.last_two_axes = t.last_two_axes;
    return s;
  }

  s.by = pass == Pass::kMeasure ? t.measure_by : t.update_by;
  s.tile_units = s.by == Traversal::kRanges && !s.cut && t.unit_size == kTile;
  s.has_row_mask = t.row_mask != nullptr;
  s.has_marks = t.marks != nullptr;
  s.skip_zero_rows = t.skip_zero_rows && !t.sparse;
  s.has_rule = pass == Pass::kUpdate || pass == AllRules()[t.rule].sums_pass;
  if (!s.has_rule) return s;

  s.rule = t.rule;
  s.weight = t.weight.dtype;
  s.slot_count = t.slot_count;
  s.row_moment_count = t.row_moment_count;
  for (int k = 0; k < t.slot_count; ++k) {
    s.slots[k] = t.slots[k].dtype;
    s.signed_slots[k] = t.slots[k].is_signed;
  }
  s.has_average = t.has_average && pass == Pass::kUpdate;
  if (s.has_average) s.average = t.average.dtype;
  return s;
}

// The members of CompiledParts, in order.
std::vector<int> PartsOf(const Signature& s) {
  const auto stores = [&](DType d) { return s.weight == d || s.gradient == d || s.average == d; };
  const auto has_slot = [&](DType d) { return std::count(s.slots, s.slots + kMaxSlots, d) > 0; };
  const bool int8 = has_slot(DType::kUInt8);
  return {TensorOf(s).rule,
          s.sparse,
          s.factored,
          stores(DType::kBFloat16),
          stores(DType::kFloat16),
          int8 || has_slot(DType::kBFloat16),
          int8,
          s.tile_units,
          !s.tile_units};
}

}  // namespace

bool Program::operator<(const Program& other) const {
  if (kind != other.kind) return kind < other.kind;
  if (pass != other.pass) return pass < other.pass;
  return std::memcmp(&signature, &other.signature, sizeof signature) < 0;
}

std::string Program::Symbol() const { return std::string("tf_optim_") + kKindNames[kind]; }

// A thread may have 72 registers at 7 blocks, 128 at 4, 168 at 3 and all 255 at 2. At 0 the
// compiler chooses, and takes 119 for int8 Adam, which fits in 72.
std::vector<int> Program::ResidentBlocks() const {
  const Signature& s = signature;
  if (kind != kSweep) return {0};
  if (pass == Pass::kUpdate && s.sparse && s.gated) return {2};  // too slow to compile twice
  if (pass != Pass::kUpdate || !s.tile_units || s.sparse) return {0, 3, 2};
  const int arrays = s.slot_count + s.has_average + s.accumulates + s.factored;
  return arrays <= 2 ? std::vector{7, 4, 2} : std::vector{4, 2};
}

std::string Program::Source(int table_bytes, int resident_blocks) const {
  std::string text;
  const auto define = [&](const char* name, const std::vector<int>& numbers) {
    text += std::string("#define TF_OPTIM_") + name;
    for (size_t k = 0; k < numbers.size(); ++k)
      text += (k ? "," : " ") + std::to_string(numbers[k]);
    text += "\n";
  };
  if (kind == kSweep) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&signature);
    define("PASS", {static_cast<int>(pass)});
    define("TABLE_BYTES", {table_bytes});
    define("BLOCKS", {resident_blocks});
    define("SIGNATURE", {bytes, bytes + sizeof signature});
    define("COMPILED_PARTS", PartsOf(signature));
  }
  return text + "#include \"cc/cuda/kernels/" + kKindNames[kind] + ".h\"\n";
}

std::string Program::Description() const {
  if (kind != kSweep) return kKindNames[kind];
  const Signature& s = signature;
  std::ostringstream text;
  text << kPassNames[static_cast<int>(pass)];
  if (s.has_rule) text << " " << AllRules()[s.rule].name;
  const auto name_unless_float32 = [&](const char* role, DType dtype) {
    if (dtype != DType::kFloat32) text << " " << role << "=" << Describe(dtype);
  };
  name_unless_float32("weights", s.weight);
  name_unless_float32("gradient", s.gradient);
  for (int k = 0; k < s.slot_count; ++k) {
    text << (k == 0 ? " slots=" : ",")
         << (s.slots[k] == DType::kUInt8 ? "int8" : Describe(s.slots[k]));
  }
  if (s.has_average) text << " average=" << Describe(s.average);
  const std::pair<bool, const char*> words[] = {{s.sparse, "sparse"},
                                                {s.by == Traversal::kRows, "by_rows"},
                                                {s.by == Traversal::kIds, "by_ids"},
                                                {s.skip_zero_rows, "skip_zero_rows"},
                                                {s.has_row_mask, "row_mask"},
                                                {s.accumulates, "accumulate"},
                                                {s.gated, "gate"},
                                                {s.cut && !s.gated, "runs"},
                                                {s.grouped, "groups"},
                                                {s.last_two_axes, "last_two_axes"}};
  for (const auto& [on, word] : words) {
    if (on) text << " " << word;
  }
  return text.str();
}

int Program::EntryWords() const {
  if (kind != kSweep) return kind == kTotals ? kTotalsWords : 0;
  const Tensor tensor = {};
  const Share share = {};
  int words = 0;
  VisitEntry(signature, tensor, share, [&](const auto&...) { ++words; });
  return words;
}

std::vector<Batch> BatchesOf(const Job& job, const Sweep& sweep) {
  std::vector<Batch> batches;
  for (const Task& task : sweep.tasks) {
    const Program program = {Program::kSweep, sweep.pass,
                             SignatureOf(job.tensors[task.tensor], sweep.pass)};
    auto batch = std::find_if(batches.begin(), batches.end(), [&](const Batch& b) {
      return !(b.program < program) && !(program < b.program);
    });
    if (batch == batches.end()) batch = batches.insert(batch, {program, {}});
    batch->tasks.push_back(&task);
  }
  return batches;
}

std::vector<Program> ProgramsOf(const Job& job) {
  std::set<Program> programs;
  for (const Sweep& sweep : job.sweeps) {
    for (const Batch& batch : BatchesOf(job, sweep)) programs.insert(batch.program);
    if (SumsOfPass(sweep.pass) > 0) programs.insert({Program::kTotals});
  }
  return {programs.begin(), programs.end()};
}

}  // namespace tf_optim::cuda
