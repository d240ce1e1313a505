// RMSprop, with the learning rate inside the momentum. One of the two epsilons is 0.
#ifndef TF_OPTIM_CORE_RULES_RMSPROP_H_
#define TF_OPTIM_CORE_RULES_RMSPROP_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Slots: the mean square, then the mean if centered, then the momentum.
template <bool kCentered, bool kMomentum>
struct RmsProp : Rule {
  static constexpr const char* kName =
      kCentered ? (kMomentum ? "rmsprop_centered_momentum" : "rmsprop_centered")
                : (kMomentum ? "rmsprop_momentum" : "rmsprop");
  static constexpr int kSlots = 1 + kCentered + kMomentum;
  static constexpr unsigned kSignedSlots = 0b110;

  TF_OPTIM_COEFFICIENTS(learning_rate, one_minus_rho, inner_epsilon, outer_epsilon, momentum);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const { StepWith(g, g * g, p, slot); }

  TF_OPTIM_INLINE void StepWith(float g, float square, float& p, float* slot) const {
    float variance = slot[0] = Lerp(slot[0], square, one_minus_rho);
    if (kCentered) {
      slot[1] = Lerp(slot[1], g, one_minus_rho);
      variance = Max(variance - slot[1] * slot[1], 0.0f);  // rounding can make it negative
    }
    float u = learning_rate * g / (sqrtf(variance + inner_epsilon) + outer_epsilon);
    if (kMomentum) u = slot[kSlots - 1] = momentum * slot[kSlots - 1] + u;
    p -= u;
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_RMSPROP_H_
