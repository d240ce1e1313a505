"""A variable together with its state."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_optim._base import views
from tf_optim._state.counters import STREAMS, BucketCounters
from tf_optim._state.spec import StateSpec


@dataclasses.dataclass(frozen=True, eq=False)
class VariableState:
    spec: StateSpec
    source: Any  # the variable as the user knows it
    variable: tf.Variable  # what holds its data
    arrays: dict[str, tf.Variable]  # by the names in `spec.arrays`
    extras: dict[str, tf.Variable]  # what a subclass keeps for it, by name
    gate: Any  # a variable or tensor, or None
    counters: BucketCounters
    row: int  # in the counters, and in every other vector of its bucket

    @functools.cached_property
    def weight(self) -> Any:
        """The variable, as reals."""
        return views.RealPairs(self.variable) if self.spec.is_complex else self.variable

    def local(self, counters: BucketCounters) -> "VariableState":
        """The copies that belong to the replica that is running."""
        return dataclasses.replace(
            self,
            variable=views.local(self.variable),
            arrays={name: views.local(array) for name, array in self.arrays.items()},
            gate=views.local(self.gate),
            counters=counters,
        )

    @property
    def stream(self) -> int:
        """The number of its random bits, as it stands outside any graph."""
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return self.spec.index
        with tf.init_scope():
            return self.spec.index + int(self.counters.variables[STREAMS].numpy()[self.row])
