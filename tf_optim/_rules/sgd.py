"""Gradient descent with momentum."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import Constructor, Kernel, Rule, Slot, Tensors, Update


class Plain(NamedTuple):
    learning_rate: Scalar


class HeavyBall(NamedTuple):
    momentum: Scalar
    gradient_gain: Scalar
    velocity_gain: Scalar
    nesterov: Scalar


def heavy_ball(c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
    """`c` has the fields of `HeavyBall`."""
    push = c.gradient_gain * g
    a = slots["momentum"] = c.momentum * slots["momentum"] + push
    return p + c.velocity_gain * tf.where(tf.not_equal(c.nesterov, 0), c.momentum * a + push, a)


@dataclasses.dataclass(frozen=True)
class SGDRule(Rule):
    """With the learning rate inside the velocity a, as in Keras and Mesh TensorFlow:

        a = momentum * a - lr * g
        p += a                          # Nesterov: p += momentum * a - lr * g

    With the learning rate outside it, as in TensorFlow 1 and PyTorch:

        a = momentum * a + g
        p -= lr * a                     # Nesterov: p -= lr * (g + momentum * a)

    The two agree while the learning rate is constant. With momentum, the state is `momentum`:
    4 bytes per parameter.

    Args:
        momentum: The decay of the velocity.
        nesterov: Uses Nesterov's momentum.
        rate_in_velocity: True is the first form, and False the second.
    """

    family = "sgd"
    adjustable: ClassVar[tuple[str, ...]] = ("momentum",)
    fixed = ("rate_in_velocity",)

    momentum: Any
    nesterov: bool
    rate_in_velocity: bool

    def __post_init__(self) -> None:
        self._check("momentum", checks.hyperparameter, at_least=0, at_most=1)
        self._check("nesterov", checks.flag)
        self._check("rate_in_velocity", checks.flag)

    @property
    def state_kind(self) -> str:
        return self.family if self.rate_in_velocity else f"{self.family}, rate outside the velocity"

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        if scalars.is_zero(self.momentum):
            return Kernel("sgd", (), Plain._fields)
        return Kernel("momentum", (Slot("momentum", signed=True),), HeavyBall._fields)

    def coefficients(self, now: Update) -> Plain | HeavyBall:
        if scalars.is_zero(self.momentum):
            return Plain(now.learning_rate)
        into, out = (
            (-now.learning_rate, 1.0) if self.rate_in_velocity else (1.0, -now.learning_rate)
        )
        return HeavyBall(now.setting("momentum"), into, out, float(self.nesterov))

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return heavy_ball(c, g, p, slots) if slots else p - c.learning_rate * g


class SGD(Constructor):
    """Gradient descent with momentum, in place of `keras.optimizers.SGD`.

    Examples:
        >>> model.compile(tf_optim.SGD(0.1, momentum=0.9, nesterov=True), "mse")

    References:
        - Sutskever et al. 2013, On the Importance of Initialization and Momentum in Deep Learning.
    """

    _rule: ClassVar[type[Rule]] = SGDRule

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: Live = 0.0,
        nesterov: bool = False,
        *more: Any,
        rate_in_velocity: bool = True,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
