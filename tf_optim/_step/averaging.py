"""Puts the moving average in place of the weights."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._state import ledger, storage
from tf_optim._state.layout import AVERAGE
from tf_optim._state.member import Member
from tf_optim._state.state import ITERATIONS
from tf_optim._step.engine import Engine

# The widest gap between neighbouring values of an average, and the least value with that gap.
_GRIDS = {
    tf.bfloat16: (2.0**-7, 0.0),
    tf.float16: (2.0**-10, 2.0**-14),
    tf.float32: (2.0**-23, 0.0),
}


def check_enabled(engine: Engine) -> None:
    if not engine.recipe.options.use_ema:
        raise ValueError("There is no average to use: create the optimizer with `use_ema=True`.")


def is_waiting(engine: Engine) -> bool:
    """Whether an average was loaded that has no variables to belong to until `build`."""
    return not engine.built and bool(engine.state.shared[ITERATIONS].numpy())


def overwrite(engine: Engine, members: Sequence[Member]) -> None:
    """Leaves alone a variable whose average has not started, and one that is frozen."""
    count, chosen = scalars.read(engine.settled().shared[ITERATIONS]), set(members)
    for bucket in engine.buckets:
        if bucket.members[0].layout.average_dtype is None:
            continue
        entries = {name: scalars.read(v) for name, v in bucket.ledger.variables.items()}
        scale = ledger.decode_scales(
            entries[ledger.LR_SCALES], bucket.overrides.apply("lr_scale", 1.0)
        )
        moves = scalars.unequal(
            bucket.overrides.apply("learning_rate", np.ones(bucket.batch.size)) * scale, 0
        )
        due = tf.logical_and(moves, entries[ledger.AVERAGE_STARTS] < count)
        for member in chosen.intersection(bucket.members):
            scalars.when(due[member.row], lambda member=member: _adopt(member))  # type: ignore[misc]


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
        self._saved = [(m.variable, tf.convert_to_tensor(m.variable)) for m in members]
        try:
            overwrite(engine, members)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        for variable, weights in self._saved:
            variable.assign(weights)


@contextlib.contextmanager
def swapped(engine: Engine) -> Iterator[None]:
    swap = Swap(engine)
    try:
        yield
    finally:
        swap.undo()
