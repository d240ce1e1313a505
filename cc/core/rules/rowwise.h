// A rule with one second moment for each row of a variable, in place of one for each weight.
#ifndef TF_OPTIM_CORE_RULES_ROWWISE_H_
#define TF_OPTIM_CORE_RULES_ROWWISE_H_

#include "cc/core/rules/rule.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// What all the elements of a row share in an update.
struct RowMoments {
  float square;                  // the mean of the gradient's squares
  float before[kMaxRowMoments];  // as the previous update left them
};

// R defines StepWith(g, square, p, slot), which is its Step with `square` in place of g * g. Its
// slots that cannot be negative are the second moments. Each element repeats their update, with
// the same result, so the compiler takes that work out of the loop.
template <class R>
struct Rowwise : R {
  static constexpr unsigned kRowSlots = ~R::kSignedSlots & ((1u << R::kSlots) - 1);
  static constexpr int kRowMoments = (kRowSlots & 1) + (kRowSlots >> 1 & 1) + (kRowSlots >> 2);
  static constexpr int kSlots = R::kSlots - kRowMoments;
  static constexpr unsigned kSignedSlots = (1u << kSlots) - 1;
  static_assert(kRowMoments <= kMaxRowMoments);

  RowMoments row;

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot, float* after) const {
    float all[kMaxSlots] = {};
    TF_OPTIM_UNROLL
    for (int k = 0, r = 0; k < R::kSlots; ++k) {
      all[k] = kRowSlots >> k & 1 ? row.before[r++] : slot[k - r];
    }
    R::StepWith(g, row.square, p, all);
    TF_OPTIM_UNROLL
    for (int k = 0, r = 0; k < R::kSlots; ++k) {
      (kRowSlots >> k & 1 ? after[r++] : slot[k - r]) = all[k];
    }
  }

  TF_OPTIM_INLINE void Step(float g, float& p, float* slot) const {
    float after[kMaxRowMoments];
    Step(g, p, slot, after);
  }
};

template <class R>
constexpr int kCoefficientCount<Rowwise<R>> = kCoefficientCount<R>;

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_ROWWISE_H_
