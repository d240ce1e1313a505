// Nadam: Adam with Nesterov's momentum. The caller folds the corrections into the gains.
#ifndef TF_OPTIM_CORE_RULES_NADAM_H_
#define TF_OPTIM_CORE_RULES_NADAM_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Nadam : Rule {
  static constexpr const char* kName = "nadam";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0b01;
  static constexpr bool kTellsRowsApart = true;

  // skips_unlisted_rows: if not 0, the weights of a row that is not listed stay
  TF_OPTIM_COEFFICIENTS(mean_gain, gradient_gain, one_minus_beta_1, one_minus_beta_2, epsilon,
                        skips_unlisted_rows);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float &m = slot[0], &v = slot[1];
    m = Lerp(m, g, one_minus_beta_1);
    v = Lerp(v, g * g, one_minus_beta_2);
    const float step = (mean_gain * m + gradient_gain * g) / (sqrtf(v) + epsilon);
    p -= OnlyIf(skips_unlisted_rows == 0, step);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_NADAM_H_
