"""Puts the moving average, or a schedule-free rule's own, in place of the weights."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._spec.averages import Averaged
from tf_optim._state import ledger, storage
from tf_optim._state.layout import AVERAGE
from tf_optim._state.member import Member
from tf_optim._state.state import ITERATIONS
from tf_optim._step import lag
from tf_optim._step.buckets import Bucket
from tf_optim._step.engine import Engine

# The widest gap between neighbouring values of an average, and the least value with that gap.
_GRIDS = {
    tf.bfloat16: (2.0**-7, 0.0),
    tf.float16: (2.0**-10, 2.0**-14),
    tf.float32: (2.0**-23, 0.0),
}


def is_enabled(engine: Engine) -> bool:
    rules = (recipe.rule for recipe in engine.rulebook.recipes)
    return engine.recipe.options.use_ema or any(map(lag.is_lagging, rules))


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
    stored = scalars.read(bucket.ledger.variables[ledger.LR_SCALES])
    scale = ledger.decode_scales(stored, bucket.overrides.apply("lr_scale", 1.0))
    rate = bucket.overrides.apply("learning_rate", np.ones(bucket.batch.size))
    return scalars.unequal(rate * scale, 0)


def _lagging_and_moving(engine: Engine, members: Iterable[Member]) -> list[Member]:
    chosen, found = set(lag.lagging(members)), []
    for bucket in engine.buckets:
        if not chosen.isdisjoint(bucket.members):
            moves = np.asarray(_moves(bucket))
            found += [member for member in bucket.members if member in chosen and moves[member.row]]
    return found


def overwrite(engine: Engine, members: Sequence[Member]) -> None:
    """Leaves alone a variable whose average has not started, and one that is frozen."""
    count, chosen = scalars.read(engine.settled().shared[ITERATIONS]), set(members)
    if tf.executing_eagerly():
        _park(engine, members)
    for bucket in engine.buckets:
        own = chosen.intersection(bucket.members)
        if own and bucket.members[0].layout.average_dtype is not None:
            starts = scalars.read(bucket.ledger.variables[ledger.AVERAGE_STARTS])
            due = tf.logical_and(_moves(bucket), starts < count)
            for member in own:
                scalars.when(due[member.row], functools.partial(_adopt, member))
        elif not tf.executing_eagerly():
            for member in lag.lagging(own):
                lag.park_within_graph(member, _moves(bucket)[member.row])


def _park(engine: Engine, members: Sequence[Member]) -> None:
    parking = _lagging_and_moving(engine, set(members).difference(lag.parked(members)))
    for member in parking:
        engine.archive.held_arrays[lag.key_of(member)] = tf.convert_to_tensor(member.weight)
        if AVERAGE not in member.arrays:
            lag.to_average(member)
    lag.mark(engine.state, parking, True)


def resume(engine: Engine, members: Sequence[Member]) -> None:
    """Takes parked variables back to where training left them, unless they were since changed."""
    leaving, held = _lagging_and_moving(engine, lag.parked(members)), engine.archive.held_arrays
    if not leaving:
        return
    present = {member: tf.convert_to_tensor(member.weight) for member in leaving}
    kept = {m: tf.cast(held.get(lag.key_of(m), present[m]), m.layout.dtype) for m in leaving}
    # Parking the kept weights again shows which elements are still as they were left.
    for member in leaving:
        member.weight.assign(kept[member])
    lag.mark(engine.state, leaving, False)
    overwrite(engine, leaving)
    for member in leaving:
        untouched = tf.equal(member.weight, present[member])
        member.weight.assign(present[member])
        lag.to_training_point(member)
        storage.write(member.weight, kept[member], untouched)
    _forget_parking(engine, leaving)


def exchange(engine: Engine) -> None:
    """Each average that has started changes places with its weights."""
    state = engine.settled()
    members = [member for member in state.members if AVERAGE in member.arrays]
    for member in members:
        if member.layout.average_dtype != member.layout.dtype:
            raise ValueError(
                f"The average of '{member.layout.path}' has another dtype, so a swap would round "
                "the weights. Use `with optimizer.averaged_weights():`."
            )
    count = scalars.read(state.shared[ITERATIONS])
    for member in members:
        started = scalars.read(member.ledger.variables[ledger.AVERAGE_STARTS])[member.row] < count
        scalars.when(started, functools.partial(_exchange, member))


def restart(engine: Engine) -> None:
    """The present weights become their own average."""
    for member in engine.settled().members:
        if AVERAGE in member.arrays:
            average = member.arrays[AVERAGE]
            average.assign(tf.cast(tf.convert_to_tensor(member.weight), average.dtype))


def _exchange(member: Member) -> None:
    weights = tf.convert_to_tensor(member.weight)
    member.weight.assign(tf.convert_to_tensor(member.arrays[AVERAGE]))
    member.arrays[AVERAGE].assign(weights)


def _forget_parking(engine: Engine, members: Sequence[Member]) -> None:
    lag.mark(engine.state, members, False)
    for member in members:
        engine.archive.held_arrays.pop(lag.key_of(member), None)


def _adopt(member: Member) -> None:
    stored = tf.convert_to_tensor(member.arrays[AVERAGE])
    average = tf.cast(stored, member.layout.dtype)
    if stored.dtype != average.dtype and stored.dtype.size <= average.dtype.size:
        # Weights that have never moved would only be rounded by a coarser average of themselves.
        weights, (gap, least) = tf.convert_to_tensor(member.weight), _GRIDS[stored.dtype]
        near = tf.abs(average - weights) <= gap * tf.maximum(tf.abs(weights), least)
        opened = storage.open_elements(member)
        kept = tf.reduce_all(near) if opened is None else tf.reduce_all(near) | (near & ~opened)
        average = tf.where(kept, weights, average)
    member.weight.assign(average)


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
        members = [member for member in engine.settled().members if AVERAGE in member.arrays]
        lagging = lag.lagging(engine.state.members)
        self._engine, self._parking = engine, list(set(lagging) - set(lag.parked(lagging)))
        members = list(dict.fromkeys(members + lagging))
        self._saved = [(m.variable, tf.convert_to_tensor(m.variable)) for m in members]
        engine.swaps.add(self)
        try:
            overwrite(engine, members)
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
