"""Euclidean projections onto norm balls."""

from typing import Any

import tensorflow as tf

from tf_optim._base import checks, docstrings

_ARGUMENTS = """
    The norm is that of the whole flattened tensor. Weights inside the ball do not change. Others
    are projected in float64 and rounded towards zero, so that 16-bit weights end inside it too.

    Args:
        radius: The largest norm that is allowed.
    """
_BITS = {tf.float32: tf.int32, tf.float16: tf.int16, tf.bfloat16: tf.int16}


class Ball:
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ is None and cls.__module__.startswith("tf_optim."):
            cls.__doc__ = docstrings.merged(cls.__bases__[0].__doc__, _ARGUMENTS)

    def __init__(self, radius: float = 1.0) -> None:
        self.radius = checks.number("radius", radius, at_least=0)

    def _shrink(self, magnitudes: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        """Projects a point that has no negative element."""
        raise NotImplementedError

    def __call__(self, w: Any) -> tf.Tensor:
        w = tf.convert_to_tensor(w)
        if not w.dtype.is_floating:
            raise ValueError(f"{type(self).__name__} takes floats. Received: {w.dtype.name}")
        magnitudes = tf.abs(tf.cast(w, tf.float64))
        shrunk = self._shrink(magnitudes, tf.constant(self.radius, tf.float64))
        return tf.where(shrunk < magnitudes, tf.sign(w) * _round_down(shrunk, w.dtype), w)

    def get_config(self) -> dict[str, Any]:
        return {"radius": self.radius}


def _round_down(magnitudes: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if dtype == tf.float64:
        return magnitudes

    def from_bits(bits: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.cast(bits, _BITS[dtype]), dtype)

    # In int64, because a GPU does int32 arithmetic on the host.
    bits = tf.cast(tf.bitcast(tf.cast(magnitudes, dtype), _BITS[dtype]), tf.int64)
    # On a GPU, XLA deletes a narrowing cast that a widening one follows. The maximum parts them.
    nearest = tf.cast(from_bits(tf.maximum(bits, 0)), tf.float64)
    return from_bits(bits - tf.cast(nearest > magnitudes, tf.int64))


class L1Ball(Ball):
    """Keeps `sum(abs(w))` within `radius`, by moving all weights equally far towards 0.

    Examples:
        >>> tf_optim.constraints.L1Ball(2.0)([3.0, -2.0, 0.5]).numpy().tolist()
        [1.5, -0.5, 0.0]

    References:
        - Michelot 1986, A Finite Algorithm for Finding the Projection of a Point onto the Canonical
          Simplex of R^n.
    """

    def _shrink(self, magnitudes: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        # Michelot's iteration needs no sort. The threshold rises until it drops no more weights.
        def refine(_: tf.Tensor, threshold: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            kept = tf.cast(magnitudes > threshold, tf.float64)
            return threshold, (tf.reduce_sum(kept * magnitudes) - radius) / tf.reduce_sum(kept)

        zero = tf.zeros_like(radius)
        threshold, _ = tf.while_loop(tf.less, refine, refine(zero, zero))
        return tf.maximum(magnitudes - threshold, 0)


class L2Ball(Ball):
    """Keeps `sqrt(sum(w**2))` within `radius`, by scaling all weights by one factor.

    Examples:
        >>> layer = keras.layers.Dense(4, kernel_constraint=tf_optim.constraints.L2Ball(2.5))
        >>> layer.kernel_constraint([3.0, 4.0]).numpy().tolist()
        [1.5, 2.0]
    """

    def _shrink(self, magnitudes: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        norm = tf.sqrt(tf.reduce_sum(tf.square(magnitudes)))
        return tf.where(norm > radius, magnitudes * (radius / norm), magnitudes)


class LInfBall(Ball):
    """Keeps `max(abs(w))` within `radius`, by clamping each weight.

    Examples:
        >>> tf_optim.constraints.LInfBall(1.0)([3.0, -0.5]).numpy().tolist()
        [1.0, -0.5]
    """

    def _shrink(self, magnitudes: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        return tf.minimum(magnitudes, radius)
