"""What a measurement finds in a tensor. Measurements are rare, so they use stock ops in float64."""

import math
from typing import NamedTuple

import tensorflow as tf

from tf_optim._quantization.grid import Grid
from tf_optim._state import codecs
from tf_optim._state.quantizer import HIGHEST_EXPONENT, LOWEST_EXPONENT

_SMALLEST_NORMAL = 0x00800000
TOTAL_COUNT = 6


class Statistics(NamedTuple):
    """Of the magnitudes, with NaN as infinity."""

    largest: tf.Tensor
    mean: tf.Tensor
    deviation: tf.Tensor
    saturated: tf.Tensor  # percentages
    flushed: tf.Tensor


def _value(bits: tf.Tensor) -> tf.Tensor:
    return tf.cast(codecs.from_bits(0, bits), tf.float64)


def peak(x: tf.Tensor) -> tf.Tensor:
    """The largest magnitude, or NaN. It stands for `x` where nothing else is asked."""
    largest = tf.maximum(tf.maximum(tf.reduce_max(x), -tf.reduce_min(x)), 0)
    return tf.where(tf.reduce_any(tf.math.is_nan(x)), math.nan, largest)


def totals(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """The largest magnitude, and then sums, so that replicas can pool them."""
    _, bits = codecs.sign_and_magnitude(x)
    a = _value(tf.minimum(bits, codecs.INFINITY) * tf.cast(bits >= _SMALLEST_NORMAL, tf.int64))
    flushed = (a > 0) & (a < 0.75 * _value(grid.smallest))
    sums = [tf.ones_like(a), a, a * a, bits >= grid.largest, flushed]
    largest = tf.maximum(tf.reduce_max(a), 0)
    return tf.stack([largest, *(tf.reduce_sum(tf.cast(term, tf.float64)) for term in sums)])


def summarize(rows: tf.Tensor) -> Statistics:
    """`rows` holds the `totals` of each replica."""
    size, *sums = tf.unstack(tf.reduce_sum(rows[:, 1:], 0), TOTAL_COUNT - 1)
    mean, square, saturated, flushed = (total / tf.maximum(size, 1) for total in sums)
    deviation = tf.where(mean < math.inf, tf.sqrt(tf.maximum(square - mean * mean, 0)), mean)
    return Statistics(tf.reduce_max(rows[:, 0]), mean, deviation, 100 * saturated, 100 * flushed)


def exponent(value: tf.Tensor) -> tf.Tensor:
    """floor(log2(value)) of a float64, within the range of float32."""
    bits = tf.bitcast(tf.abs(value), tf.int64)
    return tf.minimum(tf.maximum(bits // 2**52 - 1023, LOWEST_EXPONENT), HIGHEST_EXPONENT)
