// A validated call, divided into work that any device can run.
#ifndef TF_OPTIM_HOST_JOB_H_
#define TF_OPTIM_HOST_JOB_H_

#include <vector>

#include "cc/host/array.h"
#include "cc/host/plan.h"

namespace tf_optim {

// A step is at most two calls: one that only reads, and one that applies.
enum class Phase { kMeasure, kApply };

// The state starts with the weights of all the plan's variables. Then, for each in its order:
//   state:   each slot, an int8 one followed by its ranges; the two factored moments; the
//            accumulator; a lazy accumulator's row marks; the average
//   inputs:  the gradient or its rows; their sorted ids and their order; the gate; the row mask
// leaving out what the plan does not give it. Settings follow SettingIndex. Each is float64, and
// either a scalar or one value per id. Measuring needs no coefficients.
struct Operands {
  std::vector<Array> state;
  std::vector<Array> inputs;
  std::vector<Array> settings;
};

// One variable's part of a sweep. Its units are cut into chunks, whose sizes depend on nothing
// but the variable. Each chunk leaves one Sums, and adding those in order gives a result that is
// the same however the chunks were shared out.
struct Task {
  int32_t tensor;  // position in Job::tensors
  int64_t units;
  int64_t units_per_chunk;
  int64_t first_chunk;
  int64_t chunks;
};

// One pass over all the variables that need it. A sweep must finish before the next one starts.
struct Sweep {
  Pass pass;
  std::vector<Task> tasks;  // none is empty
  int64_t chunks = 0;
  int64_t elements = 0;  // roughly how many it touches
};

struct Job {
  Call call;  // the runner fills in `scratch` and `sums`
  std::vector<Tensor> tensors;
  std::vector<Sweep> sweeps;
  int64_t id_count;
  int64_t partials;  // offset into the scratch buffer of one Sums per chunk
  int64_t scratch_bytes;
};

// Checks every dtype and shape, and reads no data. Throws std::invalid_argument.
Job MakeJob(const Plan& plan, Phase phase, const Operands& operands);

// An entry whose id and order are both this stands for no row. It sorts last, and kernels skip it.
constexpr int64_t kPaddingRow = INT64_MAX;

// Checks the ids of sparse gradients, which must be in host memory. Throws std::invalid_argument.
void CheckRowIds(const Job& job);

}  // namespace tf_optim

#endif  // TF_OPTIM_HOST_JOB_H_
