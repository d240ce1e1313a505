"""The stored formats of cc/core/codecs.h, which explains them. `noise` rounds stochastically."""

import tensorflow as tf

from tf_optim._state.geometry import GROUP, Geometry
from tf_optim._state.random import shift_left, shift_right

_SIGN = 0x80000000
INFINITY = 0x7F800000
_FINEST_SHIFT, _COARSEST_SHIFT = 2, 5
_LARGEST_MINIFLOAT = 0x7F60


def sign_and_magnitude(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The sign bit and the other 31 bits of float32 values, as int64."""
    bits = tf.cast(tf.bitcast(tf.cast(x, tf.float32), tf.uint32), tf.int64)
    return bits // _SIGN, bits % _SIGN


def from_bits(sign: tf.Tensor | int, magnitude: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.cast(magnitude + sign * _SIGN, tf.uint32), tf.float32)


def _round_to_bfloat16(x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """The 16 bits, as int64."""
    sign, magnitude = sign_and_magnitude(x)
    return shift_right(sign * _SIGN + magnitude + shift_right(noise, 16), 16) % 0x10000


def encode_bfloat16_slot(x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.cast(_round_to_bfloat16(x, noise), tf.uint16), tf.bfloat16)


def encode_bfloat16(x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    _, magnitude = sign_and_magnitude(x)
    return encode_bfloat16_slot(x, noise * tf.cast(magnitude < 0x7F7F0000, tf.int64))


def encode_float16(x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    smallest_normal, rebias, infinity = 113 << 23, 112 << 23, 0x7C00
    sign, magnitude = sign_and_magnitude(x)
    _, lifted = sign_and_magnitude(from_bits(0, magnitude) + 2.0**-14)
    aligned = tf.where(magnitude < smallest_normal, lifted - smallest_normal, magnitude - rebias)
    finite = tf.minimum(shift_right(aligned + shift_right(noise, 19), 13), infinity - 1)
    special = infinity + 0x200 * tf.cast(magnitude > INFINITY, tf.int64)
    code = tf.where(magnitude < INFINITY, finite, special)
    return tf.bitcast(tf.cast(code + sign * 0x8000, tf.uint16), tf.float16)


def _widen(x: tf.Tensor, columns: int) -> tf.Tensor:
    """Pads with zeros. tf.pad has no GPU kernel for int64."""
    missing = columns - x.shape[1]
    return tf.concat([x, tf.zeros([x.shape[0], missing], x.dtype)], 1) if missing else x


def to_groups(x: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """Rearranges a variable's elements as [groups, width], padded with zeros."""
    m, width = geometry, min(geometry.run, GROUP)
    x = _widen(tf.reshape(x, [m.rows, m.cols]), m.runs * m.run)
    x = _widen(tf.reshape(x, [m.rows * m.runs, m.run]), m.groups_per_run * width)
    return tf.reshape(x, [m.groups, width])


def from_groups(x: tf.Tensor, geometry: Geometry, shape: tf.TensorShape) -> tf.Tensor:
    m = geometry
    x = tf.reshape(x, [m.rows * m.runs, -1])[:, : m.run]
    return tf.reshape(tf.reshape(x, [m.rows, -1])[:, : m.cols], shape)


def decode_int8(codes: tf.Tensor, ranges: tf.Tensor, signed: bool, geometry: Geometry) -> tf.Tensor:
    packed = tf.cast(ranges, tf.int64)[:, None]
    base, shift = packed // 4, packed % 4 + _FINEST_SHIFT
    code = to_groups(tf.cast(codes, tf.int64), geometry)
    sign, code = (code // 128, code % 128) if signed else (0, code)
    magnitude = shift_left(code + base, shift + 16) * tf.minimum(code, 1)
    return from_groups(from_bits(sign, magnitude), geometry, codes.shape)


def encode_int8(
    x: tf.Tensor, noise: tf.Tensor, signed: bool, geometry: Geometry
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the codes and the ranges."""
    levels = 127 if signed else 255
    bits = to_groups(_round_to_bfloat16(x, noise), geometry)
    sign, magnitude = bits // 0x8000, bits % 0x8000
    nonzero = tf.minimum(magnitude, 1)
    # A GPU has an int64 kernel for Max, but none for Min.
    lowest = -tf.reduce_max((nonzero - 1) * _SIGN - magnitude, 1, keepdims=True) % _SIGN
    magnitude = tf.minimum(magnitude, _LARGEST_MINIFLOAT)
    highest = tf.reduce_max(magnitude, 1, keepdims=True)

    def base_at(shift: tf.Tensor | int) -> tf.Tensor:
        return -shift_right(-highest, shift) - levels

    shift = _FINEST_SHIFT + tf.add_n(
        [
            tf.cast(base_at(finer) >= shift_right(lowest, finer), tf.int64)
            for finer in range(_FINEST_SHIFT, _COARSEST_SHIFT)
        ]
    )
    base = tf.maximum(base_at(shift), 0)
    noisy = magnitude + shift_right(to_groups(noise, geometry) % 0x10000, 16 - shift)
    code = shift_right(noisy, shift) - base
    code = tf.maximum(code, 0) + sign * 128 if signed else tf.maximum(code, nonzero)
    ranges = tf.cast(base * 4 + shift - _FINEST_SHIFT, tf.int16)[:, 0]
    return tf.cast(from_groups(code, geometry, x.shape), tf.uint8), ranges
