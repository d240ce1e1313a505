"""The numbers that a bucket keeps for each of its variables, as one vector of each kind.

Zero is every entry's first value, so zeroing `optimizer.variables` gives a fresh optimizer.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, scalars, views
from tf_optim._base.scalars import Scalar

LR_SCALES = "lr_scales"  # from `set_lr_scale`; see `encode_scale`
FIRST_STEPS = "first_steps"  # the updates that came before the variable's first, or NOT_STARTED
AVERAGE_STARTS = "average_starts"  # the same for its average
STREAMS = "streams"  # added to its position, this selects its random bits
MARKS = "marks"  # under accumulation, not 0 if it has had a gradient since the latest update

WHOLE, PART = 1.0, 2.0  # marks: each replica holds the gradients' sum, or only its own part

NOT_STARTED = 2.0**62  # beyond any count, so that the lesser of the two is always the start


def encode_scale(scale: Scalar | None) -> Scalar:
    """0 stands for no scale, and so -1 for a scale of 0."""
    return 0.0 if scale is None else scalars.select(scalars.equal(scale, 0), -1.0, scale)


def decode_scales(stored: Scalar, default: Scalar) -> Scalar:
    return scalars.select(scalars.equal(stored, 0), default, scalars.maximum(stored, 0.0))


@dataclasses.dataclass(frozen=True)
class BucketCounters:
    number: int
    variables: dict[str, tf.Variable]

    def local(self) -> "BucketCounters":
        return BucketCounters(
            self.number, {name: views.local(v) for name, v in self.variables.items()}
        )

    def write(self, name: str, entries: Mapping[int, Scalar]) -> list[Any]:
        """Changes some rows, which all get the same value if that is a tensor. Returns the ops."""
        variable = self.variables[name]
        chosen, values = np.zeros(variable.shape, bool), np.zeros(variable.shape)
        chosen[list(entries)] = True
        for row, value in entries.items():
            if isinstance(value, tf.Tensor):
                values = value
                break
            values[row] = value
        if not chosen.all() or isinstance(values, tf.Tensor):
            values = tf.where(chosen, values, tf.convert_to_tensor(variable))
        return replicas.assign(variable, values)
