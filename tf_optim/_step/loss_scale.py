"""The state and the policy of dynamic loss scaling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._base import checks, replicas, views
from tf_optim._base.scalars import Scalar
from tf_optim._step import gradients


@dataclasses.dataclass(frozen=True)
class Policy(checks.Record):
    """The scale grows after `dynamic_growth_steps` finite steps in a row, unless that would make
    it infinite. It backs off, down to 1, after `backoff_steps` steps that are not finite, which
    need not be in a row. Either change clears both counts.
    """

    initial_scale: float = 2.0**15
    dynamic_growth_steps: int = 2000
    growth_ratio: float = 2.0
    backoff_ratio: float = 0.5
    backoff_steps: int = 1

    def __post_init__(self) -> None:
        self._check("initial_scale", checks.number, above=0, at_most=float(tf.float32.max))
        self._check("growth_ratio", checks.number, at_least=1)
        self._check("backoff_ratio", checks.number, above=0, at_most=1)
        for name in ("dynamic_growth_steps", "backoff_steps"):
            self._check(name, checks.integer, at_least=1)


def usable(scale: tf.Tensor) -> tf.Tensor:
    """The step multiplies by the reciprocal, which for a larger scale is flushed to 0."""
    return tf.minimum(scale, 2.0**126)


class DynamicScale(NamedTuple):
    policy: Policy
    scale: tf.Variable
    good_steps: tf.Variable
    bad_steps: tf.Variable

    def current(self) -> tf.Tensor:
        """A scale that was zeroed is the first one."""
        scale = tf.convert_to_tensor(views.local(self.scale))
        return tf.where(tf.equal(scale, 0), self.policy.initial_scale, scale)

    def after(self, finite: tf.Tensor) -> list[tuple[tf.Variable, tf.Tensor]]:
        """This replica's variables, with their values after a step."""
        policy, variables = self.policy, [views.local(variable) for variable in self[1:]]
        scale, good, bad = self.current(), *map(tf.convert_to_tensor, variables[1:])
        good = (good + 1) * tf.cast(finite, good.dtype)
        bad += tf.cast(~finite, bad.dtype)
        grows, backs_off = good >= policy.dynamic_growth_steps, bad >= policy.backoff_steps
        grown = scale * policy.growth_ratio
        reduced = tf.maximum(scale * policy.backoff_ratio, tf.minimum(scale, 1))
        scale = tf.where(grows & tf.math.is_finite(grown), grown, scale)
        keep = tf.cast(~(grows | backs_off), good.dtype)
        values = [tf.where(backs_off, reduced, scale), good * keep, bad * keep]
        return list(zip(variables, values, strict=True))


class LossScaling(NamedTuple):
    """What loss scaling adds to one step."""

    divisor: Scalar = 1.0  # by which the gradients are still scaled
    dynamic: DynamicScale | None = None  # which the step adapts
    # Whether every replica's raw gradients were finite, if they have since been changed.
    finite: tf.Tensor | None = None

    @property
    def detects_overflow(self) -> bool:
        return self.dynamic is not None or self.finite is not None


def with_finite_test(scaling: LossScaling, raw: Sequence[Any], summed: bool) -> LossScaling:
    """Records an overflow, before code that could hide it gets the gradients."""
    if scaling.finite is not None:
        return scaling
    overflows = tf.cast(~gradients.all_finite(raw), tf.float32)
    if not summed:
        (overflows,) = replicas.total([overflows])
    return scaling._replace(finite=tf.equal(overflows, 0))
