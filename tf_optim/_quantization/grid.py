"""The range of a format at a given top exponent, as in `FloatGrid` of cc/core/quantize.h."""

from typing import NamedTuple

import tensorflow as tf

from tf_optim._config.formats import QuantizeSpec

BIAS, FRACTION_BITS = 127, 23


class Grid(NamedTuple):
    """All are int64 scalars."""

    top: tf.Tensor  # the exponent of the largest value
    bottom: tf.Tensor  # and of the smallest
    largest: tf.Tensor  # as float32 bits
    smallest: tf.Tensor


def grid_of(spec: QuantizeSpec, emax: tf.Tensor) -> Grid:
    binades = min(2**spec.ebits - 1, 254)
    top = tf.minimum(tf.maximum(emax, binades - BIAS), BIAS)
    bottom = tf.maximum(top - (binades - 1 + spec.fbits * spec.denorm), -125)
    largest = (top + BIAS + 1) * 2**FRACTION_BITS - 2 ** (FRACTION_BITS - spec.fbits)
    return Grid(top, bottom, largest, (bottom + BIAS) * 2**FRACTION_BITS)
