"""Puts the averaged weights in the model, and takes them out: EMA, SWA, Lookahead, schedule-free.

A variable that holds its average is in *eval mode*. The optimizer then keeps its training weights,
and saves them with its state. Leaving eval mode gives them back, unless the variable no longer
holds what was put there: weights that the user has set or loaded stay, and are their own average.

Where the training weights cannot be kept, as in a graph or a list of weights, a schedule-free
variable is only marked in its EVAL_MODE counter, and its next update finds the way back.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.call import SKIP, UPDATE, Call, Settings
from tf_optim._base import replicas, scalars, views
from tf_optim._config.resolver import GroupResolver
from tf_optim._rules import sgd
from tf_optim._rules.schedule_free import EVAL_MODE, LAG, LEAD, ScheduleFreeRule
from tf_optim._state import counters, storage
from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import AVERAGE, ranges_of
from tf_optim._state.state import ITERATIONS, OptimizerState
from tf_optim._state.variable import VariableState

if TYPE_CHECKING:
    from tf_optim._step.bucket_step import BucketStep

# The widest gap between neighbouring values of an average, and the least value with that gap.
_GRIDS = {
    tf.bfloat16: (2.0**-7, 0.0),
    tf.float16: (2.0**-10, 2.0**-14),
    tf.float32: (2.0**-23, 0.0),
}


def is_enabled(resolver: GroupResolver) -> bool:
    rules = (config.rule for config in resolver.configs)
    return resolver.averaging is not None or any(isinstance(r, ScheduleFreeRule) for r in rules)


def check_enabled(resolver: GroupResolver) -> None:
    if not is_enabled(resolver):
        raise ValueError("There is no average to use: create the optimizer with `use_ema=True`.")


def enter_eval_mode(
    state: OptimizerState, var_states: Iterable[VariableState]
) -> list[VariableState]:
    """Returns those that entered it. Call it eagerly."""
    others = [v for v in var_states if v.spec.index not in state.training_weights]
    entering = [v for v, due in _has_average(state, others).items() if due]
    # An interrupt at any point leaves each variable with one of its two sets of weights.
    for var_state in entering:
        weights = state.training_weights[var_state.spec.index] = weights_of(var_state)
        _assign(var_state, _average(var_state, weights))
    _mark(state, entering, 1.0)
    return entering


def leave_eval_mode(state: OptimizerState, var_states: Iterable[VariableState]) -> None:
    """Call it eagerly."""
    leaving = [v for v in var_states if v.spec.index in state.training_weights]
    _mark(state, leaving, 0.0)
    for var_state in leaving:
        index = var_state.spec.index
        kept = _as_weights(state.training_weights[index], var_state)
        if holds(var_state, _average(var_state, kept)):
            _assign(var_state, kept)
        elif not holds(var_state, kept):
            _restart_average(state, var_state)
        del state.training_weights[index]


def holds_average(state: OptimizerState, var_state: VariableState) -> bool:
    """Whether it is in eval mode, and has not been assigned since."""
    kept = state.training_weights.get(var_state.spec.index)
    return kept is not None and holds(var_state, _average(var_state, _as_weights(kept, var_state)))


def _as_weights(kept: Any, var_state: VariableState) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(kept), var_state.spec.dtype)


def resume(state: OptimizerState, var_states: Iterable[VariableState]) -> None:
    """Leaves eval mode before a step, except where a learning rate of 0 keeps the weights."""
    held = [v for v in var_states if v.spec.index in state.training_weights]
    numbers = {var_state.counters.number for var_state in held}
    moving = {number: np.asarray(_rows_with_lr(state.buckets[number])) for number in numbers}
    leave_eval_mode(state, [v for v in held if moving[v.counters.number][v.row]])


def finalize(state: OptimizerState, var_states: Sequence[VariableState]) -> None:
    """Overwrites the weights with their averages for good. A schedule-free rule can still go on."""
    if tf.executing_eagerly():
        enter_eval_mode(state, var_states)
        for var_state in var_states:
            if not _is_schedule_free(var_state):
                kept = state.training_weights.pop(var_state.spec.index, None)
                state.finalized |= kept is not None
        return

    def overwrite(var_state: VariableState) -> None:
        var_state.weight.assign(_average(var_state, tf.convert_to_tensor(var_state.weight)))
        _mark(state, [var_state], 1.0)

    for var_state, due in _has_average(state, var_states).items():
        scalars.when(due, functools.partial(overwrite, var_state))


def prepare(step: "BucketStep") -> list[tf.Tensor]:
    """What a few steps in a run must do before their passes, and what those must wait for."""
    passed = np.broadcast_to(step.passed, step.bucket.size)
    var_states, pending = [v for v in step.bucket.var_states if passed[v.row]], []
    if step.config.averaging is not None and step.config.averaging.starts_from_weights:
        with tf.device(step.bucket.device):
            pending = _start_from_weights(step, var_states)
    if isinstance(step.rule, ScheduleFreeRule):
        for var_state in var_states:
            # The rule itself moves on from the average, but only on the elements that it updates.
            given = step.gradients[var_state.row] is not None
            is_partial = var_state.spec.lazy or var_state.gate is not None
            if is_partial and (given or var_state.spec.accumulates):
                is_marked = scalars.unequal(_entry(var_state, EVAL_MODE), 0)
                due = scalars.both(given or step.live[var_state.row], is_marked)
                scalars.when(due, functools.partial(_follow_lead_back, var_state))
    return pending


def _start_from_weights(step: "BucketStep", var_states: Sequence[VariableState]) -> list[tf.Tensor]:
    """By a step of length 0 that is nearly always skipped. A `tf.cond` would make a GPU wait."""
    t = step.t[counters.AVERAGE_STARTS]
    starting = scalars.both(step.passed, scalars.equal(t, 1))
    is_due = scalars.total(scalars.select(starting, 1.0, 0.0)) > 0

    def copy(others: Sequence[VariableState]) -> None:
        for var_state in others:
            average = var_state.arrays[AVERAGE]
            value = tf.cast(tf.convert_to_tensor(var_state.weight), average.dtype)
            storage.write(average, value, starting[var_state.row])

    # A step would round a narrower average at random, and the start is rounded to nearest.
    is_stepped = np.zeros(step.bucket.size, bool)
    for v in var_states:
        is_exact = v.arrays[AVERAGE].dtype in (v.spec.dtype, v.spec.compute_dtype)
        is_stepped[v.row] = is_exact and step.gradients[v.row] is not None
    if others := [v for v in var_states if not is_stepped[v.row]]:
        scalars.when(is_due, functools.partial(copy, others))
    if not is_stepped.any():
        return []
    weights = scalars.select(scalars.both(is_stepped, starting), 1.0, 0.0)
    settings = Settings(scalars.select(is_due, UPDATE, SKIP), t, average_weight=weights)
    call = Call(settings, sgd.Plain(0.0), is_whole_function=step.inputs.is_whole_function)
    return [choice.descent_runner_of(step.bucket).apply(step.gradients, call)]


def _follow_lead_back(var_state: VariableState) -> None:
    var_state.weight.assign(_along_lead(var_state, tf.convert_to_tensor(var_state.weight), 1.0))
    var_state.counters.write(EVAL_MODE, {var_state.row: 0.0})


def _is_schedule_free(var_state: VariableState) -> bool:
    spec = var_state.spec
    return isinstance(spec.config.rule, ScheduleFreeRule) and not spec.takes_gradient


def _has_average(
    state: OptimizerState, var_states: Iterable[VariableState]
) -> dict[VariableState, Any]:
    """Whether each has an average that could replace its weights, as a bool or a tensor."""
    averaged = [v for v in var_states if AVERAGE in v.arrays or _is_schedule_free(v)]
    due = {}
    for number in {var_state.counters.number for var_state in averaged}:
        rows = _rows_with_average(state.buckets[number], scalars.read(state.shared[ITERATIONS]))
        due[number] = rows.numpy() if tf.executing_eagerly() else rows
    return {var_state: due[var_state.counters.number][var_state.row] for var_state in averaged}


def _rows_with_lr(bucket: Bucket) -> tf.Tensor:
    return scalars.unequal(bucket.lr_scales() * bucket.overrides.apply("learning_rate", 1.0), 0)


def _rows_with_average(bucket: Bucket, iterations: tf.Tensor) -> tf.Tensor:
    """A variable whose learning rate is 0 keeps its bits, so it has none."""
    rows = _rows_with_lr(bucket)
    if bucket.config.averaging is not None:
        rows &= bucket.read(counters.AVERAGE_STARTS) < iterations
        rows = scalars.both(bucket.config.averaging.is_ready(iterations), rows)
    if EVAL_MODE in bucket.counters.variables:
        rows &= scalars.equal(bucket.read(EVAL_MODE), 0)
    return rows


def _average(var_state: VariableState, weights: tf.Tensor) -> tf.Tensor:
    """What takes the place of these training weights."""
    if AVERAGE not in var_state.arrays:
        average, constraint = _along_lead(var_state, weights, -1.0), var_state.source.constraint
        if constraint is None:
            return average
        if var_state.spec.is_complex:
            return views.as_pairs(constraint(views.from_pairs(average)))
        return tf.cast(constraint(average), average.dtype)
    stored = tf.convert_to_tensor(var_state.arrays[AVERAGE])
    average = tf.cast(stored, weights.dtype)
    if stored.dtype == average.dtype or stored.dtype.size > average.dtype.size:
        return average
    # Weights that have never moved would only be rounded by a coarser average of themselves.
    gap, least = _GRIDS[stored.dtype]
    near = tf.abs(average - weights) <= gap * tf.maximum(tf.abs(weights), least)
    opened = storage.open_elements(var_state)
    kept = tf.reduce_all(near) if opened is None else tf.reduce_all(near) | (near & ~opened)
    return tf.where(kept, weights, average)


def _along_lead(var_state: VariableState, weights: tf.Tensor, sign: float) -> tf.Tensor:
    """Moves schedule-free weights from their average (1), or to it (-1), in the open blocks."""
    dtype = var_state.spec.compute_dtype
    shift = tf.cast(sign * _entry(var_state, LAG), dtype) * storage.read_slot(var_state, LEAD)
    moved, opened = tf.cast(weights, dtype) + shift, storage.open_elements(var_state)
    moved = tf.cast(moved, weights.dtype)
    return moved if opened is None else tf.where(opened, moved, weights)


def _restart_average(state: OptimizerState, var_state: VariableState) -> None:
    if AVERAGE in var_state.arrays:
        average = var_state.arrays[AVERAGE]
        replicas.assign(average, tf.cast(weights_of(var_state), average.dtype))
    if _is_schedule_free(var_state):
        state.restart(
            f"{var_state.spec.index}_{name}" for name in (LEAD.name, ranges_of(LEAD.name))
        )


def _entry(var_state: VariableState, name: str) -> tf.Tensor:
    return scalars.read(var_state.counters.variables[name])[var_state.row]


def _mark(state: OptimizerState, var_states: Iterable[VariableState], value: float) -> None:
    """Only a schedule-free bucket has this counter."""
    state.write_entries({var_state: {EVAL_MODE: value} for var_state in var_states})


def weights_of(var_state: VariableState) -> tf.Tensor:
    """The tensor shares the variable's memory until that is written."""
    weights = views.stored_value(var_state.variable)
    return views.as_pairs(weights) if var_state.spec.is_complex else weights


def _assign(var_state: VariableState, weights: tf.Tensor) -> None:
    is_complex = var_state.spec.is_complex
    replicas.assign(var_state.variable, views.from_pairs(weights) if is_complex else weights)


def holds(var_state: VariableState, weights: tf.Tensor) -> bool:
    present = weights_of(var_state)
    both_nan = tf.math.is_nan(present) & tf.math.is_nan(weights)
    return bool(tf.reduce_all(tf.equal(present, weights) | both_nan))
