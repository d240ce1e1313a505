// The part of a call that is known when it is traced.
//
// A plan is text, so that a TensorFlow attribute, an XLA attribute and a Python argument can all
// carry it. The first line describes the call, and each further line one variable:
//
//   v2 variables=3 seed=0 accumulate zero_infs zero_nans
//   adam id=0 average
//   adam id=2 sparse lazy gate=32x32
//
//   variables=N     the optimizer has ids 0 to N-1; a call may hold any subset of them
//   accumulate      each variable has an accumulator
//   optional        a gradient of shape [0] is missing, and a sparse one if its ids have shape
//                   [0, 0]. Its variable is left out, or under accumulation has a gradient of zeros
//   coefficients=A,B  the names of the coefficients, which must be those of each variable's rule
//
//   RULE_rowwise    as a rule's name: each of its second moments is float32, with one value per row
//   average         the variable has a moving average
//   sparse          its gradient is a list of rows
//   lazy            rows that a sparse gradient does not list stay as they are
//   skip_zero_rows  with lazy: so do the all-zero rows of a dense gradient
//   row_mask        an input says which rows count as listed: for `lazy`, or else for a rule that
//                   treats the other rows differently
//   gate=RxC        it has a gate for each R x C block of its matrix view
//   gate=packed     it has a gate for each slice along its first axis
//   axes=IxJ        the axes of a factored rule, I < J
#ifndef TF_OPTIM_HOST_PLAN_H_
#define TF_OPTIM_HOST_PLAN_H_

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "cc/core/types.h"

namespace tf_optim {

// What the host needs to know about a rule in cc/core/rules.h.
struct RuleInfo {
  std::string_view name;
  int index;
  int slots;
  unsigned signed_slots;
  unsigned row_slots;  // where the state has one float32 for each row, among the slots
  int coefficients;
  std::string_view coefficient_names;  // separated by commas
  bool factored;
  Pass sums_pass;
};

using Pair = std::array<int64_t, 2>;

struct VariablePlan {
  RuleInfo rule;
  int32_t id = -1;
  bool average = false;
  bool sparse = false;
  bool lazy = false;
  bool skip_zero_rows = false;
  bool row_mask = false;
  bool packed_gate = false;
  std::optional<Pair> gate_block;
  std::optional<Pair> axes;
};

struct Plan {
  int32_t id_count = 0;
  uint32_t seed = 0;
  bool accumulates = false;
  bool zero_infs = false;
  bool zero_nans = false;
  bool optional = false;
  std::vector<VariablePlan> variables;
};

const std::vector<RuleInfo>& AllRules();

// Throws std::invalid_argument.
Plan ParsePlan(std::string_view text);

}  // namespace tf_optim

#endif  // TF_OPTIM_HOST_PLAN_H_
