// Lion: steps of fixed size along the sign of a blend of momentum and gradient.
#ifndef TF_OPTIM_CORE_RULES_LION_H_
#define TF_OPTIM_CORE_RULES_LION_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Lion : Rule {
  static constexpr const char* kName = "lion";
  static constexpr int kSlots = 1;
  static constexpr unsigned kSignedSlots = 0b1;

  TF_OPTIM_COEFFICIENTS(learning_rate, one_minus_beta_1, one_minus_beta_2);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    const float blend = Lerp(slot[0], g, one_minus_beta_1);
    p -= blend > 0   ? learning_rate
         : blend < 0 ? -learning_rate
                     : blend;  // zero and NaN are their own sign
    slot[0] = Lerp(slot[0], g, one_minus_beta_2);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_LION_H_
