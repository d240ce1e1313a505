"""What a few steps in a run must do before their passes."""

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._config.averages import Averaged
from tf_optim._state import counters, storage
from tf_optim._state.spec import AVERAGE
from tf_optim._step import schedule_free
from tf_optim._step.bucket_step import BucketStep


def prepare(bucket_step: BucketStep) -> None:
    if isinstance(bucket_step.options, Averaged):
        _seed_averages(bucket_step)
    if schedule_free.is_lagging(bucket_step.rule):
        for var_state, gradient in zip(
            bucket_step.bucket.var_states, bucket_step.gradients, strict=True
        ):
            # The rule itself moves on from the average, but only where it reaches.
            may_step = gradient is not None or var_state.spec.accumulates
            if may_step and (var_state.spec.lazy or var_state.gate is not None):
                schedule_free.leave_within_step(
                    var_state, gradient is not None or bucket_step.live[var_state.row]
                )


def _seed_averages(bucket_step: BucketStep) -> None:
    """The average of a wrapper starts from the weights before its first update."""
    t = bucket_step.t[counters.AVERAGE_STARTS]

    def seed() -> None:
        starting = tf.equal(scalars.tensor(t), 1)
        for var_state in bucket_step.bucket.var_states:
            average = var_state.arrays[AVERAGE]
            weights = tf.cast(tf.convert_to_tensor(var_state.weight), average.dtype)
            storage.write(average, weights, starting[var_state.row])

    with tf.device(bucket_step.bucket.batch.device):
        scalars.when(scalars.total(scalars.select(scalars.equal(t, 1), 1.0, 0.0)) > 0, seed)
