"""What a backend is asked to do. cc/core/types.h has the native counterparts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from tf_optim._base.frozen import FrozenDict
from tf_optim._base.scalars import Scalar
from tf_optim._config.options import Options
from tf_optim._rules.base import Rule
from tf_optim._state.variable import VariableState

SKIP, ACCUMULATE, UPDATE = 0.0, 1.0, 2.0
# The columns of the sums that a backend returns. The last three belong to the rule.
SQUARES, OVERFLOWS, CLIPPED_SQUARES, RULE_SUMS, SUM_COUNT = 0, 1, 2, 3, 6


class Settings(NamedTuple):
    """In the order of `SettingIndex`."""

    action: Scalar = UPDATE
    step: Scalar = 1.0
    gradient_scale: Scalar = 1.0
    saturate: Scalar = 0.0
    clip_value: Scalar = 0.0
    clip_scale: Scalar = 1.0
    learning_rate: Scalar = 0.0
    weight_decay: Scalar = 0.0
    average_weight: Scalar = 0.0
    overwrite: Scalar = 0.0
    micro_steps: Scalar = 1.0  # that the mean is over
    streams: Scalar = 0.0  # of the random bits


class SparseRows(NamedTuple):
    """A sparse gradient: row `order[k]` of `values` belongs to row `ids[k]`, and ids ascend."""

    values: tf.Tensor
    ids: tf.Tensor
    order: tf.Tensor


# A variable whose gradient is None is left alone. Under accumulation it has one of zeros, and takes
# part if `Call.live` says so. Either way a backend leaves its average to `post_update`.
Gradient: TypeAlias = tf.Tensor | SparseRows | None


class Batch(NamedTuple):
    """Variables of one bucket, as one replica sees them."""

    var_states: Sequence[VariableState]
    size: int  # of the bucket, and so of each vector in a call
    rule: Rule
    options: Options
    device: str


class Call(NamedTuple):
    settings: Settings
    coefficients: Any = ()  # the rule's named tuple
    live: Any = True  # or for each row, whether it has had a gradient since the latest update
    post_updated: frozenset[int] = frozenset()  # rows whose average waits for `post_update`
    # By row: a uint8 for each of the variable's own rows, not 0 where it counts as listed.
    row_masks: Mapping[int, tf.Tensor] = FrozenDict()
    is_whole_function: bool = False  # see `StepInputs`


class Runner(Protocol):
    """A backend, prepared for one batch. A pass returns float64 [size, SUM_COUNT]."""

    def measure(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        """Changes nothing, and fails on any gradient on which `apply` would."""

    def apply(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        """Does what `call.settings.action` says. Only the SQUARES column is meaningful."""

    def fuse(self, values: Sequence[Any]) -> list[Any]:
        """The same scalars, from fewer ops if it knows a way. Call it on the batch's device."""


class Unsupported(NamedTuple):
    reason: str
    hint: str | None = None


class Backend(Protocol):
    name: str

    def prepare(self, batch: Batch) -> Runner: ...
