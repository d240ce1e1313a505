// LAMB: Adam's direction, scaled to the length of the variable.
#ifndef TF_OPTIM_CORE_RULES_LAMB_H_
#define TF_OPTIM_CORE_RULES_LAMB_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The statistics pass works out the moments without storing them, and the update does so again from
// the same stored ones. So both see the same direction, whatever the format of the state.
struct Lamb : Rule {
  static constexpr const char* kName = "lamb";
  static constexpr int kSlots = 2;
  static constexpr unsigned kSignedSlots = 0b01;
  static constexpr Pass kSumsPass = Pass::kStatistics;
  static constexpr bool kTermsReadWeights = true;

  // correction: sqrt(1 - beta_2^t) / (1 - beta_1^t)
  // inner_decay: weight decay that is part of the direction
  // adapts: 0 leaves out the trust ratio
  TF_OPTIM_COEFFICIENTS(learning_rate, correction, one_minus_beta_1, one_minus_beta_2, epsilon,
                        inner_decay, adapts);

  TF_OPTIM_INLINE float Direction(float g, float p, float& m, float& v) const {
    m = Lerp(m, g, one_minus_beta_1);
    v = Lerp(v, g * g, one_minus_beta_2);
    return correction * m / (sqrtf(v) + epsilon) + inner_decay * p;
  }

  // The squares of the direction, and of the weights.
  TF_OPTIM_INLINE float Term(int k, float g, float p, const float* slot) const {
    if (k > 0) return k == 1 ? p * p : 0.0f;
    float m = slot[0], v = slot[1];
    const float u = Direction(g, p, m, v);
    return u * u;
  }

  TF_OPTIM_INLINE void Prepare(const Settings& s) {
    const float direction = sqrtf(s.rule_sums[0]);
    const float decayed_weights = sqrtf(s.rule_sums[1]) * fabsf(1 - s.decay);
    if (adapts != 0 && direction > 0 && decayed_weights > 0)
      learning_rate *= decayed_weights / direction;
  }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    p -= learning_rate * Direction(g, p, slot[0], slot[1]);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_LAMB_H_
