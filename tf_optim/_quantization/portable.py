"""The rounding of cc/core/quantize.h, which explains it, in stock ops."""

import tensorflow as tf

from tf_optim._config.formats import QuantizeSpec
from tf_optim._quantization.grid import BIAS, FRACTION_BITS, Grid, grid_of
from tf_optim._state import codecs, random
from tf_optim._state.random import shift_left, shift_right


def quantize(
    x: tf.Tensor, spec: QuantizeSpec, emax: tf.Tensor, count: tf.Tensor, key: int
) -> tf.Tensor:
    """`x` is float32 or bfloat16."""
    grid, dropped = grid_of(spec, emax), FRACTION_BITS - spec.fbits
    sign, magnitude = codecs.sign_and_magnitude(x)
    offset = (
        shift_right(_noise(x, count, key), 32 - dropped) if spec.stochastic else 2**dropped // 2
    )
    rounded = tf.minimum(
        shift_left(shift_right(magnitude + offset, dropped), dropped), grid.largest
    )
    y = codecs.from_bits(sign, _round_subnormal(rounded, grid) if spec.denorm else rounded)
    y = tf.cast(tf.where(rounded < grid.smallest, 0.0, y), x.dtype)
    return tf.where(magnitude > codecs.INFINITY, x, y)


def _noise(x: tf.Tensor, count: tf.Tensor, key: int) -> tf.Tensor:
    first = random.absorb(random.mix(tf.constant(key, tf.int64)), count)
    index = random.word(tf.range(tf.size(x, tf.int64)))
    return tf.reshape(random.mix(random.word(first + index * random.GOLDEN)), tf.shape(x, tf.int64))


def _round_subnormal(magnitude: tf.Tensor, grid: Grid) -> tf.Tensor:
    shift = grid.bottom + (BIAS + FRACTION_BITS) - shift_right(magnitude, FRACTION_BITS)
    shift = tf.minimum(tf.maximum(shift, 0), FRACTION_BITS)
    one = tf.constant(1, tf.int64)
    significand = tf.bitwise.bitwise_or(magnitude, one * 2**FRACTION_BITS)
    odd = tf.bitwise.bitwise_and(shift_right(significand, shift), one)
    half = shift_right(shift_left(one, shift) - 1 + odd, 1)
    return shift_left(shift_right(magnitude + half, shift), shift)
