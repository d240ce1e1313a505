"""Adagrad."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors


@dataclasses.dataclass
class Adagrad(Rule):
    """Each weight's rate falls with the gradients that it has seen:

        accumulator += g**2
        p -= rate * g / sqrt(accumulator + epsilon)

    Args:
        initial_accumulator_value: Where the accumulator starts.
        epsilon: Keeps the denominator from 0.
    """

    family = "adagrad"

    initial_accumulator_value: float = 0.1
    epsilon: Any = 1e-7

    def __post_init__(self) -> None:
        self.initial_accumulator_value = checks.number(
            "initial_accumulator_value", self.initial_accumulator_value, at_least=0
        )
        self.epsilon = checks.hyperparameter("epsilon", self.epsilon, at_least=0)
        if self.initial_accumulator_value == 0 and scalars.is_zero(self.epsilon):
            raise ValueError("`initial_accumulator_value` and `epsilon` cannot both be 0.")

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        accumulator = Slot("accumulator", signed=False, fill=self.initial_accumulator_value)
        return Kernel("adagrad", (accumulator,))

    def coefficients(self, now: Moment) -> list[Scalar]:
        return [now.rate, now.setting("epsilon")]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        rate, epsilon = c
        slots["accumulator"] += g * g
        return p - rate * g / tf.sqrt(slots["accumulator"] + epsilon)
