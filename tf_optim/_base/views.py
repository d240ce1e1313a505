"""One view of Keras 3 variables, TensorFlow variables and distributed variables."""

from typing import Any

import tensorflow as tf

from tf_optim._base import compat


def is_keras3_variable(value: object) -> bool:
    return hasattr(type(value), "path") and hasattr(type(value), "value")


def is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable) or is_keras3_variable(value)


def unwrap(variable: Any) -> tf.Variable:
    """The TensorFlow variable that holds the data."""
    return variable.value if is_keras3_variable(variable) else variable


def path_of(variable: Any) -> str:
    return variable.path if is_keras3_variable(variable) else variable.name.removesuffix(":0")


def key_of(variable: Any) -> str:
    """The same for a variable, its wrappers and its copy on each replica."""
    return compat.unique_key(unwrap(variable))


def is_frozen(variable: Any) -> bool:
    """Only a Keras 3 variable follows its layer's `trainable`."""
    return is_keras3_variable(variable) and not variable.trainable


def is_mirrored(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def local(variable: tf.Variable) -> tf.Variable:
    """This replica's own copy, which it may write without involving the others."""
    if is_mirrored(variable):
        # A TPU runs one program for all replicas, in which the variable itself is the copy.
        return variable if "TPU" in variable.values[0].device else compat.running_copy(variable)
    if hasattr(type(variable), "get"):  # the one copy that central storage shares
        return variable.get()
    return variable


def stored_value(variable: tf.Variable) -> tf.Tensor:
    """This replica's or the first one's, and never cast by tf_keras's mixed precision."""
    held = local(variable)
    held = held.values[0] if is_mirrored(held) else held
    dtype = held.true_dtype if hasattr(type(held), "true_dtype") else held.dtype
    with tf.device(held.device):
        tf.raw_ops.DisableCopyOnRead(resource=held.handle)  # after a gather, a read would copy
        return tf.raw_ops.ReadVariableOp(resource=held.handle, dtype=dtype)


def as_pairs(values: tf.Tensor) -> tf.Tensor:
    """Complex values as reals, with one more axis for the two parts."""
    return tf.stack([tf.math.real(values), tf.math.imag(values)], -1)


def from_pairs(pairs: tf.Tensor) -> tf.Tensor:
    return tf.complex(pairs[..., 0], pairs[..., 1])


class RealPairs:
    """A complex variable that is read and assigned as pairs of reals."""

    def __init__(self, variable: tf.Variable) -> None:
        self.variable, self.dtype = variable, variable.dtype.real_dtype

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return as_pairs(tf.convert_to_tensor(self.variable))

    def assign(self, pairs: tf.Tensor, read_value: bool = False) -> None:
        self.variable.assign(from_pairs(pairs), read_value=read_value)
