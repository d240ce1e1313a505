"""What the latest steps saw, kept on the device until somebody asks.

No step depends on it, and it may hold NaN. So it is neither saved nor among `optimizer.variables`.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import OVERFLOWS, SQUARES
from tf_optim._base import compat, replicas, scalars, spelling, views
from tf_optim._base.scalars import Scalar, select
from tf_optim._state.variable import VariableState
from tf_optim._step.buckets import Bucket

STREAK = 50  # skipped calls in a row that earn a warning
_NO_GRADIENT = -1.0  # in place of a sum of squares

Writes = list[tuple[tf.Variable, Scalar]]


class GradientStats:
    def __init__(self, counter: tf.Variable) -> None:
        self._counter = counter
        self._first: list[tuple[tf.Variable, np.ndarray]] = []
        self._buckets: list[Sequence[VariableState]] = []
        self._squares: list[tf.Variable] = []  # by bucket, like the next
        self._suspects: list[tf.Variable] = []  # 1 where not finite, as of the latest alarm
        self._largest, self._streak, self._alarms = (self._new(np.zeros([])) for _ in range(3))
        self._heard = 0.0  # alarms that have been warned of
        self._quiet = STREAK  # calls for which there can be no new one

    def _new(self, value: np.ndarray) -> tf.Variable:
        with replicas.beside(self._counter):
            variable = tf.Variable(
                value, False, name="watch", aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
            )
        self._first.append((variable, value))
        return variable

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable for variable, _ in self._first]

    def add_bucket(self, var_states: Sequence[VariableState]) -> None:
        self._buckets.append(var_states)
        self._squares.append(self._new(np.full(len(var_states), _NO_GRADIENT)))
        self._suspects.append(self._new(np.zeros(len(var_states))))

    def reset(self) -> None:
        for variable, value in self._first:
            replicas.assign(variable, value)
        self._heard, self._quiet = 0.0, STREAK

    # Within a step

    def after_norms(self, sums: Mapping[Bucket, tuple[Scalar, Any]], due: Any) -> Writes:
        """`sums` has a backend's table for each bucket that took part, and who had a gradient."""
        found = {
            bucket.counters.number: select(live, table[:, SQUARES], _NO_GRADIENT)
            for bucket, (table, live) in sums.items()
        }
        return [
            write
            for k, variable in enumerate(self._squares)
            for write in _if(due, variable, found.get(k, np.full(variable.shape, _NO_GRADIENT)))
        ]

    def after_update(self, norm: Scalar, updated: Any) -> Writes:
        return _if(updated, self._largest, scalars.maximum(scalars.read(self._largest), norm))

    def after_verdict(self, sums: Mapping[Bucket, tuple[Scalar, Any]], skipped: Any) -> Writes:
        """For a step that can be skipped."""
        streak = select(skipped, scalars.read(self._streak) + 1, 0.0)
        alarm = scalars.both(skipped, scalars.equal(streak, STREAK))
        alarm = alarm if isinstance(alarm, tf.Tensor) else bool(alarm)
        writes = _if(True, self._streak, streak)
        if alarm is False:
            return writes
        found = {
            bucket.counters.number: select(
                scalars.is_finite(table[:, SQUARES]), table[:, OVERFLOWS], 1.0
            )
            for bucket, (table, _) in sums.items()
        }
        for k, variable in enumerate(self._suspects):
            writes += _if(alarm, variable, found.get(k, np.zeros(variable.shape)))
        return writes + _if(alarm, self._alarms, scalars.read(self._alarms) + 1)

    def listen(self) -> None:
        """After a step that can be skipped. The host looks only when there may be an alarm."""
        if tf.executing_eagerly():
            self._quiet -= 1
            self._look_if_due()
        elif not replicas.runs_elsewhere() and not compat.in_export():
            compat.before_each_call(id(self), self._before_call)

    def _before_call(self) -> None:
        if tf.executing_eagerly():
            self._look_if_due()
            self._quiet -= 1
        elif tf.inside_function():  # which calls the function that was traced
            self.listen()

    def _look_if_due(self) -> None:
        if self._quiet <= 0:
            self.look()

    # On the host

    def look(self) -> None:
        """Warns of a streak of skips that has not been warned of."""
        alarms, self._quiet = float(_value(self._alarms)), STREAK - self.streak % STREAK
        if alarms <= self._heard:
            return
        self._heard = alarms
        paths = [m.spec.path for m, bad in self._by_member(self._suspects).items() if bad]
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

    def _by_member(self, variables: Sequence[tf.Variable]) -> dict[VariableState, float]:
        pairs = zip(self._buckets, map(_value, variables), strict=True)
        found = [pair for own, values in pairs for pair in zip(own, values.tolist(), strict=True)]
        return dict(sorted(found, key=lambda pair: pair[0].spec.index))

    def norms(self) -> dict[int, float]:
        """By position, for those that had a gradient in the latest update or skipped call."""
        squares = self._by_member(self._squares).items()
        return {m.spec.index: value**0.5 for m, value in squares if value != _NO_GRADIENT}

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
