"""Turns what the user passes into what a backend takes."""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import Gradient, SparseRows
from tf_optim._base import replicas, scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._config.options import Options
from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import StateSpec
from tf_optim._state.state import OptimizerState

_NARROW_FLOATS = (tf.float32, tf.float16, tf.bfloat16)


class BucketGradients(NamedTuple):
    """A variable that was not passed to the step is frozen: none of its state moves."""

    values: list[Gradient]  # None also for a variable that was passed without a gradient
    passed: Any = True  # or a boolean array

    @classmethod
    def of(cls, values: list[Gradient], passed: np.ndarray) -> "BucketGradients":
        return cls(values, True if passed.all() else passed)


def summed(
    state: OptimizerState, options: Options, gradients: Sequence[Any], variables: Sequence[Any]
) -> list[Any]:
    """The gradients of all replicas together, except those that are accumulated locally."""
    anchor = state.var_states[0].variable
    replicas.check_context(anchor)
    if replicas.count() == 1:
        return list(gradients)
    given = [k for k, gradient in enumerate(gradients) if gradient is not None]
    largest = {k: state.of(variables[k]).spec.takes_gradient for k in given}
    if options.sums_locally:
        if not views.is_mirrored(anchor):
            raise ValueError(
                "`accumulate_locally=True` needs a copy of the variables on each replica, which "
                f"{type(tf.distribute.get_strategy()).__name__} does not keep."
            )
        largest = {k: True for k in largest if largest[k]}
    tensors = [_as_tensor(gradients[k], variables[k]) for k in largest]
    totals = dict(zip(largest, replicas.combine(tensors, [*largest.values()]), strict=True))
    return [totals.get(k, gradient) for k, gradient in enumerate(gradients)]


def by_bucket(
    state: OptimizerState, options: Options, gradients: Sequence[Any], variables: Sequence[Any]
) -> tuple[list[BucketGradients], list[StateSpec]]:
    """The checked gradients, and the variables that were passed without one."""
    sources = [source for bucket in state.buckets for source in bucket.sources]
    if len(sources) == len(variables) and all(map(operator.is_, sources, variables)):
        ends = itertools.accumulate((bucket.size for bucket in state.buckets), initial=0)
        parts = [list(gradients[start:end]) for start, end in itertools.pairwise(ends)]
        if all(map(Bucket.fits_exactly, state.buckets, parts)):
            return list(map(BucketGradients, parts)), []
    var_states = list(map(state.of, variables))
    refuse_repeats([var_state.spec.index for var_state in var_states], variables)
    values: list[list[Any]] = [[None] * bucket.size for bucket in state.buckets]
    passed, missing = [np.zeros(bucket.size, bool) for bucket in state.buckets], []
    for var_state, gradient in zip(var_states, gradients, strict=True):
        number, row, spec = var_state.counters.number, var_state.row, var_state.spec
        passed[number][row] = True
        if gradient is not None:
            values[number][row] = prepared(gradient, spec)
        elif options.zero_grads and not spec.takes_gradient:
            values[number][row] = tf.zeros(spec.shape, spec.dtype)
        else:
            missing.append(spec)
    if len(missing) == len(variables):
        raise ValueError(f"No gradients provided for any variable: {[x.path for x in missing]}.")
    return list(map(BucketGradients.of, values, passed)), missing


def refuse_repeats(keys: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(set(keys)) != len(keys):
        repeated = variables[keys.index(collections.Counter(keys).most_common(1)[0][0])]
        raise ValueError(f"Variable '{views.path_of(repeated)}' is listed twice.")


def prepared(gradient: Any, spec: StateSpec) -> tf.Tensor | SparseRows:
    return _for_backend(_checked(gradient, spec))


def _as_tensor(gradient: Any, variable: Any) -> tf.Tensor | tf.IndexedSlices:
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
