"""Turns what the user passes into what a backend takes."""

from typing import Any

import tensorflow as tf

from tf_optim._backends.call import SparseRows
from tf_optim._state.layout import Layout

_NARROW_FLOATS = (tf.float32, tf.float16, tf.bfloat16)


def checked(gradient: Any, layout: Layout) -> tf.Tensor | tf.IndexedSlices:
    """The gradient as a tensor or rows. Raises if it is known not to fit the variable."""
    if isinstance(gradient, tf.IndexedSlices):
        return _checked_rows(gradient, layout)
    if not isinstance(gradient, tf.Tensor):
        gradient = tf.convert_to_tensor(gradient, dtype_hint=layout.dtype)
    if not gradient.shape.is_compatible_with(layout.tensor_shape):
        raise ValueError(
            f"Variable '{layout.path}' has shape {layout.shape}, "
            f"but its gradient has shape {gradient.shape}."
        )
    return gradient if gradient.dtype is layout.dtype else _as_float(gradient, layout)


def _as_float(values: tf.Tensor, layout: Layout) -> tf.Tensor:
    if not values.dtype.is_floating:
        raise ValueError(f"The gradient of '{layout.path}' is {values.dtype.name}, not a float.")
    return values if values.dtype in _NARROW_FLOATS else tf.cast(values, layout.compute_dtype)


def _checked_rows(gradient: tf.IndexedSlices, layout: Layout) -> tf.IndexedSlices:
    values = tf.convert_to_tensor(gradient.values, dtype_hint=layout.dtype)
    ids = tf.convert_to_tensor(gradient.indices, dtype_hint=tf.int64)
    fits = (
        layout.shape
        and ids.dtype.is_integer
        and values.shape.is_compatible_with((None, *layout.shape[1:]))
        and ids.shape.is_compatible_with(values.shape[:1])
    )
    if not fits:
        raise ValueError(
            f"Variable '{layout.path}' has shape {layout.shape}, but its sparse gradient has "
            f"values of shape {values.shape} and {ids.dtype.name} ids of shape {ids.shape}."
        )
    return tf.IndexedSlices(_as_float(values, layout), ids, gradient.dense_shape)


def for_backend(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | SparseRows:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    # top_k is a stable sort on every device, so repeated ids are always summed in one order.
    ids = tf.cast(gradient.indices, tf.int64)
    count = ids.shape[0] if ids.shape.rank and ids.shape[0] is not None else tf.size(ids)
    negated, order = tf.math.top_k(-ids, count)
    return SparseRows(gradient.values, -negated, tf.cast(order, tf.int64))
