"""What one place of use remembers, packed into one int64 variable."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, views
from tf_optim._config.formats import QuantizeSpec

LOWEST_EXPONENT, HIGHEST_EXPONENT = -127, 128


class State(NamedTuple):
    """Checkpoints hold these in this order."""

    calls: Any
    emax: Any
    interval: Any = 1  # between measurements
    tally: Any = 0  # measurements at this interval
    lowest: Any = HIGHEST_EXPONENT  # the extreme exponents of the measured maxima, for the log
    highest: Any = LOWEST_EXPONENT


SHAPE = (len(State._fields),)


def initial(spec: QuantizeSpec) -> np.ndarray:
    return np.array(State(0, spec.emax), np.int64)


def started(packed: tf.Tensor, spec: QuantizeSpec) -> tf.Tensor:
    """All zeros, which no real state is, stand for the first one."""
    return tf.where(tf.equal(packed[State._fields.index("interval")], 0), initial(spec), packed)


def unpack(packed: tf.Tensor) -> State:
    # tf.unstack would bring int64 values from a GPU to the host.
    return State(*(packed[k] for k in range(SHAPE[0])))


def read(variable: Any) -> tf.Tensor:
    """The running replica's value of a Keras or TensorFlow variable."""
    return tf.convert_to_tensor(views.local(views.unwrap(variable)))


def write(variable: Any, value: tf.Tensor) -> None:
    """Assigns to the running replica's copy. Every replica must assign the same value."""
    held = views.unwrap(variable)
    if replicas.in_replica() and isinstance(held, tf.Variable):
        views.local(held).assign(value)
    else:
        variable.assign(value)  # which Keras 3 defers in a stateless call


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def from_all_replicas(row: tf.Tensor) -> tf.Tensor:
    """Stacks each replica's `row`."""
    if replica_count() == 1:
        return row[None]
    return tf.distribute.get_replica_context().all_gather(row[None], 0)
