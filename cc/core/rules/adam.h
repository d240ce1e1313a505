// Adam and AMSGrad, with epsilon added to the uncorrected root.
#ifndef TF_OPTIM_CORE_RULES_ADAM_H_
#define TF_OPTIM_CORE_RULES_ADAM_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

template <bool kAmsgrad>
struct Adam : Rule {
  static constexpr const char* kName = kAmsgrad ? "amsgrad" : "adam";
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static constexpr unsigned kSignedSlots = 0b001;

  // alpha: rate * sqrt(1 - beta_2^t) / (1 - beta_1^t)
  // clip_sigma: 0 is off
  TF_OPTIM_COEFFICIENTS(alpha, one_minus_beta_1, one_minus_beta_2, epsilon, clip_sigma);

  TF_OPTIM_INLINE bool Branches() const { return clip_sigma != 0; }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const { StepWith(g, g * g, p, slot); }

  TF_OPTIM_INLINE void StepWith(float g, float square, float& p, float* slot) const {
    float &m = slot[0], &v = slot[1];
    v = Lerp(v, square, one_minus_beta_2);
    float sigma = sqrtf(v);
    if (Branches()) g = Clamp(g, clip_sigma * sigma);
    m = Lerp(m, g, one_minus_beta_1);
    if (kAmsgrad) sigma = sqrtf(slot[2] = Max(v, slot[2]));
    p -= alpha * m / (sigma + epsilon);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADAM_H_
