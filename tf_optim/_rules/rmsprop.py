"""RMSprop."""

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
    lerp,
    placed,
)


class Coefficients(NamedTuple):
    learning_rate: Scalar
    one_minus_rho: Scalar
    inner_epsilon: Scalar
    outer_epsilon: Scalar
    momentum: Scalar


@dataclasses.dataclass(frozen=True)
class RMSpropRule(SquaresRule):
    """Divides the gradient by its recent root mean square:

        v = rho * v + (1 - rho) * g**2
        u = lr * g / sqrt(v + epsilon)    # centered: v - mean**2 takes the place of v
        a = momentum * a + u
        p -= a

    The state is `v`, with `mean` if centered and `momentum` if that is not 0: 4 bytes per parameter
    each. When centered, `v` and `mean` stay float32 whatever `state_dtype` is, since their
    difference would be lost to rounding.

    Args:
        rho: The decay of the mean square.
        momentum: The decay of a.
        epsilon: Keeps the denominator from 0.
        centered: Also tracks the mean of g, and divides by the standard deviation.
        initial_mean_square: Where v starts. TensorFlow 1 starts it at 1.
        epsilon_in_root: False divides by `sqrt(v) + epsilon`, as PyTorch does. None is True,
            except under `legacy` without momentum, as in `OptimizerV2`.
    """

    family = "rmsprop"
    adjustable = ("rho", "momentum")
    fixed = ("initial_mean_square",)

    rho: Any
    momentum: Any
    epsilon: Any
    centered: bool
    initial_mean_square: float
    epsilon_in_root: bool

    def __post_init__(self) -> None:
        self._check("rho", checks.hyperparameter, at_least=0, at_most=1)
        self._check("momentum", checks.hyperparameter, at_least=0, at_most=1)
        self._check("epsilon", checks.hyperparameter, above=0)
        self._check("centered", checks.flag)
        self._check("initial_mean_square", checks.number, at_least=0)
        self._check("epsilon_in_root", checks.flag_or, default=True)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        name = "rmsprop"
        slots = [Slot("v", signed=False, fill=self.initial_mean_square, exact=self.centered)]
        if self.centered:
            name += "_centered"
            slots.append(Slot("mean", signed=True, exact=True))
        if not scalars.is_zero(self.momentum):
            name += "_momentum"
            slots.append(Slot("momentum", signed=True))
        return Kernel(name, tuple(slots), Coefficients._fields)

    def rowwise_kernel(self, shape: tuple[int, ...]) -> Kernel:
        if self.centered:
            raise ValueError(
                "`rowwise=True` does not go with `centered=True`: a weight's squared mean can "
                "exceed its row's mean square, which leaves no variance to divide by."
            )
        return super().rowwise_kernel(shape)

    def coefficients(self, now: Update) -> Coefficients:
        rho, epsilon, momentum = map(now.setting, ("rho", "epsilon", "momentum"))
        return Coefficients(
            now.learning_rate, 1 - rho, *placed(epsilon, self.epsilon_in_root), momentum
        )

    def step_with(
        self, c: Coefficients, g: tf.Tensor, square: tf.Tensor, p: tf.Tensor, slots: Tensors
    ) -> tf.Tensor:
        variance = slots["v"] = lerp(slots["v"], square, c.one_minus_rho)
        if "mean" in slots:
            mean = slots["mean"] = lerp(slots["mean"], g, c.one_minus_rho)
            variance = tf.maximum(variance - mean * mean, 0)
        u = c.learning_rate * g / (tf.sqrt(variance + c.inner_epsilon) + c.outer_epsilon)
        if "momentum" in slots:
            u = slots["momentum"] = c.momentum * slots["momentum"] + u
        return p - u


class RMSprop(Constructor):
    """RMSprop, in place of `keras.optimizers.RMSprop`.

    Examples:
        >>> model.compile(tf_optim.RMSprop(1e-3, momentum=0.9, centered=True), "mse")

    References:
        - Tieleman and Hinton 2012, Neural Networks for Machine Learning, lecture 6.
        - Graves 2013, Generating Sequences With Recurrent Neural Networks, for the centered form.
          arXiv:1308.0850
    """

    _rule: ClassVar[type[Rule]] = RMSpropRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        rho: Live = 0.9,
        momentum: Live = 0.0,
        epsilon: Live = 1e-7,
        centered: bool = False,
        *more: Any,
        initial_mean_square: float = 0.0,
        epsilon_in_root: bool | None = None,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
