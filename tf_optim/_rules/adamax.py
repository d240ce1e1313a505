"""Adamax."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules import moments
from tf_optim._rules.base import Constructor, Kernel, Rule, Tensors, Update, lerp


class Coefficients(NamedTuple):
    alpha: Scalar
    one_minus_beta_1: Scalar
    beta_2: Scalar
    epsilon: Scalar


@dataclasses.dataclass(frozen=True)
class AdamaxRule(Rule):
    """Adam with a decaying maximum in place of the root mean square:

        m = beta_1 * m + (1 - beta_1) * g
        v = max(beta_2 * v, abs(g))
        p -= lr / (1 - beta_1**t) * m / (v + epsilon)

    The state is `m` and `v`: 8 bytes per parameter.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the maximum.
        epsilon: Keeps the denominator from 0.
    """

    family = "adamax"
    adjustable = ("beta_1", "beta_2")

    beta_1: Any
    beta_2: Any
    epsilon: Any

    def __post_init__(self) -> None:
        self._check("beta_1", checks.hyperparameter, at_least=0, below=1)
        self._check("beta_2", checks.hyperparameter, at_least=0, at_most=1)
        self._check("epsilon", checks.hyperparameter, at_least=0)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("adamax", moments.SLOTS, Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        beta_1 = now.setting("beta_1")
        alpha = now.learning_rate / (1 - beta_1**now.t)
        return Coefficients(alpha, 1 - beta_1, now.setting("beta_2"), now.setting("epsilon"))

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        m = slots["m"] = lerp(slots["m"], g, c.one_minus_beta_1)
        v = slots["v"] = tf.maximum(tf.abs(g), c.beta_2 * slots["v"])
        return p - c.alpha * m / (v + c.epsilon)


class Adamax(Constructor):
    """Adamax, in place of `keras.optimizers.Adamax`.

    Examples:
        >>> model.compile(tf_optim.Adamax(2e-3), "mse")

    References:
        - Kingma and Ba 2014, Adam: A Method for Stochastic Optimization. arXiv:1412.6980
    """

    _rule: ClassVar[type[Rule]] = AdamaxRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        *more: Any,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
