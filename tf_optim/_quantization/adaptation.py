"""When a range is measured, and what it then becomes.

The two halves of a measurement are functions that all places of use share. Each is a hundred small
ops, which would otherwise be traced again for every tensor of a model.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_optim._config.formats import QuantizeSpec
from tf_optim._quantization import log, statistics
from tf_optim._quantization.grid import grid_of
from tf_optim._state import quantizer as state
from tf_optim._state.quantizer import State

_MEASUREMENTS_PER_INTERVAL = 4


def measure_if_due(x: tf.Tensor, spec: QuantizeSpec, now: State, name: str, pooled: bool) -> State:
    """`pooled` measures the `x` of all replicas together."""
    due, update = tf.equal(now.calls % now.interval, 0), _updater(spec, log.open_log(spec.logfile))
    packed = tf.stack(now)

    def totals() -> tf.Tensor:
        return _totaller(spec)(tf.reshape(tf.cast(x, tf.float32), [-1]), now.emax)

    rows = None
    if pooled and state.replica_count() > 1:
        # Replicas cannot meet inside a branch, so they exchange these few numbers on each call.
        own = tf.cond(due, totals, lambda: tf.zeros(statistics.TOTAL_COUNT, tf.float64))
        rows = state.from_all_replicas(own)

    def measure() -> tf.Tensor:
        return update(packed, totals()[None] if rows is None else rows, tf.constant(name))

    return state.unpack(tf.cond(due, measure, lambda: packed))


@functools.cache
def _totaller(spec: QuantizeSpec) -> Callable[..., tf.Tensor]:
    def totals(x: tf.Tensor, emax: tf.Tensor) -> tf.Tensor:
        if not (spec.mode or spec.logfile):
            x = statistics.peak(x)[None]
        return statistics.totals(x, grid_of(spec, emax))

    signature = [tf.TensorSpec([None], tf.float32), tf.TensorSpec([], tf.int64)]
    return tf.function(totals, input_signature=signature, autograph=False)


@functools.cache
def _updater(spec: QuantizeSpec, path: str | None) -> Callable[..., tf.Tensor]:
    def update(packed: tf.Tensor, rows: tf.Tensor, name: tf.Tensor) -> tf.Tensor:
        seen = statistics.summarize(rows)
        new = _adapt(spec, _reschedule(spec, state.unpack(packed)), seen)
        if path:
            log.append(path, seen, grid_of(spec, new.emax), new, name)
        return tf.stack(new)

    return tf.function(update, autograph=False)


def _reschedule(spec: QuantizeSpec, now: State) -> State:
    growing = 2 * now.interval <= spec.frequency
    doubling = growing & (tf.equal(now.tally, _MEASUREMENTS_PER_INTERVAL))
    return now._replace(
        interval=tf.where(doubling, 2 * now.interval, now.interval),
        tally=tf.where(doubling, tf.ones_like(now.tally), now.tally + tf.cast(growing, tf.int64)),
    )


def _adapt(spec: QuantizeSpec, now: State, seen: statistics.Statistics) -> State:
    covered = seen.mean + spec.stdv_mul * seen.deviation if spec.mode else seen.largest
    wanted = grid_of(spec, statistics.exponent(covered) + spec.bias_pad).top
    informative = (seen.largest > 0) & (seen.largest < math.inf)
    exponent = statistics.exponent(seen.largest)
    return now._replace(
        emax=tf.where(informative, wanted, now.emax),
        lowest=tf.minimum(now.lowest, exponent),
        highest=tf.maximum(now.highest, exponent),
    )
