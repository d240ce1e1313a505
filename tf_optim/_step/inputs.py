"""What a step is given beside the state and the config."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tf_optim._base import scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._step.loss_scale import LossScaling

if TYPE_CHECKING:
    from tf_optim._step.python_step import PythonStep


def _read_if_initialized(variable: tf.Variable, default: float) -> tf.Tensor:
    """A `tf.cond` would start the eager runtime, which takes the GPUs from a session."""
    branches = tf.raw_ops.Switch(data=scalars.tensor(default), pred=variable.is_initialized())
    with tf.control_dependencies([tf.identity(branches.output_true)]):
        value = scalars.read(variable)
    return tf.raw_ops.Merge(inputs=[value, branches.output_false]).output


class RoundedSetting(NamedTuple):
    """An OptimizerV2 hyperparameter: the float32 variable that users may assign, and its number.

    1 - beta needs more digits than float32 has, so the number serves for as long as the variable
    holds its rounding.
    """

    variable: tf.Variable
    number: float

    def read(self) -> Scalar:
        if tf.compat.v1.executing_eagerly_outside_functions():
            held = scalars.read(self.variable)
        else:  # no checkpoint has it, so a session that was restored may not have initialized it
            held = _read_if_initialized(views.local(self.variable), self.number)
        is_unchanged = scalars.equal(held, scalars.as_float32(self.number))
        return scalars.select(is_unchanged, self.number, held)


class StepInputs(NamedTuple):
    # Each learning rate, and each setting that is no fixed number: as a number, a variable, a
    # tensor or a RoundedSetting. The key is (optimizer index, name), or for a group's learning rate
    # the id of its schedule or variable.
    hyperparameters: Mapping[Hashable, Any]
    skip_nonfinite: bool = False
    loss_scaling: LossScaling = LossScaling()
    decayed: frozenset[str] | None = None  # if given, the keys of the only variables that decay
    python_step: "PythonStep | None" = None  # a subclass's own update
    flush: bool = False  # there are no gradients, and the micro-steps so far make an update
    # Whether the step is all of the function that is being traced. See `eager.py`.
    is_whole_function: bool = False

    def read(self, key: Hashable, default: Any = None) -> Scalar:
        value = self.hyperparameters.get(key, default)
        return value.read() if isinstance(value, RoundedSetting) else scalars.read(value)
