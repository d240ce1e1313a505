"""Writes the state that `from_keras` took from a stock optimizer, in this one's formats."""

import warnings
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_optim._backends.call import Member
from tf_optim._base import views
from tf_optim._rules.base import Tensors
from tf_optim._state import storage
from tf_optim._state.layout import AVERAGE, GRADIENT_SUM, MARKS
from tf_optim._step import replicas


def fill(members: Sequence[Member], inherited: Mapping[str, Tensors]) -> None:
    """`inherited` holds each variable's arrays by name, under the variable's key."""
    keys = [views.key_of(member.source) for member in members]
    for key, member in zip(keys, members, strict=True):
        with tf.device(member.device):
            _fill_one(member, inherited.get(key, {}))
    left = sorted(key for key in inherited.keys() - keys if inherited[key])
    if left:
        warnings.warn(
            f"The stock optimizer had state for {len(left)} variables that this one was not built "
            f"with, such as '{left[0]}'. That state is dropped.",
            stacklevel=2,
        )


def _fill_one(member: Member, arrays: Tensors) -> None:
    layout = member.layout
    # An average that the stock optimizer did not keep starts from the weights.
    arrays = {AVERAGE: tf.convert_to_tensor(member.weight)} | arrays
    if MARKS in member.arrays and GRADIENT_SUM in arrays:
        arrays[MARKS] = tf.reduce_any(
            tf.reshape(arrays[GRADIENT_SUM] != 0, [layout.shape[0], -1]), 1
        )
    for slot in layout.kernel.slots:
        if slot.name in arrays:
            value = tf.cast(arrays[slot.name], layout.compute_dtype)
            arrays |= storage.encode_slot(value, slot, layout, storage.nearest(layout))
    for name, variable in member.arrays.items():
        if name in arrays:
            replicas.assign(variable, tf.cast(arrays[name], variable.dtype))
