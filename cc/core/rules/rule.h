// What every update rule provides.
#ifndef TF_OPTIM_CORE_RULES_RULE_H_
#define TF_OPTIM_CORE_RULES_RULE_H_

#include "cc/core/settings.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Declares a rule's float members, and keeps their names. A plan lists the names of what the caller
// computed, so that a difference in order is an error and not a wrong step.
#define TF_OPTIM_COEFFICIENTS(...) \
  float __VA_ARGS__;               \
  static constexpr const char* kCoefficients = #__VA_ARGS__

// A rule is a struct derived from this one, whose only data are its coefficients. It defines:
//
//   TF_OPTIM_COEFFICIENTS   the fields of its Python `Coefficients`, in their order
//   kName                   how a plan refers to it
//   kSlots, kSignedSlots    the number of full-size slots; bit k is set if slot k can be negative
//   Step(g, p, slot)        the update of one element
//
// and may replace the members below.
struct Rule {
  // A base class whose coefficients come before the rule's own.
  using Extends = void;

  // Whether the gradient is first divided by the root of a factored second moment.
  static constexpr bool kFactored = false;

  // Whether it has a coefficient `skips_unlisted_rows`, which the step sets to 0 on listed rows.
  static constexpr bool kTellsRowsApart = false;

  // Bit k is set if slot k of the underlying rule has one value per row. See rowwise.h.
  static constexpr unsigned kRowSlots = 0;

  // The pass in which Term is summed over the variable, or kUpdate for none. kMeasure returns the
  // sums to the caller, and kStatistics hands them to Prepare.
  static constexpr Pass kSumsPass = Pass::kUpdate;
  static constexpr bool kTermsReadWeights = false;

  // This element's contribution to sum number k, of three.
  TF_OPTIM_INLINE float Term(int /*k*/, float /*g*/, float /*p*/, const float* /*slot*/) const {
    return 0;
  }

  // The one condition on coefficients, if any, that Step tests. A loop with such a test in it does
  // not reliably vectorise.
  TF_OPTIM_INLINE bool Branches() const { return false; }

  // Adjusts the coefficients before the update.
  TF_OPTIM_INLINE void Prepare(const Settings&) {}
};

// Moves a running mean towards x. `rate` is 1 - beta, which float32 holds more exactly than beta.
template <class Value>
TF_OPTIM_INLINE Value Lerp(Value mean, Value x, float rate) {
  return mean + (x - mean) * rate;
}

// The same for a divisor with no epsilon beside it. At rate 1 Lerp can cancel a small x to 0.
TF_OPTIM_INLINE float LerpPositive(float mean, float x, float rate) {
  return (mean - mean * rate) + x * rate;
}

// `x` or 0. A compiler turns several `?:` on related tests into branches, which do not vectorise.
TF_OPTIM_INLINE float OnlyIf(bool wanted, float x) {
  return FromBits(BitsOf(x) & -static_cast<uint32_t>(wanted));
}

template <class R>
constexpr int kCoefficientCount = sizeof(R) / sizeof(float);

template <class R>
TF_OPTIM_INLINE R MakeRule(const Settings& s) {
  static_assert(kCoefficientCount<R> <= kMaxCoefficients && R::kSlots <= kMaxSlots);
  R rule;
  memcpy(static_cast<void*>(&rule), s.coefficients, kCoefficientCount<R> * sizeof(float));
  return rule;
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_RULE_H_
