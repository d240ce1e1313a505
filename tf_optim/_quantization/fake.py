"""8-bit fake quantization with one range per tensor, on TensorFlow's stock op."""

from typing import Any

import tensorflow as tf

from tf_optim._state import quantizer as state

RANGE_DECAY = 0.999


def _range_of(x: tf.Tensor) -> tf.Tensor:
    """[lowest, highest], widened to hold 0."""
    x = tf.stop_gradient(tf.cast(x, tf.float32))
    return tf.stack([tf.minimum(tf.reduce_min(x), 0), tf.maximum(tf.reduce_max(x), 0)])


def to_levels(x: tf.Tensor, bounds: tf.Tensor, active: Any, narrow: bool = False) -> tf.Tensor:
    """Rounds to 256 levels (255 if `narrow`) if `active`, and otherwise returns `x`."""
    wide, (lowest, highest) = tf.cast(x, tf.float32), tf.unstack(bounds, 2)
    # XLA's version of the op divides by the width of an empty range.
    empty = tf.equal(lowest, highest)
    y = tf.quantization.fake_quant_with_min_max_vars(
        wide, lowest, tf.where(empty, 1.0, highest), narrow_range=narrow
    )
    y = tf.where(empty, wide - tf.stop_gradient(wide), y)
    # The op clamps NaN into the range, which would hide a diverged run.
    return tf.where(active & ~tf.math.is_nan(wide), tf.cast(y, x.dtype), x)


def weights(w: tf.Tensor, active: Any) -> tf.Tensor:
    return to_levels(w, _range_of(w), active, narrow=True)


def track(bounds: tf.Tensor, x: tf.Tensor, passes: tf.Tensor) -> tf.Tensor:
    """The zero-debiased running range after training pass number `passes`, over all replicas."""
    rows = state.from_all_replicas(_range_of(x))
    seen = tf.stack([tf.reduce_min(rows[:, 0]), tf.reduce_max(rows[:, 1])])
    rate = (1 - RANGE_DECAY) / (1 - RANGE_DECAY ** tf.cast(passes, tf.float64))
    moved = bounds + (seen - bounds) * tf.cast(rate, tf.float32)
    return tf.where(tf.reduce_all(tf.math.is_finite(rows)), moved, bounds)
