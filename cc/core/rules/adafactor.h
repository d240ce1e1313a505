// Adafactor's elementwise part. factored.h keeps the row and column moments.
#ifndef TF_OPTIM_CORE_RULES_ADAFACTOR_H_
#define TF_OPTIM_CORE_RULES_ADAFACTOR_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// The first coefficients of a factored rule, which the passes in factored.h read.
struct FactoredRule : Rule {
  TF_OPTIM_COEFFICIENTS(one_minus_decay, epsilon_1);
};

// Slots: the full second moment unless factored, then the momentum.
template <bool kIsFactored, bool kMomentum>
struct Adafactor : FactoredRule {
  using Extends = FactoredRule;
  static constexpr const char* kName =
      kIsFactored ? (kMomentum ? "adafactor_momentum" : "adafactor")
                  : (kMomentum ? "adafactor_full_momentum" : "adafactor_full");
  static constexpr int kSlots = !kIsFactored + kMomentum;
  static constexpr unsigned kSignedSlots = kIsFactored ? 0b1 : 0b10;
  static constexpr bool kFactored = kIsFactored;
  static constexpr Pass kSumsPass = Pass::kStatistics;
  static constexpr bool kTermsReadWeights = true;

  // scale_by_parameter: 0 or 1
  // inverse_clip_threshold: 0 is off
  TF_OPTIM_COEFFICIENTS(rho, scale_by_parameter, epsilon_2, inverse_clip_threshold,
                        one_minus_beta_1);

  TF_OPTIM_INLINE float NextMoment(float g, float v) const {
    return LerpPositive(v, g * g + epsilon_1, one_minus_decay);
  }

  // The squares of the unclipped update, the squares of the weights, and their number.
  TF_OPTIM_INLINE float Term(int k, float g, float p, const float* slot) const {
    if (k == 0) return kIsFactored ? g * g : g * g / NextMoment(g, slot[0]);
    return k == 1 ? p * p : 1.0f;
  }

  TF_OPTIM_INLINE void Prepare(const Settings& s) {
    const float count = Max(s.rule_sums[2], 1.0f);
    const float update_rms = sqrtf(s.rule_sums[0] / count);
    const float decayed_weight_rms = sqrtf(s.rule_sums[1] / count) * fabsf(1 - s.decay);
    if (scale_by_parameter != 0) rho *= Max(decayed_weight_rms, epsilon_2);
    rho /= Max(1.0f, update_rms * inverse_clip_threshold);
  }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    if (!kIsFactored) g /= sqrtf(slot[0] = NextMoment(g, slot[0]));
    float u = rho * g;
    if constexpr (kMomentum) u = slot[kSlots - 1] = Lerp(slot[kSlots - 1], u, one_minus_beta_1);
    p -= u;
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ADAFACTOR_H_
