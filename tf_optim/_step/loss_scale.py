"""The state and the policy of dynamic loss scaling."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_optim._base import checks, views
from tf_optim._base.scalars import Scalar
from tf_optim._step import replicas


@dataclasses.dataclass
class Policy:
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
        self.initial_scale = checks.number(
            "initial_scale", self.initial_scale, above=0, at_most=float(tf.float32.max)
        )
        self.growth_ratio = checks.number("growth_ratio", self.growth_ratio, at_least=1)
        self.backoff_ratio = checks.number("backoff_ratio", self.backoff_ratio, above=0, at_most=1)
        for name in ("dynamic_growth_steps", "backoff_steps"):
            setattr(self, name, checks.integer(name, getattr(self, name), at_least=1))


def usable(scale: tf.Tensor) -> tf.Tensor:
    """The step multiplies by the reciprocal, which for a larger scale is flushed to 0."""
    return tf.minimum(scale, 2.0**126)


class DynamicScale(NamedTuple):
    policy: Policy
    scale: tf.Variable
    good_steps: tf.Variable
    bad_steps: tf.Variable

    def record(self, finite: tf.Tensor) -> None:
        if replicas.is_bystander(self.scale):
            return
        policy = self.policy
        variables = [views.local(variable) for variable in self[1:]]
        scale, good, bad = map(tf.convert_to_tensor, variables)
        good = (good + 1) * tf.cast(finite, good.dtype)
        bad += tf.cast(~finite, bad.dtype)
        grows, backs_off = good >= policy.dynamic_growth_steps, bad >= policy.backoff_steps
        grown = scale * policy.growth_ratio
        reduced = tf.maximum(scale * policy.backoff_ratio, tf.minimum(scale, 1))
        scale = tf.where(grows & tf.math.is_finite(grown), grown, scale)
        keep = tf.cast(~(grows | backs_off), good.dtype)
        values = [tf.where(backs_off, reduced, scale), good * keep, bad * keep]
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)


class LossScaling(NamedTuple):
    """What a loss-scaling wrapper adds to one step."""

    divisor: Scalar  # by which the gradients are still scaled
    record: Callable[[tf.Tensor], None] | None  # takes whether the raw gradients were finite
