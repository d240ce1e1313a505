// Follow the regularized leader, in its proximal form.
#ifndef TF_OPTIM_CORE_RULES_FTRL_H_
#define TF_OPTIM_CORE_RULES_FTRL_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The usual power of 1/2 has its own variant, because powf does not vectorise.
template <bool kSquareRoot>
struct Ftrl : Rule {
  static constexpr const char* kName = kSquareRoot ? "ftrl" : "ftrl_power";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0b10;

  // power: -learning_rate_power
  // twice_l2: 2 l2 + beta / rate
  TF_OPTIM_COEFFICIENTS(inverse_rate, power, l1, twice_l2, twice_shrinkage);

  TF_OPTIM_INLINE float Root(float n) const { return kSquareRoot ? sqrtf(n) : powf(n, power); }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float &n = slot[0], &z = slot[1];
    const float old_root = Root(n);
    n += g * g;
    const float root = Root(n);
    z += g + twice_shrinkage * p - (root - old_root) * inverse_rate * p;
    const float quadratic = root * inverse_rate + twice_l2;
    const float solution = (Clamp(z, l1) - z) / quadratic;
    p = quadratic != 0 ? solution : p;  // 0 until an empty accumulator sees a gradient
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_FTRL_H_
