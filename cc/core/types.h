// The records that host code hands to a kernel.
//
// They are plain data with no member functions, because they cross between translation units
// compiled for different instruction sets, and travel to the GPU as kernel arguments. A field of
// Tensor reaches a GPU only through cc/cuda/kernels/entry.h.
#ifndef TF_OPTIM_CORE_TYPES_H_
#define TF_OPTIM_CORE_TYPES_H_

#include <cstdint>

namespace tf_optim {

// Elements that pass through the stages of a step together. It is also the largest group of int8
// state that shares a range, which makes it part of the stored format.
constexpr int kTile = 256;
// A CPU joins neighbouring tiles up to this size, to spend less on starting and ending each stage.
constexpr int kLongTile = 4 * kTile;
constexpr int kMaxSlots = 3;
constexpr int kMaxRowMoments = 2;
constexpr int kMaxCoefficients = 8;

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kUInt8,
  kInt16,
  kInt64,
  kOther,
};

// What a call does. It arrives as a setting, so the decision never leaves the device.
enum class Action : int { kSkip = 0, kAccumulate = 1, kUpdate = 2 };

// The order of a call's settings. The rule's coefficients follow the common ones.
enum SettingIndex : int {
  kAction,
  kStep,           // t: the number of this update, from 1
  kGradientScale,  // multiplies the cleaned gradient
  kSaturate,       // 0 is off
  kClipValue,      // 0 is off
  kClipScale,      // from norm clipping
  kLearningRate,   // at 0 the weights keep their bits
  kWeightDecay,
  kAverageWeight,  // 1 - momentum of the moving average
  kOverwrite,      // non-zero: the weights take the average's value
  kMicroSteps,     // the number that an accumulated mean is over
  kStream,         // selects the variable's random bits
  kCommonSettings,
};

// The sums over one variable that a pass returns.
enum SumIndex : int {
  kSquares,         // of the gradient before clipping; finite exactly when every element is
  kOverflows,       // positive if the raw gradient holds an infinity or a NaN
  kClippedSquares,  // after clipping by value
  kRuleSums,        // the first of the three that a rule may define
  kSumCount = kRuleSums + 3,
};

struct Sums {
  double value[kSumCount];
};

enum class Pass : int {
  kMeasure,      // read-only: norms, the finite test, and sums that the caller's tuner needs
  kAxisSums,     // factored rules: partial sums of squares along both axes
  kAxisMoments,  // factored rules: the running moments
  kAxisFactors,  // factored rules: the normalised row factors
  kStatistics,   // sums that a rule needs before its own update
  kUpdate,
};

// One stored array: weights, a gradient, a slot or the average.
struct Buffer {
  void* data;
  int16_t* ranges;  // one per group, for kUInt8 only
  DType dtype;
  bool is_signed;
};

// A variable seen as a matrix whose rows are cut into runs. A tile never leaves its run, so
// neither a gate's block nor a lazy row shares a group of int8 state with its neighbour.
// A variable that needs no cuts is one row of one run.
struct Geometry {
  int64_t cols;
  int64_t run;   // columns in a run
  int64_t runs;  // in a row
  int64_t groups_per_run;
  int64_t block_rows;  // rows that share a gate
};

// As `cols` and `run`, it says "no cuts" in a way that a compiler can see, whatever the size.
constexpr int64_t kEndlessRun = int64_t{1} << 62;

// Which rows of a sparse gradient go where. A "row" is a slice along the first axis.
struct RowIds {
  const int64_t* ids;    // ascending, with repeats
  const int64_t* order;  // ids[k] belongs to row order[k] of the gradient's values
  int64_t count;
};

// A factored moment: the variable as [outer, length, inner], reduced over `length`.
struct Axis {
  float* moment;
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t segment;   // positions along `length` in one partial sum
  int64_t partials;  // offset into the scratch buffer, in bytes
  int64_t factors;   // likewise
};

// How a pass divides a variable into units of work.
enum class Traversal : uint8_t {
  kRanges,  // a unit is `unit_size` consecutive elements
  kRows,    // a unit is a row, which may turn out to be idle
  kIds,     // a unit is an entry of RowIds
};

// A variable with everything that belongs to it.
struct Tensor {
  Buffer weight;
  Buffer gradient;
  Buffer slots[kMaxSlots];
  Buffer average;
  float* row_moments[kMaxRowMoments];  // of a row-wise rule
  float* accumulator;
  uint8_t* marks;           // rows that an earlier micro-step listed
  const uint8_t* row_mask;  // if not null, the rows that count as listed
  const float* gate;
  RowIds listed;
  Geometry geometry;
  Axis axes[2];  // [0] reduces the later of the two factored axes, [1] the earlier
  int64_t size;
  int64_t rows;
  int64_t row_size;
  int64_t unit_size;
  int32_t id;  // selects the settings and the row of sums
  uint8_t rule;
  uint8_t slot_count;
  uint8_t row_moment_count;
  Traversal measure_by;
  Traversal update_by;
  bool sparse;
  bool skip_zero_rows;
  bool has_average;
  bool by_strips;  // its units are the rows of a gated matrix, which may be walked in any order
  bool grouped;    // some slot is int8
  bool factored;
  bool last_two_axes;  // are the factored ones, so that one walk gives both kinds of sums
};

struct SettingSource {
  const double* data;
  int32_t stride;  // 0 for a scalar, 1 for one value per variable
};

// What all the variables of a call share.
struct Call {
  SettingSource settings[kCommonSettings + kMaxCoefficients];
  int32_t setting_count;
  uint32_t seed;
  bool zero_infs;
  bool zero_nans;
  char* scratch;
  Sums* sums;  // the result, one entry per id
};

}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_TYPES_H_
