// Schedule-free AdamW. tf_optim/_rules/schedule_free.py derives this form from the published one.
#ifndef TF_OPTIM_CORE_RULES_SCHEDULE_FREE_H_
#define TF_OPTIM_CORE_RULES_SCHEDULE_FREE_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Slots: the lead of the fast iterate over the average, and the second moment.
struct ScheduleFree : Rule {
  static constexpr const char* kName = "schedule_free";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0b01;

  // alpha: rate * sqrt(1 - beta_2^t)
  // decay: rate * weight decay
  // share: of this iterate in the average
  // old_lag, lag: the weights are the average plus this much of the lead, before and after
  TF_OPTIM_COEFFICIENTS(alpha, one_minus_beta_2, epsilon, decay, share, old_lag, lag);

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float &lead = slot[0], &v = slot[1];
    v = Lerp(v, g * g, one_minus_beta_2);
    const float ahead = lead - (alpha * g / (sqrtf(v) + epsilon) + decay * p);
    const float next = ahead - share * ahead;
    p += share * ahead + (lag * next - old_lag * lead);
    lead = next;
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_SCHEDULE_FREE_H_
