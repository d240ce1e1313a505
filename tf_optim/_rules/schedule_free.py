"""Schedule-free AdamW.

The published rule keeps the fast iterate z. This keeps its lead over the average, z - x, from which
y = x + (1 - beta_1) * lead. The lead starts at zero like any other slot, so weights that are loaded
after `build` count. It is also small beside the weights, so that a narrow format can hold it.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import ArgumentsBesideWarmup, LearningRate, Live
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Rule,
    Slot,
    Tensors,
    Update,
    corrected_root,
    lerp,
)

LEAD = Slot("lead", signed=True)
PEAK, TOTAL = "peak_rates", "weight_sums"  # the largest learning rate, and the sum of its squares
LAG = "lags"  # 1 - beta_1 at the latest update
EVAL_MODE = "parked"  # 1 while the variable holds the average
_TINY = 1e-300


class Coefficients(NamedTuple):
    alpha: Scalar
    one_minus_beta_2: Scalar
    epsilon: Scalar
    decay: Scalar
    share: Scalar
    old_lag: Scalar
    lag: Scalar


@dataclasses.dataclass(frozen=True)
class ScheduleFreeRule(Rule):
    """It needs a warm-up, but no learning rate decay. A fast iterate z is averaged into x, and the
    variable holds y:

        v = beta_2 * v + (1 - beta_2) * g**2
        z -= lr * (g / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * y)
        x += c * (z - x)            # c = peak**2 / sum(peak**2), with the largest lr so far
        y = beta_1 * x + (1 - beta_1) * z

    Gradients are taken at y, and x is the model to evaluate. `averaged_weights()` and
    `callbacks.SwapEMAWeights` give it. Keras 3's `fit` ends with x in the model, and the next step
    goes on from y. This is the published rule; Keras's class ignores `beta_1`.
    The state is `lead`, which is z - x, and `v`: 8 bytes per parameter. Between fits it also
    holds the training weights, in 4 more. Batch-norm statistics are gathered at y, so refresh them
    for x with `update_bn` or the callback's `bn_data`.

    Args:
        beta_1: The share of the average in the point at which gradients are taken.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        warmup_steps: The learning rate rises linearly over this many updates.
    """

    title = "ScheduleFreeAdamW"
    family = "schedule_free"
    adjustable = ("beta_1", "beta_2")
    carried = (PEAK, TOTAL, LAG, EVAL_MODE)
    owns_decay = True

    beta_1: Any
    beta_2: Any
    epsilon: Any

    def __post_init__(self) -> None:
        self._check("beta_1", checks.hyperparameter, at_least=0, at_most=1)
        self._check("beta_2", checks.hyperparameter, at_least=0, below=1)
        self._check("epsilon", checks.hyperparameter, at_least=0)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("schedule_free", (LEAD, Slot("v", signed=False)), Coefficients._fields)

    def carry(self, now: Update) -> dict[str, Scalar]:
        """A variable that does not move keeps its x, y and z."""
        old, moves = now.carried, scalars.both(now.live, scalars.unequal(now.learning_rate, 0))
        peak = scalars.maximum(old[PEAK], now.learning_rate)
        new = {PEAK: peak, TOTAL: old[TOTAL] + peak * peak, LAG: 1 - now.setting("beta_1")}
        return {name: scalars.select(moves, new.get(name, 0.0), old[name]) for name in old}

    def coefficients(self, now: Update) -> Coefficients:
        beta_2, old, new = now.setting("beta_2"), now.carried, self.carry(now)
        root = corrected_root(beta_2, now.t)
        share = new[PEAK] * new[PEAK] / scalars.maximum(new[TOTAL], _TINY)
        return Coefficients(
            alpha=now.learning_rate * root,
            one_minus_beta_2=1 - beta_2,
            epsilon=now.setting("epsilon") * root,
            decay=now.learning_rate * now.weight_decay,
            share=scalars.select(scalars.unequal(now.learning_rate, 0), share, 0.0),
            old_lag=old[LAG] * (1 - old[EVAL_MODE]),
            lag=new[LAG],
        )

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        lead = slots[LEAD.name]
        v = slots["v"] = lerp(slots["v"], g * g, c.one_minus_beta_2)
        ahead = lead - (c.alpha * g / (tf.sqrt(v) + c.epsilon) + c.decay * p)
        slots[LEAD.name] = ahead - c.share * ahead
        return p + (c.share * ahead + (c.lag * slots[LEAD.name] - c.old_lag * lead))


class ScheduleFreeAdamW(Constructor):
    """Schedule-free AdamW, in place of `keras.optimizers.ScheduleFreeAdamW`.

    Examples:
        >>> model.compile(tf_optim.ScheduleFreeAdamW(0.01, warmup_steps=2), "mse")
        >>> swap = tf_optim.callbacks.SwapEMAWeights()  # so that val_loss is that of the average
        >>> history = model.fit(x, y, validation_split=0.25, callbacks=[swap], verbose=0)

    References:
        - Defazio et al. 2024, The Road Less Scheduled. arXiv:2405.15682
    """

    _rule: ClassVar[type[Rule]] = ScheduleFreeRule

    def __init__(
        self,
        learning_rate: LearningRate = 0.0025,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-8,
        warmup_steps: int = 0,
        *more: Any,
        **options: Unpack[ArgumentsBesideWarmup],
    ) -> None:
        self._construct(locals())
