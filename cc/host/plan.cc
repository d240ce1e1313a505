#include "cc/host/plan.h"

#include <algorithm>
#include <type_traits>

#include "cc/core/rules.h"
#include "cc/host/words.h"

namespace tf_optim {
namespace {

constexpr int64_t kMaxIds = 1 << 24;
constexpr int64_t kMaxNumber = 0xffffffff;

int64_t Number(std::string_view key, std::string_view text, int64_t lowest, int64_t highest) {
  return NumberIn("plan", key, text, lowest, highest);
}

Pair NumberPair(std::string_view key, std::string_view text, int64_t lowest) {
  const int64_t first = Number(key, Take(text, 'x'), lowest, kMaxNumber);
  return {first, Number(key, text, lowest, kMaxNumber)};
}

template <class R>
std::string CoefficientNames() {
  std::string names = R::kCoefficients;
  names.erase(std::remove(names.begin(), names.end(), ' '), names.end());
  if constexpr (std::is_void_v<typename R::Extends>) {
    return names;
  } else {
    return CoefficientNames<typename R::Extends>() + "," + names;
  }
}

const RuleInfo& FindRule(std::string_view name) {
  for (const RuleInfo& rule : AllRules()) {
    if (rule.name == name) return rule;
  }
  Refuse("plan: unknown rule '", name, "'");
}

// Returns the names of the coefficients, if the header has them.
std::string_view ParseHeader(std::string_view line, Plan& plan) {
  std::string_view coefficients;
  const std::string_view version = Take(line, ' ');
  if (version == "v1") {
    Refuse(
        "this function was traced by tf_optim 0.2 or older, and holds its native ops. Run it "
        "with that release, or export the `tf.function` again, which then holds stock ops");
  }
  if (version != "v2") Refuse("plan: expected it to start with 'v2', got '", version, "'");
  while (!line.empty()) {
    const std::string_view word = Take(line, ' ');
    std::string_view value = word;
    const std::string_view key = Take(value, '=');
    if (key == "variables") {
      plan.id_count = static_cast<int32_t>(Number(key, value, 0, kMaxIds));
    } else if (key == "seed") {
      plan.seed = static_cast<uint32_t>(Number(key, value, 0, kMaxNumber));
    } else if (word == "accumulate") {
      plan.accumulates = true;
    } else if (word == "zero_infs") {
      plan.zero_infs = true;
    } else if (word == "zero_nans") {
      plan.zero_nans = true;
    } else if (word == "optional") {
      plan.optional = true;
    } else if (key == "coefficients" && !value.empty() &&
               value.find_first_of("\"\\") == value.npos) {
      coefficients = value;
    } else {
      Refuse("plan: unknown word '", word, "'");
    }
  }
  return coefficients;
}

VariablePlan ParseVariable(std::string_view line, int32_t id_count) {
  VariablePlan variable;
  variable.rule = FindRule(Take(line, ' '));
  while (!line.empty()) {
    const std::string_view word = Take(line, ' ');
    std::string_view value = word;
    const std::string_view key = Take(value, '=');
    if (key == "id") {
      variable.id = static_cast<int32_t>(Number(key, value, 0, id_count - 1));
    } else if (word == "average") {
      variable.average = true;
    } else if (word == "sparse") {
      variable.sparse = true;
    } else if (word == "lazy") {
      variable.lazy = true;
    } else if (word == "skip_zero_rows") {
      variable.skip_zero_rows = true;
    } else if (word == "row_mask") {
      variable.row_mask = true;
    } else if (word == "gate=packed") {
      variable.packed_gate = true;
    } else if (key == "gate") {
      variable.gate_block = NumberPair(key, value, 1);
    } else if (key == "axes") {
      variable.axes = NumberPair(key, value, 0);
    } else {
      Refuse("plan: unknown word '", word, "'");
    }
  }
  if (variable.id < 0) Refuse("plan: a variable has no id");
  if (variable.skip_zero_rows && !variable.lazy) Refuse("plan: skip_zero_rows needs lazy");
  if (variable.packed_gate && variable.gate_block) Refuse("plan: a variable has two gates");
  if (variable.axes.has_value() != variable.rule.factored) {
    Refuse("plan: rule ", variable.rule.name, variable.axes ? " takes no axes" : " needs axes");
  }
  return variable;
}

}  // namespace

const std::vector<RuleInfo>& AllRules() {
  static const std::vector<RuleInfo> rules = [] {
    std::vector<RuleInfo> found;
    for (int index = 0; index < Rules::kCount; ++index) {
      Rules::Visit(index, [&](auto tag) {
        using R = typename decltype(tag)::Type;
        static const std::string names = CoefficientNames<R>();
        static const std::string name = R::kName + std::string(R::kRowSlots ? "_rowwise" : "");
        found.push_back({name, index, R::kSlots, R::kSignedSlots, R::kRowSlots,
                         kCoefficientCount<R>, names, R::kFactored, R::kSumsPass});
      });
    }
    return found;
  }();
  return rules;
}

Plan ParsePlan(std::string_view text) {
  Plan plan;
  const std::string_view coefficients = ParseHeader(Take(text, '\n'), plan);
  std::vector<bool> seen(plan.id_count);
  while (!text.empty()) {
    const VariablePlan variable = ParseVariable(Take(text, '\n'), plan.id_count);
    if (!coefficients.empty() && coefficients != variable.rule.coefficient_names) {
      Refuse("plan: rule ", variable.rule.name, " takes the coefficients ",
             variable.rule.coefficient_names, ", got ", coefficients);
    }
    if (seen[variable.id]) Refuse("plan: id ", variable.id, " appears twice");
    seen[variable.id] = true;
    plan.variables.push_back(variable);
  }
  return plan;
}

}  // namespace tf_optim
