"""Nadam."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules import moments
from tf_optim._rules.base import Constructor, Kernel, Rule, Tensors, Update, corrected_root

CORRECTION = "corrections"  # 1 less the product of the momenta so far


class Coefficients(NamedTuple):
    mean_gain: Scalar
    gradient_gain: Scalar
    one_minus_beta_1: Scalar
    one_minus_beta_2: Scalar
    epsilon: Scalar
    skips_unlisted_rows: Scalar


@dataclasses.dataclass(frozen=True)
class NadamRule(moments.MomentRule):
    """Adam's m and v, with Nesterov's momentum. At update t, where P is mu(1) * ... * mu(t):

        mu(t) = beta_1 * (1 - 0.96**(schedule_decay * t) / 2)
        n = mu(t + 1) * m / (1 - P * mu(t + 1)) + (1 - mu(t)) * g / (1 - P)
        p -= lr * n / (sqrt(v / (1 - beta_2**t)) + epsilon)

    The state is `m` and `v`: 8 bytes per parameter. Under `legacy`, as in `OptimizerV2`, a sparse
    gradient moves only its own rows.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        schedule_decay: How fast mu rises from half of `beta_1`. At 1, as in Keras 3, it is halfway
            after 17 updates. At 0.004, as in PyTorch and by default under `legacy`, after 4,245.
    """

    family = "nadam"
    carried = (CORRECTION,)

    schedule_decay: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("schedule_decay", checks.number, at_least=0)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("nadam", moments.SLOTS, Coefficients._fields)

    def _mu(self, now: Update, t: Scalar) -> Scalar:
        return now.setting("beta_1") * (1 - 0.5 * (0.96**self.schedule_decay) ** t)

    def carry(self, now: Update) -> dict[str, Scalar]:
        product = scalars.select(scalars.equal(now.t, 1), 1.0, 1 - now.carried[CORRECTION])
        return {CORRECTION: 1 - product * self._mu(now, now.t)}

    def coefficients(self, now: Update) -> Coefficients:
        beta_2, correction = now.setting("beta_2"), self.carry(now)[CORRECTION]
        root, next_mu = corrected_root(beta_2, now.t), self._mu(now, now.t + 1)
        return Coefficients(
            mean_gain=now.learning_rate * root * next_mu / (1 - (1 - correction) * next_mu),
            gradient_gain=now.learning_rate * root * (1 - self._mu(now, now.t)) / correction,
            one_minus_beta_1=1 - now.setting("beta_1"),
            one_minus_beta_2=1 - beta_2,
            epsilon=now.setting("epsilon") * root,
            skips_unlisted_rows=float(self.skips_unlisted_rows),
        )

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        m, v = moments.advance(c, g, slots)
        moved = p - (c.mean_gain * m + c.gradient_gain * g) / (tf.sqrt(v) + c.epsilon)
        return tf.where(tf.not_equal(c.skips_unlisted_rows, 0), p, moved)


@dataclasses.dataclass(frozen=True)
class V2NadamRule(NadamRule):
    __doc__ = NadamRule.__doc__
    title = "Nadam"
    skips_unlisted_rows = True


class Nadam(Constructor):
    """Nadam, in place of `keras.optimizers.Nadam`.

    Examples:
        >>> model.compile(tf_optim.Nadam(2e-3, schedule_decay=0.004), "mse")

    References:
        - Dozat 2016, Incorporating Nesterov Momentum into Adam.
    """

    _rule: ClassVar[type[Rule]] = NadamRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        *more: Any,
        schedule_decay: float = 1.0,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())


class V2Nadam(Constructor):
    __doc__ = Nadam.__doc__
    _rule: ClassVar[type[Rule]] = V2NadamRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        *more: Any,
        schedule_decay: float = 0.004,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
