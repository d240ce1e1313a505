"""`accumulate_locally`: each replica sums its own gradients, until an update or a save needs all.

A variable's entry in the MARKS counter says whether each copy of its sum holds a PART or the WHOLE.
Only whole sums are saved or loaded, so files do not depend on the number of replicas.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import ACCUMULATE, SQUARES, Call, Gradient, Settings, SparseRows
from tf_optim._base import replicas, scalars, views
from tf_optim._state import counters
from tf_optim._state.bucket import Bucket
from tf_optim._state.counters import PART, WHOLE
from tf_optim._state.spec import GRADIENT_SUM, LISTED_ROWS, MARKS
from tf_optim._state.variable import VariableState
from tf_optim._step import listed_rows
from tf_optim._step.bucket_step import BucketStep, Sums


def measured(
    steps: Sequence[BucketStep],
    settings: Settings,
    skip_nonfinite: bool,
    measure: Callable[[], Sums],
    updates: Callable[[Sums], Any],
) -> Sums:
    """Does what `measure` does, for gradients that are this replica's own.

    Where the step `updates`, they are added in and the sums exchanged first. The buckets are then
    left with gradients of zeros, so the rest of the step is the same as with no replicas.
    """
    for step in steps:
        _split(step.bucket)
    before = _pooled(measure(), settings) if skip_nonfinite else measure()
    due, given = updates(before), [step.gradients for step in steps]
    present, absent = _by_presence(steps)

    def close() -> None:
        for step in filter(lambda step: step.any_given, steps):
            _accumulate(step, settings)
        _exchange(present)

    with tf.control_dependencies(list(before.values())):
        replicas.when_all(due, close)
    if absent:  # such as those of frozen layers, which should cost nothing
        waiting = [tf.reduce_any(s.live & ~s.given) for s in steps if not s.all_given]
        replicas.when_all(due & tf.reduce_any(waiting), functools.partial(_exchange, absent))

    def emptied() -> Any:
        for step in steps:
            step.gradients = list(map(_zeros_like, step.gradients))
        return [step.gradients for step in steps], list(measure().values())

    def unchanged() -> Any:
        return list(map(list, given)), list(before.values())

    gradients, sums = tf.cond(scalars.tensor(due, tf.bool), emptied, unchanged)
    for step, own in zip(steps, gradients, strict=True):
        step.gradients = own
    return dict(zip(before, sums, strict=True))


def make_whole(buckets: Sequence[Bucket]) -> None:
    """Exchanges whatever is in parts. If anything is, every worker must call this."""
    buckets = [b for b in buckets if b.config.options.sums_locally and views.is_mirrored(_marks(b))]
    if buckets and tf.compat.v1.executing_eagerly_outside_functions():
        replicas.in_new_thread(_make_whole, buckets)


def _make_whole(buckets: Sequence[Bucket]) -> None:
    rows = {bucket: np.flatnonzero(_marks(bucket).numpy() == PART) for bucket in buckets}
    if not any(map(len, rows.values())):
        return

    @tf.autograph.experimental.do_not_convert
    def exchange() -> None:
        var_states = [bucket.local().var_states[row] for bucket in buckets for row in rows[bucket]]
        _exchange([(var_state, False) for var_state in var_states])

    _marks(buckets[0]).distribute_strategy.run(exchange)
    for bucket in buckets:
        bucket.counters.write(counters.MARKS, dict.fromkeys(rows[bucket].tolist(), WHOLE))


def _marks(bucket: Bucket) -> tf.Variable:
    return bucket.counters.variables[counters.MARKS]


def _split(bucket: Bucket) -> None:
    """Turns whole sums into parts: the first replica's is all of it."""
    whole = tf.equal(_marks(bucket), WHOLE)
    is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)

    def split() -> None:
        for var_state in bucket.var_states:
            total = var_state.arrays[GRADIENT_SUM]
            kept = is_first | ~whole[var_state.row]
            total.assign(tf.where(kept, total, tf.zeros([], total.dtype)), read_value=False)
        scalars.assign(_marks(bucket), scalars.select(whole, PART, scalars.read(_marks(bucket))))

    with tf.device(bucket.device):
        scalars.when(tf.reduce_any(whole), split)


