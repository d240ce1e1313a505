"""Gradient descent with momentum."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors


def heavy_ball(c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
    momentum, gradient_gain, velocity_gain, nesterov = c
    a = slots["momentum"] = momentum * slots["momentum"] + gradient_gain * g
    return p + velocity_gain * tf.where(nesterov != 0, momentum * a + gradient_gain * g, a)


@dataclasses.dataclass
class SGD(Rule):
    """With the rate inside the velocity a, as in Keras and Mesh TensorFlow:

        a = momentum * a - rate * g
        p += a                          # Nesterov: p += momentum * a - rate * g

    With the rate outside it, as in TensorFlow 1 and PyTorch:

        a = momentum * a + g
        p -= rate * a                   # Nesterov: p -= rate * (g + momentum * a)

    The two agree while the rate is constant. The state is `momentum`, if that is not 0.

    Args:
        momentum: The decay of the velocity.
        nesterov: Looks one step ahead.
        rate_in_velocity: Chooses between the two forms.
    """

    family = "sgd"
    adjustable = ("momentum",)

    momentum: Any = 0.0
    nesterov: bool = False
    _: dataclasses.KW_ONLY
    rate_in_velocity: bool = True

    def __post_init__(self) -> None:
        self.momentum = checks.hyperparameter("momentum", self.momentum, at_least=0, at_most=1)
        self.nesterov = checks.flag("nesterov", self.nesterov)
        self.rate_in_velocity = checks.flag("rate_in_velocity", self.rate_in_velocity)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        if scalars.is_zero(self.momentum):
            return Kernel("sgd", ())
        return Kernel("momentum", (Slot("momentum", signed=True),))

    def coefficients(self, now: Moment) -> list[Scalar]:
        if scalars.is_zero(self.momentum):
            return [now.rate]
        gains = [-now.rate, 1.0] if self.rate_in_velocity else [1.0, -now.rate]
        return [now.setting("momentum"), *gains, float(self.nesterov)]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return heavy_ball(c, g, p, slots) if slots else p - c[0] * g
