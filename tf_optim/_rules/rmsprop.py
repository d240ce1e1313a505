"""RMSprop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors, approach


@dataclasses.dataclass
class RMSprop(Rule):
    """Divides the gradient by its recent root mean square:

        v = rho * v + (1 - rho) * g**2
        u = rate * g / sqrt(v + epsilon)    # centered: v - mean**2 takes the place of v
        a = momentum * a + u
        p -= a

    Epsilon is inside the root, as in Keras 3. When centered, `v` and `mean` stay float32 whatever
    `state_dtype` is, since their difference would be lost to rounding.

    Args:
        rho: The decay of the mean square.
        momentum: The decay of a.
        epsilon: Keeps the denominator from 0.
        centered: Divides by the deviation, at the cost of another slot.
        initial_mean_square: Where v starts. TensorFlow 1 starts it at 1.
    """

    family = "rmsprop"
    adjustable = ("rho", "momentum")

    rho: Any = 0.9
    momentum: Any = 0.0
    epsilon: Any = 1e-7
    centered: bool = False
    _: dataclasses.KW_ONLY
    initial_mean_square: float = 0.0

    def __post_init__(self) -> None:
        self.rho = checks.hyperparameter("rho", self.rho, at_least=0, at_most=1)
        self.momentum = checks.hyperparameter("momentum", self.momentum, at_least=0, at_most=1)
        self.epsilon = checks.hyperparameter("epsilon", self.epsilon, above=0)
        self.centered = checks.flag("centered", self.centered)
        self.initial_mean_square = checks.number(
            "initial_mean_square", self.initial_mean_square, at_least=0
        )

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        name = "rmsprop"
        slots = [Slot("v", signed=False, fill=self.initial_mean_square, exact=self.centered)]
        if self.centered:
            name += "_centered"
            slots.append(Slot("mean", signed=True, exact=True))
        if not scalars.is_zero(self.momentum):
            name += "_momentum"
            slots.append(Slot("momentum", signed=True))
        return Kernel(name, tuple(slots))

    def coefficients(self, now: Moment) -> list[Scalar]:
        return [now.rate, 1 - now.setting("rho"), now.setting("epsilon"), now.setting("momentum")]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        rate, one_minus_rho, epsilon, momentum = c
        variance = slots["v"] = approach(slots["v"], g * g, one_minus_rho)
        if "mean" in slots:
            mean = slots["mean"] = approach(slots["mean"], g, one_minus_rho)
            variance = tf.maximum(variance - mean * mean, 0)
        u = rate * g / tf.sqrt(variance + epsilon)
        if "momentum" in slots:
            u = slots["momentum"] = momentum * slots["momentum"] + u
        return p - u
