"""Puts the moving average, or a schedule-free rule's own, in place of the weights."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._config.averages import Averaged
from tf_optim._state import counters, storage
from tf_optim._state.spec import AVERAGE
from tf_optim._state.state import ITERATIONS
from tf_optim._state.variable import VariableState
from tf_optim._step import schedule_free
from tf_optim._step.buckets import Bucket
from tf_optim._step.engine import Engine

# The widest gap between neighbouring values of an average, and the least value with that gap.
_GRIDS = {
    tf.bfloat16: (2.0**-7, 0.0),
    tf.float16: (2.0**-10, 2.0**-14),
    tf.float32: (2.0**-23, 0.0),
}


def is_enabled(engine: Engine) -> bool:
    rules = (recipe.rule for recipe in engine.resolver.recipes)
    return engine.recipe.options.use_ema or any(map(schedule_free.is_lagging, rules))


def ends_training(engine: Engine) -> bool:
    """Whether `fit` ends with the average. Addons' wrappers leave that to their user."""
    return is_enabled(engine) and not isinstance(engine.recipe.options, Averaged)


def check_enabled(engine: Engine) -> None:
    if not is_enabled(engine):
        raise ValueError("There is no average to use: create the optimizer with `use_ema=True`.")


def is_waiting(engine: Engine) -> bool:
    """Whether an average was loaded that has no variables to belong to until `build`."""
    return not engine.built and bool(engine.state.shared[ITERATIONS].numpy())


def _moves(bucket: Bucket) -> Any:
    """Whether each member is not frozen."""
    stored = scalars.read(bucket.counters.variables[counters.LR_SCALES])
    scale = counters.decode_scales(stored, bucket.overrides.apply("lr_scale", 1.0))
    learning_rate = bucket.overrides.apply("learning_rate", np.ones(bucket.batch.size))
    return scalars.unequal(learning_rate * scale, 0)


def _lagging_and_moving(engine: Engine, var_states: Iterable[VariableState]) -> list[VariableState]:
    chosen, found = set(schedule_free.lagging(var_states)), []
    for bucket in engine.buckets:
        if not chosen.isdisjoint(bucket.var_states):
            moves = np.asarray(_moves(bucket))
            found += [
                var_state
                for var_state in bucket.var_states
                if var_state in chosen and moves[var_state.row]
            ]
    return found


def overwrite(engine: Engine, var_states: Sequence[VariableState]) -> None:
    """Leaves alone a variable whose average has not started, and one that is frozen."""
    count, chosen = scalars.read(engine.settled().shared[ITERATIONS]), set(var_states)
    if tf.executing_eagerly():
        _park(engine, var_states)
    for bucket in engine.buckets:
        own = chosen.intersection(bucket.var_states)
        if own and bucket.var_states[0].spec.average_dtype is not None:
            starts = scalars.read(bucket.counters.variables[counters.AVERAGE_STARTS])
            due = tf.logical_and(_moves(bucket), starts < count)
            for var_state in own:
                scalars.when(due[var_state.row], functools.partial(_adopt, var_state))
        elif not tf.executing_eagerly():
            for var_state in schedule_free.lagging(own):
                schedule_free.park_within_graph(var_state, _moves(bucket)[var_state.row])


def _park(engine: Engine, var_states: Sequence[VariableState]) -> None:
    parking = _lagging_and_moving(
        engine, set(var_states).difference(schedule_free.parked(var_states))
    )
    for var_state in parking:
        engine.archive.held_arrays[schedule_free.key_of(var_state)] = tf.convert_to_tensor(
            var_state.weight
        )
        if AVERAGE not in var_state.arrays:
            schedule_free.to_average(var_state)
    schedule_free.mark(engine.state, parking, True)


