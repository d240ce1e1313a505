"""What the step needs to know about an algorithm."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar
from tf_optim._config import grouping
from tf_optim._config.options import Options

Tensors = dict[str, tf.Tensor]
ROW_MOMENT, COLUMN_MOMENT = "row_moment", "column_moment"


class Slot(NamedTuple):
    """State with one value per weight, or per row."""

    name: str
    signed: bool
    fill: float = 0.0
    exact: bool = False  # stays float32 whatever `state_dtype` says
    by_row: bool = False  # then it is float32 too


class Kernel(NamedTuple):
    """How one variable is updated: the native rule's name, and its slots in that rule's order."""

    name: str
    slots: tuple[Slot, ...]
    coefficients: tuple[str, ...]  # their names, which the native ops check against their own
    axes: tuple[int, int] | None = None  # of a factored second moment

    def qspec_options(self) -> dict[str, str]:
        """The option that rounds each moment. Slots that must stay exact have none."""
        slots = [slot for slot in self.slots if not slot.exact]
        found = {slot.name: "mean_qspec" if slot.signed else "var_qspec" for slot in slots}
        if self.axes:
            found |= dict.fromkeys((ROW_MOMENT, COLUMN_MOMENT), "var_qspec")
        return found


@dataclasses.dataclass(frozen=True)
class Update:
    """The values from which an update's coefficients follow."""

    t: Scalar  # the number of the update, from 1, for each variable since its own start
    base_lr: Scalar
    scale: Scalar
    learning_rate: Scalar  # base_lr * scale
    setting: Callable[[str], Scalar]  # a field of the rule, with the groups' values in place
    tuned: Mapping[str, tf.Tensor]  # what `tune` returned
    weight_decay: Scalar  # per unit of the learning rate
    carried: Mapping[str, Scalar]  # as the latest update left them
    live: Any  # whether each variable has a gradient


class Observation(NamedTuple):
    """What a tuner sees of a step: one entry per variable, and the number of weights in all."""

    squares: tf.Tensor  # of the gradient, before `clip_scale`
    clip_scale: Scalar
    rule_sums: tf.Tensor  # [variables, 3]
    size: Scalar


@dataclasses.dataclass(frozen=True)
class Rule(checks.Record, abc.ABC):
    """An algorithm and its hyperparameters, which are the fields of a subclass.

    `coefficients` runs once per step for all backends. It returns a named tuple, whose fields are
    the native rule's variables. `step` is the portable backend's update, and takes that tuple.
    """

    family: ClassVar[str]  # state can only be loaded by an optimizer of the same family
    title: ClassVar[str] = ""  # in errors, if its optimizer is not named as this class is
    # The fields that `OptimizerV2` users expect to be variables.
    adjustable: ClassVar[tuple[str, ...]] = ()
    # Fields that say only how the state starts, or what it means, and cannot change once it exists.
    fixed: ClassVar[tuple[str, ...]] = ()
    # Numbers that are kept for each variable, and start at 0. See `carry`.
    carried: ClassVar[tuple[str, ...]] = ()
    # The setting that is its weight decay, and whether `step` applies that by itself.
    decay_setting: ClassVar[str] = "weight_decay"
    owns_decay: ClassVar[bool] = False
    # Whether it has a coefficient of this name, which the step sets to 0 on every row but those
    # that a sparse gradient does not list.
    skips_unlisted_rows: ClassVar[bool] = False
    # Those of `grouping.ROUTING` that it takes from a group.
    routed_by: ClassVar[tuple[str, ...]] = ()
    # Fields that hold patterns of paths.
    pattern_settings: ClassVar[tuple[str, ...]] = ()
    # Whether each variable must have one group's optimizer, which may then clip by itself.
    only_groups: ClassVar[bool] = False

    @abc.abstractmethod
    def kernel(self, shape: tuple[int, ...]) -> Kernel: ...

    @abc.abstractmethod
    def coefficients(self, now: Update) -> Any: ...

    @abc.abstractmethod
    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        """Returns the new weights, and replaces the values in `slots`."""

    @property
    def state_kind(self) -> str:
        """Saved slots suit a rule with the same slots and the same meaning."""
        return self.family

    @property
    def _name(self) -> str:
        return self.title or type(self).__name__.removesuffix("Rule")

    @property
    def part(self) -> str:
        """Names one of several results of `for_variable`. Each has its own buckets."""
        return ""

    def describe(self) -> str:
        """What a summary says of a variable's update, if that is not the same for all."""
        return self.part

    def check(self, learning_rate: Any, options: Options) -> None:
        """Raises if the other arguments make no sense with this algorithm."""

    def rowwise_kernel(self, shape: tuple[int, ...]) -> Kernel:
        """`kernel` under `rowwise=True`. Raises if the algorithm has no such form."""
        raise ValueError(
            "`rowwise=True` is for Adagrad, RMSprop and Adam with its presets, "
            f"not for {self._name}."
        )

    def with_group(self, settings: Mapping[str, Any]) -> "Rule":
        """The rule as a group's settings change it. Raises if it cannot take them."""
        changes = {name: settings[name] for name in grouping.RULE_SETTINGS if name in settings}
        refused = [name for name in changes if getattr(self, name, None) is None]
        refused += [n for n in grouping.ROUTING if n in settings and n not in self.routed_by]
        for name in refused:
            hint = " It is for Muon, as `muon_groups` is." * (name in grouping.ROUTING)
            raise ValueError(f"A group sets `{name}`, but this {self._name} has none.{hint}")
        return dataclasses.replace(self, **changes) if changes else self

    def for_variable(
        self, path: str, shape: tuple[int, ...], settings: Mapping[str, Any]
    ) -> "Rule":
        """The rule for one variable, whose groups give it `settings`."""
        return self

    def scheduled_lr(
        self, learning_rate: Scalar, number: Scalar, setting: Callable[[str], Scalar]
    ) -> Scalar:
        """The LR of the optimizer's update `number`, for a rule with a schedule of its own."""
        return learning_rate

    def reported_lr(self, learning_rate: Scalar, setting: Callable[[str], Scalar]) -> Scalar:
        """The learning rate as summaries and logs give it."""
        return learning_rate

    def decay_per_lr(self, weight_decay: Scalar, base_lr: Scalar, warmup_factor: Scalar) -> Scalar:
        """What the step multiplies by the LR. `warmup_factor` is the factor of `warmup_steps`."""
        return weight_decay

    def carry(self, now: Update) -> dict[str, Scalar]:
        """The numbers of `carried` after this update."""
        return {}


