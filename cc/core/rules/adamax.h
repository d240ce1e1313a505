// Adamax: Adam with a decaying maximum in place of the root mean square.
#ifndef TF_OPTIM_CORE_RULES_ADAMAX_H_
#define TF_OPTIM_CORE_RULES_ADAMAX_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Adamax : Rule {
  static constexpr const char* kName = "adamax";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0b01;

  // alpha: rate / (1 - beta_1^t)
  TF_OPTIM_COEFFICIENTS(alpha, one_minus_beta_1, beta_2, epsilon);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float &m = slot[0], &u = slot[1];
    m = Lerp(m, g, one_minus_beta_1);
    u = Max(fabsf(g), beta_2 * u);
    p -= alpha * m / (u + epsilon);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADAMAX_H_
