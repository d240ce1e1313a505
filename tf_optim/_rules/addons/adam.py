"""The one kernel of Addons' AdamW, RectifiedAdam and AdaBelief, and its LazyAdam."""

import dataclasses
from typing import NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import AddonsArguments, LearningRate, Live
from tf_optim._rules import adam, moments
from tf_optim._rules.base import Kernel, Tensors, lerp

# Values of `skips_unlisted_rows`, for a row that a sparse gradient does not list.
NO_DECAY, NO_STEP = 1.0, 2.0


class Coefficients(NamedTuple):
    alpha: Scalar
    one_minus_beta_1: Scalar
    one_minus_beta_2: Scalar
    root_gain: Scalar
    epsilon: Scalar
    least: Scalar
    decay: Scalar
    skips_unlisted_rows: Scalar


@dataclasses.dataclass(frozen=True)
class AddonsAdamRule(moments.MomentRule):
    """cc/core/rules/addons_adam.h says what the coefficients do."""

    owns_decay = True
    skips_unlisted_rows = True

    amsgrad: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("amsgrad", checks.flag)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        if self.amsgrad:
            return Kernel("addons_amsgrad", moments.AMSGRAD_SLOTS, Coefficients._fields)
        return Kernel("addons_adam", moments.SLOTS, Coefficients._fields)

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        zero, skipped = tf.zeros_like(c.least), c.skips_unlisted_rows
        added = tf.where(tf.equal(skipped, 0), c.least, zero)
        m = slots["m"] = lerp(slots["m"], g, c.one_minus_beta_1)
        deviation = g - tf.where(tf.not_equal(added, 0), m, zero)
        v = slots["v"] = lerp(slots["v"], deviation * deviation, c.one_minus_beta_2) + added
        if self.amsgrad:
            v = slots["vhat"] = tf.maximum(v, slots["vhat"])
        step = c.alpha * m / (c.root_gain * tf.sqrt(v) + c.epsilon)
        return p - (
            tf.where(tf.equal(skipped, NO_STEP), zero, step)
            + tf.where(tf.equal(skipped, 0), c.decay * p, zero)
        )


class LazyAdam(adam.LazyAdam):
    """Addons' LazyAdam, which updates only the rows in a sparse gradient.

    Examples:
        >>> model.compile(tf_optim.addons.LazyAdam(1e-3), "mse")

    References:
        - Kingma and Ba 2014, Adam: A Method for Stochastic Optimization. arXiv:1412.6980
    """

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        *,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        weight_decay: Live | None = None,
        **options: Unpack[AddonsArguments],
    ) -> None:
        self._construct(locals())
