"""Lion."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors, approach


@dataclasses.dataclass
class Lion(Rule):
    """Moves every weight by the same amount, with one slot of state:

        p -= rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Args:
        beta_1: The weight of m in the direction.
        beta_2: The decay of m.
    """

    family = "lion"
    adjustable = ("beta_1", "beta_2")

    beta_1: Any = 0.9
    beta_2: Any = 0.99

    def __post_init__(self) -> None:
        self.beta_1 = checks.hyperparameter("beta_1", self.beta_1, above=0, at_most=1)
        self.beta_2 = checks.hyperparameter("beta_2", self.beta_2, at_least=0, at_most=1)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("lion", (Slot("m", signed=True),))

    def coefficients(self, now: Moment) -> list[Scalar]:
        return [now.rate, 1 - now.setting("beta_1"), 1 - now.setting("beta_2")]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        rate, one_minus_beta_1, one_minus_beta_2 = c
        direction = tf.sign(approach(slots["m"], g, one_minus_beta_1))
        slots["m"] = approach(slots["m"], g, one_minus_beta_2)
        return p - rate * direction
