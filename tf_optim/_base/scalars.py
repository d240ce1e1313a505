"""The scalars of a step: float64 tensors, or Python and NumPy numbers where they are constants.

These helpers fold constants, so that a setting that is off adds no op to the step.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, views

# A float, an array with one float per variable, or a float64 tensor of either shape.
Scalar: TypeAlias = Any


def is_schedule(value: object) -> bool:
    """Recognises the schedules of both Keras packages without importing either."""
    return any(cls.__name__ == "LearningRateSchedule" for cls in type(value).__mro__)


def read(value: Any) -> Scalar:
    """The current value of a number, tensor, variable or function without arguments."""
    if views.is_variable(value):
        value = tf.convert_to_tensor(views.local(views.unwrap(value)))
    elif callable(value):
        return read(value())
    if checks.is_number(value):
        return float(value)
    return tf.cast(value, tf.float64)


def tensor(value: Scalar, dtype: tf.DType = tf.float64) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    if not tf.executing_eagerly():
        return tf.constant(value, dtype)
    array = np.asarray(value, dtype.as_numpy_dtype)
    return _constant(array.tobytes(), array.dtype, array.shape)


@functools.lru_cache(256)
def _constant(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> tf.Tensor:
    """A tensor keeps the copy that a GPU got of it. A new copy would make the host wait."""
    return tf.constant(np.frombuffer(data, dtype).reshape(shape))


def _any_tensor(*values: Any) -> bool:
    return any(isinstance(value, tf.Tensor) for value in values)


def select(condition: Any, if_true: Scalar, if_false: Scalar) -> Scalar:
    """`where` that stays in Python for as long as it can."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    if not _any_tensor(condition, if_true, if_false):
        return np.where(condition, if_true, if_false)
    return tf.where(tensor(condition, tf.bool), tensor(if_true), tensor(if_false))


def both(first: Any, second: Any) -> Any:
    """`and` of bools, boolean arrays and boolean tensors."""
    for known, other in ((first, second), (second, first)):
        if isinstance(known, bool | np.bool_):
            return (bool(other) if isinstance(other, np.bool_) else other) if known else False
    return tf.logical_and(first, second) if _any_tensor(first, second) else first & second


def negated(condition: Any) -> Any:
    return ~condition if isinstance(condition, tf.Tensor | np.ndarray) else not condition


def either(first: Any, second: Any) -> Any:
    return negated(both(negated(first), negated(second)))


def equal(first: Scalar, second: Scalar) -> Any:
    """In a TensorFlow 1 graph, `==` and `!=` on a tensor compare identities, not values."""
    return (
        tf.equal(tensor(first), tensor(second)) if _any_tensor(first, second) else first == second
    )


def unequal(first: Scalar, second: Scalar) -> Any:
    if _any_tensor(first, second):
        return tf.not_equal(tensor(first), tensor(second))
    return first != second


def is_zero(value: Any) -> bool:
    """Whether `value` is known to be 0."""
    return checks.is_number(value) and value == 0


def when(condition: Any, work: Callable[[], None]) -> None:
    """`if`, for a bool or a boolean tensor."""
    if isinstance(condition, tf.Tensor):
        tf.cond(condition, work, lambda: None)
    elif condition:
        work()


def as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def maximum(first: Scalar, second: Scalar) -> Scalar:
    if _any_tensor(first, second):
        return tf.maximum(tensor(first), tensor(second))
    return np.maximum(first, second)


def minimum(first: Scalar, second: Scalar) -> Scalar:
    if _any_tensor(first, second):
        return tf.minimum(tensor(first), tensor(second))
    return np.minimum(first, second)


def is_finite(value: Scalar) -> Any:
    return tf.math.is_finite(value) if _any_tensor(value) else np.isfinite(value)


def total(values: Scalar) -> Scalar:
    """The sum over the variables, which are the first axis."""
    return tf.reduce_sum(values, 0) if _any_tensor(values) else np.sum(values, 0)


def assign(variable: tf.Variable, value: Scalar) -> None:
    if not isinstance(value, tf.Tensor):
        value = tensor(np.broadcast_to(value, variable.shape), variable.dtype)
    variable.assign(tf.cast(value, variable.dtype), read_value=False)


def write_if(due: Any, variable: tf.Variable, value: Scalar) -> list[tuple[tf.Variable, Scalar]]:
    """What to assign so that `variable` has `value` if that is `due`, and otherwise stays."""
    if due is False:
        return []
    return [(variable, value if due is True else select(due, value, read(variable)))]
