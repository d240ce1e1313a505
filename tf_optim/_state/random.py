"""The random bits of cc/core/random.h, as 32-bit words held in int64."""

import tensorflow as tf

WEIGHT_STREAM, AVERAGE_STREAM, SLOT_STREAM = 0, 1, 2
GOLDEN = 0x9E3779B9


def word(x: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_and(x, tf.constant(0xFFFFFFFF, tf.int64))


def shift_right(x: tf.Tensor, bits: tf.Tensor | int) -> tf.Tensor:
    return tf.bitwise.right_shift(x, tf.cast(bits, tf.int64))


def shift_left(x: tf.Tensor, bits: tf.Tensor | int) -> tf.Tensor:
    return tf.bitwise.left_shift(x, tf.cast(bits, tf.int64))


def mix(x: tf.Tensor) -> tf.Tensor:
    x = word(tf.bitwise.bitwise_xor(x, shift_right(x, 16)) * 0x85EBCA6B)
    x = word(tf.bitwise.bitwise_xor(x, shift_right(x, 13)) * 0xC2B2AE35)
    return tf.bitwise.bitwise_xor(x, shift_right(x, 16))


def absorb(key: tf.Tensor, value: tf.Tensor | int) -> tf.Tensor:
    return mix(word(key + GOLDEN + value))


def noise(
    seed: int, step: tf.Tensor, variable: tf.Tensor, stream: int, shape: tf.TensorShape
) -> tf.Tensor:
    """One word for each element of an array."""
    key = absorb(mix(tf.constant(seed, tf.int64)), tf.cast(step, tf.int64))
    key = absorb(absorb(key, tf.cast(variable, tf.int64)), stream)
    index = tf.range(shape.num_elements(), dtype=tf.int64)
    return tf.reshape(word(key + word(index) * GOLDEN), shape)
