// The elementwise part of YellowFin. The tuner, which sees only sums, is in Python.
#ifndef TF_OPTIM_CORE_RULES_YELLOWFIN_H_
#define TF_OPTIM_CORE_RULES_YELLOWFIN_H_

#include "cc/core/rules/sgd.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct YellowFin : Momentum {
  using Extends = Momentum;
  static constexpr const char* kName = "yellowfin";
  static constexpr int kSlots = 2;  // the velocity, and b: the running mean of the gradient
  static constexpr unsigned kSignedSlots = 0b11;
  static constexpr Pass kSumsPass = Pass::kMeasure;

  // observed_scale: the clipping that the statistics see
  TF_OPTIM_COEFFICIENTS(observed_scale, one_minus_beta);

  // The norm of the next b follows from b.g, b.b and g.g, so one read-only pass serves the tuner.
  TF_OPTIM_INLINE float Term(int k, float g, float, const float* slot) const {
    const float b = slot[1];
    return k == 0 ? b * g : k == 1 ? b * b : g != 0 ? 1.0f : 0.0f;
  }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    slot[1] = Lerp(slot[1], observed_scale * g, one_minus_beta);
    Momentum::Step(g, p, slot);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_YELLOWFIN_H_
