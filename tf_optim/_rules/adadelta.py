"""Adadelta."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import Constructor, Kernel, Rule, Slot, Tensors, Update, lerp_positive

_SLOTS = Slot("v", signed=False), Slot("delta", signed=False)


class Coefficients(NamedTuple):
    learning_rate: Scalar
    one_minus_rho: Scalar
    epsilon: Scalar


@dataclasses.dataclass(frozen=True)
class AdadeltaRule(Rule):
    """Scales the gradient by the size of past steps over the size of past gradients:

        v = rho * v + (1 - rho) * g**2
        d = g * sqrt((delta + epsilon) / (v + epsilon))
        delta = rho * delta + (1 - rho) * d**2
        p -= lr * d

    It is meant for a learning rate of 1. At Keras's default, which this keeps, it barely trains.
    The state is `v` and `delta`: 8 bytes per parameter.

    Args:
        rho: The decay of both mean squares.
        epsilon: Sets the size of the first steps, so it must be positive.
    """

    family = "adadelta"
    adjustable = ("rho",)

    rho: Any
    epsilon: Any

    def __post_init__(self) -> None:
        self._check("rho", checks.hyperparameter, at_least=0, at_most=1)
        self._check("epsilon", checks.hyperparameter, above=0)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("adadelta", _SLOTS, Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        return Coefficients(now.learning_rate, 1 - now.setting("rho"), now.setting("epsilon"))

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        v = slots["v"] = lerp_positive(slots["v"], g * g, c.one_minus_rho)
        d = g * tf.sqrt((slots["delta"] + c.epsilon) / (v + c.epsilon))
        slots["delta"] = lerp_positive(slots["delta"], d * d, c.one_minus_rho)
        return p - c.learning_rate * d


class Adadelta(Constructor):
    """Adadelta, in place of `keras.optimizers.Adadelta`.

    Examples:
        >>> model.compile(tf_optim.Adadelta(1.0), "mse")

    References:
        - Zeiler 2012, ADADELTA: An Adaptive Learning Rate Method. arXiv:1212.5701
    """

    _rule: ClassVar[type[Rule]] = AdadeltaRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        rho: Live = 0.95,
        epsilon: Live = 1e-7,
        *more: Any,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
