"""Puts the moving average in place of the weights."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_optim._backends.call import Member
from tf_optim._state.layout import AVERAGE
from tf_optim._step.engine import Engine
from tf_optim._step.state import ITERATIONS


def check_enabled(engine: Engine) -> None:
    if not engine.options.use_ema:
        raise ValueError("There is no average to use: create the optimizer with `use_ema=True`.")


def is_waiting(engine: Engine) -> bool:
    """Whether an average was loaded that has no variables to belong to until `build`."""
    return not engine.built and bool(engine.scalars[ITERATIONS].numpy())


def overwrite(engine: Engine, members: Sequence[Member]) -> None:
    """Changes nothing before the first update, when there is no average yet."""

    def assign() -> None:
        for member in members:
            if AVERAGE in member.arrays:
                average = tf.convert_to_tensor(member.arrays[AVERAGE])
                member.weight.assign(tf.cast(average, member.layout.dtype))

    tf.cond(tf.convert_to_tensor(engine.scalars[ITERATIONS]) > 0, assign, lambda: None)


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
        members = [member for member in engine.members if AVERAGE in member.arrays]
        self._saved = [(member.weight, tf.convert_to_tensor(member.weight)) for member in members]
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
