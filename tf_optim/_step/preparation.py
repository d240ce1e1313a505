"""What a few steps in a run must do before their passes."""

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._spec.averages import Averaged
from tf_optim._state import ledger, storage
from tf_optim._state.layout import AVERAGE
from tf_optim._step import lag
from tf_optim._step.turn import Turn


def prepare(turn: Turn) -> None:
    if isinstance(turn.options, Averaged):
        _seed_averages(turn)
    if lag.is_lagging(turn.rule):
        for member, gradient in zip(turn.bucket.members, turn.gradients, strict=True):
            # The rule itself moves on from the average, but only where it reaches.
            may_step = gradient is not None or member.layout.accumulates
            if may_step and (member.layout.lazy or member.gate is not None):
                lag.leave_within_step(member, gradient is not None or turn.live[member.row])


def _seed_averages(turn: Turn) -> None:
    """The average of a wrapper starts from the weights before its first update."""
    t = turn.t[ledger.AVERAGE_STARTS]

    def seed() -> None:
        starting = tf.equal(scalars.tensor(t), 1)
        for member in turn.bucket.members:
            average = member.arrays[AVERAGE]
            weights = tf.cast(tf.convert_to_tensor(member.weight), average.dtype)
            storage.write(average, weights, starting[member.row])

    with tf.device(turn.bucket.batch.device):
        scalars.when(scalars.total(scalars.select(scalars.equal(t, 1), 1.0, 0.0)) > 0, seed)
