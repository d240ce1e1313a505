"""Turns what the user passes into what a backend takes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.call import SparseRows
from tf_optim._base import scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._state.spec import StateSpec

_NARROW_FLOATS = (tf.float32, tf.float16, tf.bfloat16)
_TRACE = 1e-25  # still a normal float32 after a loss scale and a clip


def prepared(gradient: Any, spec: StateSpec) -> tf.Tensor | SparseRows:
    return _for_backend(_checked(gradient, spec))


def as_tensor(gradient: Any, variable: Any) -> tf.Tensor | tf.IndexedSlices:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.convert_to_tensor(gradient, dtype_hint=variable.dtype)


def _checked(gradient: Any, spec: StateSpec) -> tf.Tensor | tf.IndexedSlices:
    """The gradient as a tensor or rows. Raises if it is known not to fit the variable."""
    if spec.is_complex:
        gradient = _as_pairs(gradient, spec)
    if isinstance(gradient, tf.IndexedSlices):
        return _checked_rows(gradient, spec)
    if not isinstance(gradient, tf.Tensor):
        gradient = tf.convert_to_tensor(gradient, dtype_hint=spec.dtype)
    if not gradient.shape.is_compatible_with(spec.tensor_shape):
        raise ValueError(
            f"Variable '{spec.path}' has shape {spec.shape}, "
            f"but its gradient has shape {gradient.shape}."
        )
    return gradient if gradient.dtype is spec.dtype else _as_float(gradient, spec)


def _as_pairs(gradient: Any, spec: StateSpec) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_as_pairs(gradient.values, spec), gradient.indices)
    dtype = tf.complex64 if spec.dtype == tf.float32 else tf.complex128
    gradient = tf.convert_to_tensor(gradient, dtype_hint=dtype)
    if not gradient.dtype.is_complex:
        raise ValueError(f"'{spec.path}' is complex, but its gradient is {gradient.dtype.name}.")
    return views.as_pairs(gradient)


def _as_float(values: tf.Tensor, spec: StateSpec) -> tf.Tensor:
    if not values.dtype.is_floating:
        raise ValueError(f"The gradient of '{spec.path}' is {values.dtype.name}, not a float.")
    return values if values.dtype in _NARROW_FLOATS else tf.cast(values, spec.compute_dtype)


def _checked_rows(gradient: tf.IndexedSlices, spec: StateSpec) -> tf.IndexedSlices:
    values = tf.convert_to_tensor(gradient.values, dtype_hint=spec.dtype)
    ids = tf.convert_to_tensor(gradient.indices, dtype_hint=tf.int64)
    fits = (
        spec.shape
        and ids.dtype.is_integer
        and values.shape.is_compatible_with((None, *spec.shape[1:]))
        and ids.shape.is_compatible_with(values.shape[:1])
    )
    if not fits:
        raise ValueError(
            f"Variable '{spec.path}' has shape {spec.shape}, but its sparse gradient has "
            f"values of shape {values.shape} and {ids.dtype.name} ids of shape {ids.shape}."
        )
    return tf.IndexedSlices(_as_float(values, spec), ids, gradient.dense_shape)


def _for_backend(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | SparseRows:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    # top_k is a stable sort on every device, so repeated ids are always summed in one order.
    ids = tf.cast(gradient.indices, tf.int64)
    count = ids.shape[0] if ids.shape.rank and ids.shape[0] is not None else tf.size(ids)
    negated, order = tf.math.top_k(-ids, count)
    return SparseRows(gradient.values, -negated, tf.cast(order, tf.int64))


def without_zeros(gradient: Any) -> Any:
    """Puts a trace in place of each 0 in listed rows, so that a rule can tell which they are."""
    values = gradient.values
    values = tf.cast(values, tf.float32) if values.dtype in _NARROW_FLOATS else values
    return gradient._replace(
        values=tf.where(tf.equal(values, 0), tf.cast(_TRACE, values.dtype), values)
    )


def unscaled(gradients: Sequence[Any], variables: Sequence[Any], divisor: Scalar) -> list[Any]:
    """Divides by a loss scale, but not what is a variable's next value."""
    factor = 1 / divisor
    return [
        gradient
        if getattr(variable, "overwrite_with_gradient", False)
        else _scaled(gradient, factor)
        for gradient, variable in zip(gradients, variables, strict=True)
    ]


def _scaled(gradient: Any, factor: Scalar) -> Any:
    """A gradient of any kind, times a number. The product of a 16-bit one is float32."""
    if gradient is None or (isinstance(factor, float) and factor == 1):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    if gradient.dtype in _NARROW_FLOATS:
        gradient = tf.cast(gradient, tf.float32)
    return gradient * tf.cast(scalars.tensor(factor), gradient.dtype)


def all_finite(gradients: Sequence[Any]) -> tf.Tensor:
    """Whether this replica's gradients are finite."""
    values = [
        g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients if g is not None
    ]
    tensors = (tf.convert_to_tensor(each) for each in values)
    reals = (views.as_pairs(each) if each.dtype.is_complex else each for each in tensors)
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in reals])
