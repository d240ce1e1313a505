// Adagrad. One of the two epsilons is 0.
#ifndef TF_OPTIM_CORE_RULES_ADAGRAD_H_
#define TF_OPTIM_CORE_RULES_ADAGRAD_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Adagrad : Rule {
  static constexpr const char* kName = "adagrad";
  static constexpr int kSlots = 1;
  static constexpr unsigned kSignedSlots = 0;

  TF_OPTIM_COEFFICIENTS(learning_rate, inner_epsilon, outer_epsilon);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const { StepWith(g, g * g, p, slot); }

  TF_OPTIM_INLINE void StepWith(float g, float square, float& p, float* slot) const {
    slot[0] += square;
    p -= learning_rate * g / (sqrtf(slot[0] + inner_epsilon) + outer_epsilon);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADAGRAD_H_
