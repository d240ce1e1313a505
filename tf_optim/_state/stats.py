"""Gradient norms and skips of the latest steps, kept on the device until somebody asks.

No step depends on them, and they may hold NaN. So they are neither saved nor among
`optimizer.variables`.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, scalars, spelling, views
from tf_optim._base.scalars import Scalar, select
from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import StateSpec

STREAK = 50  # skipped calls in a row that earn a warning
_NO_GRADIENT = -1.0  # in place of a sum of squares

Writes = list[tuple[tf.Variable, Scalar]]


class GradientStats:
    def __init__(self, counter: tf.Variable) -> None:
        self._counter = counter
        self._initial_values: list[tuple[tf.Variable, np.ndarray]] = []
        self._specs: list[Sequence[StateSpec]] = []  # by bucket, like the next two
        self._squares: list[tf.Variable] = []
        self._nonfinite: list[tf.Variable] = []  # as of the latest alarm
        self._largest, self._streak, self._alarms = (self._new(np.zeros([])) for _ in range(3))
        self._reported = 0.0  # alarms that have been warned of
        self._calls_until_check = STREAK  # there can be no new alarm sooner

    def _new(self, value: np.ndarray) -> tf.Variable:
        with replicas.beside(self._counter):
            variable = tf.Variable(
                value, False, name="stats", aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
            )
        self._initial_values.append((variable, value))
        return variable

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable for variable, _ in self._initial_values]

    def add_bucket(self, bucket: Bucket) -> None:
        self._specs.append([var_state.spec for var_state in bucket.var_states])
        self._squares.append(self._new(np.full(bucket.size, _NO_GRADIENT)))
        self._nonfinite.append(self._new(np.zeros(bucket.size)))

    def reset(self) -> None:
        for variable, value in self._initial_values:
            replicas.assign(variable, value)
        self._reported, self._calls_until_check = 0.0, STREAK

    # Within a step. The mappings are by the number of a bucket that took part.

    def after_norms(self, squares: Mapping[int, tuple[Scalar, Any]], due: Any) -> Writes:
        """`squares` has each variable's sum of squares, and whether it had a gradient."""
        found = {k: select(live, sums, _NO_GRADIENT) for k, (sums, live) in squares.items()}
        return [
            write
            for k, variable in enumerate(self._squares)
            for write in _if(due, variable, found.get(k, np.full(variable.shape, _NO_GRADIENT)))
        ]

    def after_update(self, norm: Scalar, updated: Any) -> Writes:
        return _if(updated, self._largest, scalars.maximum(scalars.read(self._largest), norm))

    def after_skip_test(self, nonfinite: Mapping[int, Scalar], skipped: Any) -> Writes:
        streak = select(skipped, scalars.read(self._streak) + 1, 0.0)
        alarm = scalars.both(skipped, scalars.equal(streak, STREAK))
        writes = _if(True, self._streak, streak)
        for k, variable in enumerate(self._nonfinite):
            writes += _if(alarm, variable, nonfinite.get(k, np.zeros(variable.shape)))
        return writes + _if(alarm, self._alarms, scalars.read(self._alarms) + 1)

    # On the host

    def count_call(self) -> None:
        """Of a step that can be skipped."""
        self._calls_until_check -= 1

    def check_if_due(self) -> None:
        """It waits for the device only if there may be an alarm."""
        if self._calls_until_check <= 0:
            self.warn_of_skips()

    def warn_of_skips(self) -> None:
        """Warns once of each streak of skipped steps."""
        alarms = float(_value(self._alarms))
        self._calls_until_check = STREAK - self.streak % STREAK
        if alarms <= self._reported:
            return
        self._reported = alarms
        paths = [spec.path for spec, bad in self._by_variable(self._nonfinite) if bad]
        cause = (
            f"The gradient is not finite for {spelling.listing(paths, 3)}. "
            "`optimizer.gradient_norms()` has each variable's norm."
            if paths
            else "`norm_scale` is 0, or a gradient was not finite before it was transformed."
        )
        warnings.warn(
            f"The optimizer has skipped {STREAK} steps in a row, in which the model learnt "
            f"nothing. {cause}",
            stacklevel=2,
        )

    @property
    def streak(self) -> int:
        return int(_value(self._streak))

    def _by_variable(self, vectors: Sequence[tf.Variable]) -> list[tuple[StateSpec, float]]:
        pairs = zip(self._specs, map(_value, vectors), strict=True)
        found = [pair for own, values in pairs for pair in zip(own, values.tolist(), strict=True)]
        return sorted(found, key=lambda pair: pair[0].index)

    def norms(self) -> dict[int, float]:
        """By position, for those that had a gradient in the latest update or skipped call."""
        squares = self._by_variable(self._squares)
        return {spec.index: value**0.5 for spec, value in squares if value != _NO_GRADIENT}

    @property
    def largest_norm(self) -> float:
        """Of any update since `forget_largest_norm`."""
        return float(_value(self._largest))

    def forget_largest_norm(self) -> None:
        replicas.assign(self._largest, np.zeros([]))


def _value(variable: tf.Variable) -> np.ndarray:
    return (variable.values[0] if views.is_mirrored(variable) else variable).numpy()


def _if(condition: Any, variable: tf.Variable, value: Scalar) -> Writes:
    return scalars.write_if(condition, views.local(variable), value)
