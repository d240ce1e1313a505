// The Adam of TensorFlow Addons' AdamW, RectifiedAdam and AdaBelief.
#ifndef TF_OPTIM_CORE_RULES_ADDONS_ADAM_H_
#define TF_OPTIM_CORE_RULES_ADDONS_ADAM_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

template <bool kAmsgrad>
struct AddonsAdam : Rule {
  static constexpr const char* kName = kAmsgrad ? "addons_amsgrad" : "addons_adam";
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static constexpr unsigned kSignedSlots = 0b001;
  static constexpr bool kTellsRowsApart = true;

  // root_gain: 0, with an epsilon of 1, gives the plain momentum steps before rectification
  // least: if not 0, v is AdaBelief's: the mean square of g - m, plus this at each step
  // skips_unlisted_rows: on a row that is not listed, 1 leaves out the decay, and 2 the step as
  // well
  TF_OPTIM_COEFFICIENTS(alpha, one_minus_beta_1, one_minus_beta_2, root_gain, epsilon, least, decay,
                        skips_unlisted_rows);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    const float added = OnlyIf(skips_unlisted_rows == 0, least);
    float &m = slot[0], &v = slot[1];
    m = Lerp(m, g, one_minus_beta_1);
    const float deviation = g - OnlyIf(added != 0, m);
    v = Lerp(v, deviation * deviation, one_minus_beta_2) + added;
    const float moment = kAmsgrad ? slot[2] = Max(v, slot[2]) : v;
    const float step = alpha * m / (root_gain * sqrtf(moment) + epsilon);
    p -= OnlyIf(skips_unlisted_rows != 2, step) + OnlyIf(skips_unlisted_rows == 0, decay * p);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADDONS_ADAM_H_
