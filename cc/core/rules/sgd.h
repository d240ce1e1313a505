// Gradient descent, with and without momentum.
#ifndef TF_OPTIM_CORE_RULES_SGD_H_
#define TF_OPTIM_CORE_RULES_SGD_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Sgd : Rule {
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = 0;
  static constexpr unsigned kSignedSlots = 0;

  TF_OPTIM_COEFFICIENTS(learning_rate);

  TF_OPTIM_INLINE void Step(float g, float& p, float*) const { p -= learning_rate * g; }
};

// (gradient_gain, velocity_gain) is (-learning_rate, 1) with the learning_rate inside the velocity,
// and (1, -learning_rate) with the learning_rate outside it.
struct Momentum : Rule {
  static constexpr const char* kName = "momentum";
  static constexpr int kSlots = 1;
  static constexpr unsigned kSignedSlots = 0b1;

  TF_OPTIM_COEFFICIENTS(momentum, gradient_gain, velocity_gain, nesterov);

  TF_OPTIM_INLINE bool Branches() const { return nesterov != 0; }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float& a = slot[0];
    a = momentum * a + gradient_gain * g;
    p += velocity_gain * (Branches() ? momentum * a + gradient_gain * g : a);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_SGD_H_
