"""Adagrad."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Rule,
    Slot,
    SquaresRule,
    Tensors,
    Update,
    placed,
)


class Coefficients(NamedTuple):
    learning_rate: Scalar
    inner_epsilon: Scalar
    outer_epsilon: Scalar


@dataclasses.dataclass(frozen=True)
class AdagradRule(SquaresRule):
    """Each weight's learning rate falls with the gradients that it has seen:

        accumulator += g**2
        p -= lr * g / sqrt(accumulator + epsilon)

    The state is `accumulator`: 4 bytes per parameter, or 4 per row with `rowwise=True`.

    Args:
        initial_accumulator_value: Where the accumulator starts.
        epsilon: Keeps the denominator from 0.
        epsilon_in_root: False adds epsilon after the root, as PyTorch and `OptimizerV2` do. None
            is False under `legacy`, and otherwise True.
    """

    family = "adagrad"
    fixed = ("initial_accumulator_value",)

    initial_accumulator_value: float
    epsilon: Any
    epsilon_in_root: bool

    def __post_init__(self) -> None:
        self._check("initial_accumulator_value", checks.number, at_least=0)
        self._check("epsilon", checks.hyperparameter, at_least=0)
        self._check("epsilon_in_root", checks.flag_or, default=True)
        if self.initial_accumulator_value == 0 and scalars.is_zero(self.epsilon):
            raise ValueError("`initial_accumulator_value` and `epsilon` cannot both be 0.")

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        accumulator = Slot("accumulator", signed=False, fill=self.initial_accumulator_value)
        return Kernel("adagrad", (accumulator,), Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        return Coefficients(
            now.learning_rate, *placed(now.setting("epsilon"), self.epsilon_in_root)
        )

    def step_with(
        self, c: Coefficients, g: tf.Tensor, square: tf.Tensor, p: tf.Tensor, slots: Tensors
    ) -> tf.Tensor:
        slots["accumulator"] += square
        return p - c.learning_rate * g / (
            tf.sqrt(slots["accumulator"] + c.inner_epsilon) + c.outer_epsilon
        )


class Adagrad(Constructor):
    """Adagrad, in place of `keras.optimizers.Adagrad`.

    Examples:
        >>> model.compile(tf_optim.Adagrad(0.05, lazy=True, rowwise=True), "mse")

    References:
        - Duchi, Hazan and Singer 2011, Adaptive Subgradient Methods for Online Learning and
          Stochastic Optimization.
    """

    _rule: ClassVar[type[Rule]] = AdagradRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        initial_accumulator_value: float = 0.1,
        epsilon: Live = 1e-7,
        *more: Any,
        epsilon_in_root: bool | None = None,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
