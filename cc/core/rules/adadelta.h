// Adadelta: the gradient, times the size of past steps over the size of past gradients.
#ifndef TF_OPTIM_CORE_RULES_ADADELTA_H_
#define TF_OPTIM_CORE_RULES_ADADELTA_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Adadelta : Rule {
  static constexpr const char* kName = "adadelta";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0;

  TF_OPTIM_COEFFICIENTS(learning_rate, one_minus_rho, epsilon);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float &gradients = slot[0], &deltas = slot[1];
    gradients = LerpPositive(gradients, g * g, one_minus_rho);
    const float delta = g * sqrtf((deltas + epsilon) / (gradients + epsilon));
    deltas = LerpPositive(deltas, delta * delta, one_minus_rho);
    p -= learning_rate * delta;
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADADELTA_H_