def resume(engine: Engine, var_states: Sequence[VariableState]) -> None:
    """Takes parked variables back to where training left them, unless they were since changed."""
    leaving, held = (
        _lagging_and_moving(engine, schedule_free.parked(var_states)),
        engine.archive.held_arrays,
    )
    if not leaving:
        return
    present = {var_state: tf.convert_to_tensor(var_state.weight) for var_state in leaving}
    kept = {
        m: tf.cast(held.get(schedule_free.key_of(m), present[m]), m.spec.dtype) for m in leaving
    }
    # Parking the kept weights again shows which elements are still as they were left.
    for var_state in leaving:
        var_state.weight.assign(kept[var_state])
    schedule_free.mark(engine.state, leaving, False)
    overwrite(engine, leaving)
    for var_state in leaving:
        untouched = tf.equal(var_state.weight, present[var_state])
        var_state.weight.assign(present[var_state])
        schedule_free.to_training_point(var_state)
        storage.write(var_state.weight, kept[var_state], untouched)
    _forget_parking(engine, leaving)


def exchange(engine: Engine) -> None:
    """Each average that has started changes places with its weights."""
    state = engine.settled()
    var_states = [var_state for var_state in state.var_states if AVERAGE in var_state.arrays]
    for var_state in var_states:
        if var_state.spec.average_dtype != var_state.spec.dtype:
            raise ValueError(
                f"The average of '{var_state.spec.path}' has another dtype, so a swap would round "
                "the weights. Use `with optimizer.averaged_weights():`."
            )
    count = scalars.read(state.shared[ITERATIONS])
    for var_state in var_states:
        started = (
            scalars.read(var_state.counters.variables[counters.AVERAGE_STARTS])[var_state.row]
            < count
        )
        scalars.when(started, functools.partial(_exchange, var_state))


def restart(engine: Engine) -> None:
    """The present weights become their own average."""
    for var_state in engine.settled().var_states:
        if AVERAGE in var_state.arrays:
            average = var_state.arrays[AVERAGE]
            average.assign(tf.cast(tf.convert_to_tensor(var_state.weight), average.dtype))


def _exchange(var_state: VariableState) -> None:
    weights = tf.convert_to_tensor(var_state.weight)
    var_state.weight.assign(tf.convert_to_tensor(var_state.arrays[AVERAGE]))
    var_state.arrays[AVERAGE].assign(weights)


def _forget_parking(engine: Engine, var_states: Sequence[VariableState]) -> None:
    schedule_free.mark(engine.state, var_states, False)
    for var_state in var_states:
        engine.archive.held_arrays.pop(schedule_free.key_of(var_state), None)


def _adopt(var_state: VariableState) -> None:
    stored = tf.convert_to_tensor(var_state.arrays[AVERAGE])
    average = tf.cast(stored, var_state.spec.dtype)
    if stored.dtype != average.dtype and stored.dtype.size <= average.dtype.size:
        # Weights that have never moved would only be rounded by a coarser average of themselves.
        weights, (gap, least) = tf.convert_to_tensor(var_state.weight), _GRIDS[stored.dtype]
        near = tf.abs(average - weights) <= gap * tf.maximum(tf.abs(weights), least)
        opened = storage.open_elements(var_state)
        kept = tf.reduce_all(near) if opened is None else tf.reduce_all(near) | (near & ~opened)
        average = tf.where(kept, weights, average)
    var_state.weight.assign(average)


class Swap:
    """Puts the averages in place, and keeps the weights for `undo`."""

    def __init__(self, engine: Engine) -> None:
        check_enabled(engine)
        if not tf.executing_eagerly():
            raise RuntimeError("`averaged_weights()` must be entered outside any `tf.function`.")
        if is_waiting(engine):
            raise ValueError(
                "The average was loaded, but the optimizer is not built. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        var_states = [
            var_state for var_state in engine.settled().var_states if AVERAGE in var_state.arrays
        ]
        lagging = schedule_free.lagging(engine.state.var_states)
        self._engine, self._parking = (
            engine,
            list(set(lagging) - set(schedule_free.parked(lagging))),
        )
        var_states = list(dict.fromkeys(var_states + lagging))
        self._saved = [(m.variable, tf.convert_to_tensor(m.variable)) for m in var_states]
        engine.swaps.add(self)
        try:
            overwrite(engine, var_states)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        self._engine.swaps.discard(self)
        for variable, weights in self._saved:
            variable.assign(weights)
        _forget_parking(self._engine, self._parking)


@contextlib.contextmanager
def swapped(engine: Engine) -> Iterator[None]:
    swap = Swap(engine)
    try:
        yield
    finally:
        swap.undo()
