"""Lion."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import Constructor, Kernel, Rule, Slot, Tensors, Update, lerp


class Coefficients(NamedTuple):
    learning_rate: Scalar
    one_minus_beta_1: Scalar
    one_minus_beta_2: Scalar


@dataclasses.dataclass(frozen=True)
class LionRule(Rule):
    """Moves every weight by the same amount:

        p -= lr * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    The state is `m`: 4 bytes per parameter. As in tf_keras, the default learning rate of
    `keras2.Lion` is 1e-4.

    Args:
        beta_1: The weight of m in the direction.
        beta_2: The decay of m.
    """

    family = "lion"
    adjustable = ("beta_1", "beta_2")

    beta_1: Any
    beta_2: Any

    def __post_init__(self) -> None:
        self._check("beta_1", checks.hyperparameter, above=0, at_most=1)
        self._check("beta_2", checks.hyperparameter, at_least=0, at_most=1)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("lion", (Slot("m", signed=True),), Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        return Coefficients(now.learning_rate, 1 - now.setting("beta_1"), 1 - now.setting("beta_2"))

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        direction = tf.sign(lerp(slots["m"], g, c.one_minus_beta_1))
        slots["m"] = lerp(slots["m"], g, c.one_minus_beta_2)
        return p - c.learning_rate * direction


class Lion(Constructor):
    """Lion, in place of `keras.optimizers.Lion`.

    Examples:
        >>> model.compile(tf_optim.Lion(1e-4, weight_decay=0.1), "mse")

    References:
        - Chen et al. 2023, Symbolic Discovery of Optimization Algorithms. arXiv:2302.06675
    """

    _rule: ClassVar[type[Rule]] = LionRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.99,
        *more: Any,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
