"""What the step needs to know about an algorithm."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base.scalars import Scalar
from tf_optim._spec.options import Options

Tensors = dict[str, tf.Tensor]


class Slot(NamedTuple):
    """State with one value per weight."""

    name: str
    signed: bool
    fill: float = 0.0
    exact: bool = False  # stays float32 whatever `state_dtype` says


class Kernel(NamedTuple):
    """How one variable is updated: the native rule's name, and its slots in that rule's order."""

    name: str
    slots: tuple[Slot, ...]
    axes: tuple[int, int] | None = None  # of a factored second moment


@dataclasses.dataclass(frozen=True)
class Moment:
    """The values from which an update's coefficients follow."""

    t: Scalar  # the number of the update, from 1
    base_rate: Scalar
    scale: Scalar
    rate: Scalar  # base_rate * scale
    setting: Callable[[str], Scalar]  # a field of the rule, with the groups' values in place
    tuned: Mapping[str, tf.Tensor]  # what `tune` returned


class Observation(NamedTuple):
    """What a tuner sees of a step: one entry per variable, and the number of weights in all."""

    squares: tf.Tensor  # of the gradient, before `clip_scale`
    clip_scale: Scalar
    rule_sums: tf.Tensor  # [variables, 3]
    size: int


@dataclasses.dataclass
class Rule(abc.ABC):
    """An algorithm and its hyperparameters, which are the fields of a subclass.

    `coefficients` runs once per step for both backends. `step` is the portable backend's update,
    and takes the coefficients in the order of the native rule's members.
    """

    family: ClassVar[str]  # state can only be loaded by an optimizer of the same family
    # The fields that `OptimizerV2` users expect to be variables.
    adjustable: ClassVar[tuple[str, ...]] = ()
    # Where `terms` are summed: for `tune` ("measure"), or for `prepare` ("statistics").
    sums_pass: ClassVar[str | None] = None

    @abc.abstractmethod
    def kernel(self, shape: tuple[int, ...]) -> Kernel: ...

    @abc.abstractmethod
    def coefficients(self, now: Moment) -> list[Scalar]: ...

    @abc.abstractmethod
    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        """Returns the new weights, and replaces the values in `slots`."""

    def check(self, learning_rate: Any, options: Options) -> None:  # noqa: B027
        """Raises if the other arguments make no sense with this algorithm."""

    def terms(
        self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors
    ) -> list[tf.Tensor]:
        """Three arrays, each to be summed over the variable's live elements."""
        return []

    def prepare(
        self, c: Sequence[tf.Tensor], sums: Sequence[tf.Tensor], decay: tf.Tensor
    ) -> Sequence[tf.Tensor]:
        """Adjusts one variable's coefficients, given the sums of its terms."""
        return c

    def initial_scalars(self, learning_rate: Any) -> dict[str, np.ndarray]:
        """The float64 state of a rule that tunes itself."""
        return {}

    def tune(self, scalars: Tensors, seen: Observation) -> Tensors:
        """The next values of those scalars, and anything else that `coefficients` needs."""
        return {}

    def base_rate(
        self, learning_rate: Scalar, tuned: Tensors, evaluate: Callable[[Any], Scalar]
    ) -> Scalar:
        """The rate before any group's scale. `evaluate` reads a number, variable or schedule."""
        return learning_rate

    def logs(self, scalars: Tensors) -> dict[str, float]:
        """Values for the logs of `fit`."""
        return {}


def approach(mean: tf.Tensor, x: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """Moves a running mean towards `x`. `rate` is 1 - beta."""
    return mean + (x - mean) * rate


def clamp(x: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """Clamps to [-limit, limit], and lets NaN through on every device."""
    return tf.where(x > limit, limit, tf.where(x < -limit, -limit, x))