def _pooled(own: Sums, settings: Settings) -> Sums:
    """The sums of all the replicas, so that what is not finite on one skips the step on all."""
    pooled = dict(zip(own, replicas.total([*own.values()]), strict=True))
    for step, sums in pooled.items():
        # Parts that might overflow when they are added must not be taken in either.
        bound = settings.micro_steps * tf.sqrt(sums[:, SQUARES : SQUARES + 1] * replicas.count())
        largest = step.bucket.var_states[0].spec.compute_dtype.max
        is_squares = np.arange(sums.shape[1]) == SQUARES
        pooled[step] = scalars.select((bound > largest) & is_squares, np.inf, sums)
    return pooled


def _by_presence(
    steps: Sequence[BucketStep],
) -> tuple[list[tuple[VariableState, bool]], ...]:
    """The variables with a gradient and those without, each with whether that is sparse."""
    pairs = [pair for s in steps for pair in zip(s.bucket.var_states, s.gradients, strict=True)]
    present = [(var_state, isinstance(g, SparseRows)) for var_state, g in pairs if g is not None]
    return present, [(var_state, False) for var_state, g in pairs if g is None]


def _accumulate(step: BucketStep, settings: Settings) -> None:
    unused = [0.0] * len(step.bucket.var_states[0].spec.kernel.coefficients)
    step.apply(Call(settings._replace(action=ACCUMULATE), unused, True, step.post_updated))
    listed_rows.record(step.bucket.var_states, step.gradients, accepted=True, closing=False)


def _zeros_like(gradient: Gradient) -> Gradient:
    if isinstance(gradient, SparseRows):
        return gradient._replace(values=tf.zeros_like(gradient.values))
    return None if gradient is None else tf.zeros_like(gradient)


def _exchange(var_states: Sequence[tuple[VariableState, bool]]) -> None:
    """Gives every copy the whole sum. Of a table, only the rows that any replica uses are sent."""
    totals = [var_state.arrays[GRADIENT_SUM] for var_state, _ in var_states]
    rows = [_rows_in_use(v) if sparse or v.spec.lazy else None for v, sparse in var_states]
    parts = [
        tf.convert_to_tensor(total) if ids is None else tf.gather(total, ids)
        for total, ids in zip(totals, rows, strict=True)
    ]
    sums = replicas.total(parts)
    for (var_state, _), total, ids, whole in zip(var_states, totals, rows, sums, strict=True):
        if ids is None:
            total.assign(whole, read_value=False)
            continue
        total.scatter_update(tf.IndexedSlices(whole, ids))
        if MARKS in var_state.arrays:
            marked = tf.scatter_nd(ids[:, None], tf.ones_like(ids), var_state.spec.shape[:1])
            var_state.arrays[MARKS].assign(tf.cast(marked, tf.uint8), read_value=False)
    listed = [v.arrays[LISTED_ROWS] for v, _ in var_states if LISTED_ROWS in v.arrays]
    counts = replicas.total([tf.cast(variable, tf.float32) for variable in listed])
    for variable, count in zip(listed, counts, strict=True):
        variable.assign(tf.cast(count > 0, tf.uint8), read_value=False)


def _rows_in_use(var_state: VariableState) -> tf.Tensor:
    """On any replica, and in the same order on all."""
    if MARKS in var_state.arrays:
        used = tf.not_equal(var_state.arrays[MARKS], 0)
    else:
        total = tf.convert_to_tensor(var_state.arrays[GRADIENT_SUM])
        used = tf.reduce_any(tf.not_equal(total, 0), list(range(1, total.shape.rank)))
    return tf.unique(tf.distribute.get_replica_context().all_gather(tf.where(used)[:, 0], 0)).y
