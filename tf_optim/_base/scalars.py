"""Per-step scalars: Python numbers where they are fixed, and float64 tensors where not."""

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


def tensor(value: Scalar) -> tf.Tensor:
    return value if isinstance(value, tf.Tensor) else tf.constant(value, tf.float64)


def select(condition: Any, if_true: Scalar, if_false: Scalar) -> Scalar:
    """`where` that stays in Python for as long as it can."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if not any(isinstance(x, tf.Tensor) for x in (condition, if_true, if_false)):
        return np.where(condition, if_true, if_false)
    return tf.where(condition, tensor(if_true), tensor(if_false))


def both(first: Any, second: Any) -> Any:
    """`and` of bools and boolean tensors."""
    if first is True or second is True:
        return second if first is True else first
    return False if first is False or second is False else tf.logical_and(first, second)


def is_zero(value: Any) -> bool:
    """Whether `value` is known to be 0 before any step runs."""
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
    if isinstance(first, tf.Tensor) or isinstance(second, tf.Tensor):
        return tf.maximum(tensor(first), tensor(second))
    return np.maximum(first, second)


def minimum(first: Scalar, second: Scalar) -> Scalar:
    if isinstance(first, tf.Tensor) or isinstance(second, tf.Tensor):
        return tf.minimum(tensor(first), tensor(second))
    return np.minimum(first, second)


def total(values: Scalar) -> Scalar:
    """The sum over the variables, which are the first axis."""
    return tf.reduce_sum(values, 0) if isinstance(values, tf.Tensor) else np.sum(values, 0)
