"""Per-step scalars: Python numbers where they are fixed, and float64 tensors where not."""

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
