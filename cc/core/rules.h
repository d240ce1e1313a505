// The list of update rules. Tensor::rule is a position in it.
#ifndef TF_OPTIM_CORE_RULES_H_
#define TF_OPTIM_CORE_RULES_H_

#include "cc/core/compiled.h"
#include "cc/core/rules/adadelta.h"
#include "cc/core/rules/adafactor.h"
#include "cc/core/rules/adagrad.h"
#include "cc/core/rules/adam.h"
#include "cc/core/rules/adamax.h"
#include "cc/core/rules/addons_adam.h"
#include "cc/core/rules/ftrl.h"
#include "cc/core/rules/lamb.h"
#include "cc/core/rules/lion.h"
#include "cc/core/rules/nadam.h"
#include "cc/core/rules/rmsprop.h"
#include "cc/core/rules/rowwise.h"
#include "cc/core/rules/schedule_free.h"
#include "cc/core/rules/sgd.h"
#include "cc/core/rules/yellowfin.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

template <class R>
struct RuleTag {
  using Type = R;
};

template <class... Rs>
struct RuleList {
  static constexpr int kCount = sizeof...(Rs);

  // Calls visit(RuleTag<R>{}) for the rule at `index`, if there is one.
  template <class Visitor>
  static TF_OPTIM_INLINE void Visit(int index, Visitor&& visit) {
    VisitFrom<0, Rs...>(index, visit);
  }

 private:
  template <int kIndex, class R, class... Later, class Visitor>
  static TF_OPTIM_INLINE void VisitFrom(int index, Visitor& visit) {
    if constexpr (kCompiled.only_rule < 0 || kCompiled.only_rule == kIndex) {
      if (index == kIndex) return visit(RuleTag<R>{});
    }
    if constexpr (sizeof...(Later) > 0) VisitFrom<kIndex + 1, Later...>(index, visit);
  }
};

using Rules = RuleList<Adam<false>, Adam<true>, Sgd, Momentum, YellowFin, Adagrad, Lion, Ftrl<true>,
                       Ftrl<false>, RmsProp<false, false>, RmsProp<false, true>,
                       RmsProp<true, false>, RmsProp<true, true>, Adafactor<true, false>,
                       Adafactor<true, true>, Adafactor<false, false>, Adafactor<false, true>,
                       Rowwise<Adam<false>>, Rowwise<Adam<true>>, Rowwise<Adagrad>,
                       Rowwise<RmsProp<false, false>>, Rowwise<RmsProp<false, true>>, Adamax,
                       Adadelta, Nadam, Lamb, ScheduleFree, AddonsAdam<false>, AddonsAdam<true>>;

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_RULES_H_
