"""One view of Keras 3 variables, TensorFlow variables and distributed variables."""

from typing import Any

import tensorflow as tf


def is_keras3_variable(value: object) -> bool:
    return hasattr(type(value), "path") and hasattr(type(value), "value")


def is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable) or is_keras3_variable(value)


def unwrap(variable: Any) -> tf.Variable:
    """The TensorFlow variable that holds the data."""
    return variable.value if is_keras3_variable(variable) else variable


def path_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def key_of(variable: Any) -> str:
    """The same for a variable, its wrappers and its copy on each replica."""
    variable = unwrap(variable)
    holder = variable
    if not hasattr(holder, "_distributed_container") and not is_mirrored(variable):
        holder = variable.handle
    if hasattr(holder, "_distributed_container"):
        variable = holder._distributed_container()
    return variable._unique_id


def is_mirrored(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def local(variable: tf.Variable) -> tf.Variable:
    """This replica's own copy, which it may write without involving the others."""
    if is_mirrored(variable):
        # A TPU runs one program for all replicas, in which the variable itself is the copy.
        return variable if "TPU" in variable.values[0].device else variable._get()
    if hasattr(type(variable), "get"):  # the one copy that central storage shares
        return variable.get()
    return variable