class Reductions(abc.ABC):
    """For a rule whose update needs sums over the whole variable, such as a trust ratio."""

    @abc.abstractmethod
    def terms(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> list[tf.Tensor]:
        """Three arrays, each to be summed over the elements that the step updates."""

    @abc.abstractmethod
    def prepare(self, c: Any, sums: Sequence[tf.Tensor], decay: tf.Tensor) -> Any:
        """Adjusts one variable's coefficients, given the sums of its terms."""


class Tuner(abc.ABC):
    """For a rule that tunes its own learning rate, from sums over all the gradients."""

    @abc.abstractmethod
    def terms(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> list[tf.Tensor]:
        """As for `Reductions`, but summed in the read-only pass."""

    @abc.abstractmethod
    def initial_scalars(self, learning_rate: Any) -> dict[str, np.ndarray]:
        """The tuner's float64 state."""

    @abc.abstractmethod
    def started(self, tuner: Tensors, learning_rate: Any) -> Tensors:
        """That state as it is stored, with initial values in place of zeroed ones."""

    @abc.abstractmethod
    def tune(self, tuner: Tensors, seen: Observation) -> Tensors:
        """The next state, and anything else that `coefficients` needs."""

    @abc.abstractmethod
    def base_lr(
        self, learning_rate: Scalar, tuned: Tensors, setting: Callable[[str], Scalar]
    ) -> Scalar:
        """The learning rate before any group's scale."""

    @abc.abstractmethod
    def logs(self, tuner: Tensors) -> dict[str, float]:
        """Values for the logs of `fit`."""


@dataclasses.dataclass(frozen=True)
class SquaresRule(Rule):
    """A rule whose unsigned slots follow the gradient's square, and can be kept for each row."""

    @abc.abstractmethod
    def step_with(
        self, c: Any, g: tf.Tensor, square: tf.Tensor, p: tf.Tensor, slots: Tensors
    ) -> tf.Tensor:
        """`step`, with `square` in place of g * g. It has the shape of the unsigned slots."""

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return self.step_with(c, g, g * g, p, slots)

    def rowwise_kernel(self, shape: tuple[int, ...]) -> Kernel:
        if type(self).step is not SquaresRule.step:  # a subclass with another formula
            return super().rowwise_kernel(shape)
        kernel = self.kernel(shape)
        slots = tuple(slot._replace(by_row=not slot.signed) for slot in kernel.slots)
        return kernel._replace(name=kernel.name + "_rowwise", slots=slots)


class Constructor:
    """The readable constructor of a public optimizer, which each front end mixes in.

    Its `__init__` lists the rule's fields with their defaults, and passes `locals()` on. `more` is
    what the front end's stock class takes by position after those.
    """

    _rule: ClassVar[type[Rule]]
    _defaults: ClassVar[dict[str, Any]] = {}  # of the shared arguments, where they differ
    _required: ClassVar[tuple[str, ...]] = ()  # shared arguments that must not be None

    def _construct(self, arguments: dict[str, Any]) -> None:
        raise NotImplementedError


def lerp(mean: tf.Tensor, x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Moves a running mean towards `x`. `weight` is 1 - beta."""
    return mean + (x - mean) * weight


def lerp_positive(mean: tf.Tensor, x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """The same for a divisor. At weight 1 `lerp` can cancel a small x to 0."""
    return (mean - mean * weight) + x * weight


def corrected_root(beta_2: Scalar, t: Scalar) -> Scalar:
    """sqrt(v / (1 - beta_2**t)) + epsilon is (sqrt(v) + epsilon * this) / this."""
    return (1 - beta_2**t) ** 0.5


def placed(epsilon: Scalar, in_root: bool) -> tuple[Scalar, Scalar]:
    """The epsilons a and b of `sqrt(v + a) + b`."""
    return (epsilon, 0.0) if in_root else (0.0, epsilon)


def clamp(x: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """Clamps to [-limit, limit], and lets NaN through on every device."""
    return tf.where(x > limit, limit, tf.where(x < -limit, -limit, x))
