"""What a backend is asked to do. cc/core/types.h has the native counterparts."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Rule
from tf_optim._spec.options import Options
from tf_optim._state.layout import Layout

SKIP, ACCUMULATE, UPDATE = 0.0, 1.0, 2.0
# The columns of the sums that a backend returns. The last three belong to the rule.
SQUARES, OVERFLOWS, CLIPPED_SQUARES, RULE_SUMS, SUM_COUNT = 0, 1, 2, 3, 6


class Settings(NamedTuple):
    """In the order of `SettingIndex`."""

    action: Scalar
    step: Scalar
    gradient_scale: Scalar
    saturate: Scalar
    clip_value: Scalar
    clip_scale: Scalar = 1.0
    rate: Scalar = 0.0
    weight_decay: Scalar = 0.0
    average_rate: Scalar = 0.0
    overwrite: Scalar = 0.0


class SparseRows(NamedTuple):
    """A sparse gradient: row `order[k]` of `values` belongs to row `ids[k]`, and ids ascend."""

    values: tf.Tensor
    ids: tf.Tensor
    order: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Member:
    """A variable and its state, on one replica."""

    layout: Layout
    weight: tf.Variable
    arrays: dict[str, tf.Variable]  # by the names in `layout.arrays`
    gate: Any  # a variable or tensor, or None
    source: Any  # the variable as the user knows it

    @functools.cached_property
    def device(self) -> str:
        return self.weight.device

    @property
    def constraint(self) -> Any:
        return self.source.constraint


class Item(NamedTuple):
    """A member's part in one step."""

    member: Member
    gradient: tf.Tensor | SparseRows
    averaged: bool  # whether the backend advances the average, or leaves it to the second stage


@dataclasses.dataclass(frozen=True)
class Call:
    rule: Rule
    options: Options
    variable_count: int
    settings: Settings
    coefficients: list[Scalar]
    cache: dict[str, Any]  # the backend's own, for as long as the members and options stay the same


class Backend(Protocol):
    """Both methods take items of one device, and return float64 [variable_count, SUM_COUNT]."""

    name: str

    def measure(self, items: list[Item], call: Call) -> tf.Tensor:
        """Changes nothing."""

    def apply(self, items: list[Item], call: Call) -> tf.Tensor:
        """Does what `call.settings.action` says. Only the SQUARES column is meaningful."""
