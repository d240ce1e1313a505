"""Reads and writes a variable's arrays as full-precision tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from tf_optim._rules.base import COLUMN_MOMENT, ROW_MOMENT, Slot, Tensors
from tf_optim._state import codecs
from tf_optim._state.geometry import Geometry
from tf_optim._state.spec import AVERAGE, StateSpec, ranges_of
from tf_optim._state.variable import VariableState

Noise = Callable[[], tf.Tensor]  # called only if the format needs rounding
Mask: TypeAlias = tf.Tensor | None  # broadcasts to the variable's shape; None is everything


def both(first: Mask, second: Mask) -> Mask:
    return second if first is None else first if second is None else first & second


def by_row(values: tf.Tensor, rank: int) -> tf.Tensor:
    """One value for each row, shaped to broadcast along the rows of a variable."""
    return tf.reshape(values, [-1] + [1] * (rank - 1))


def nearest(spec: StateSpec) -> Noise:
    """The noise that rounds to nearest."""
    return lambda: tf.fill(spec.shape, tf.constant(0x80008000, tf.int64))


def encode(x: tf.Tensor, dtype: tf.DType, noise: Noise) -> tf.Tensor:
    if dtype == tf.bfloat16:
        return codecs.encode_bfloat16(x, noise())
    if dtype == tf.float16:
        return codecs.encode_float16(x, noise())
    return tf.cast(x, dtype)


def encode_slot(x: tf.Tensor, slot: Slot, spec: StateSpec, noise: Noise) -> Tensors:
    """The arrays that hold a slot, by name."""
    if spec.slot_dtype(slot) == tf.bfloat16:
        return {slot.name: codecs.encode_bfloat16_slot(x, noise())}
    if spec.slot_dtype(slot) != tf.uint8:
        return {slot.name: tf.cast(x, spec.compute_dtype)}
    codes, ranges = codecs.encode_int8(x, noise(), slot.signed, spec.geometry)
    return {slot.name: codes, ranges_of(slot.name): ranges}


def filled(slot: Slot, spec: StateSpec, name: str) -> tf.Tensor:
    """One of a slot's arrays at its first value. All its elements are equal, so one is encoded."""
    single = dataclasses.replace(spec, shape=(1,), gate_block=None)
    value = tf.constant([slot.fill], spec.compute_dtype)
    code = encode_slot(value, slot, single, nearest(single))[name]
    return tf.broadcast_to(tf.reshape(code, []), spec.arrays[name].shape)


def decode_slot(arrays: Mapping[str, Any], slot: Slot, geometry: Geometry) -> tf.Tensor:
    value = tf.convert_to_tensor(arrays[slot.name])
    if value.dtype != tf.uint8:
        return value
    ranges = tf.convert_to_tensor(arrays[ranges_of(slot.name)])
    return codecs.decode_int8(value, ranges, slot.signed, geometry)


def read_slot(var_state: VariableState, slot: Slot) -> tf.Tensor:
    spec = var_state.spec
    return tf.cast(decode_slot(var_state.arrays, slot, spec.geometry), spec.compute_dtype)


def decoded(arrays: Mapping[str, Any], spec: StateSpec) -> Tensors:
    """The slots, moments and average among a variable's arrays, in full precision."""
    slots = [slot for slot in spec.kernel.slots if slot.name in arrays]
    values = {slot.name: decode_slot(arrays, slot, spec.geometry) for slot in slots}
    values |= {
        n: tf.convert_to_tensor(arrays[n])
        for n in (ROW_MOMENT, COLUMN_MOMENT, AVERAGE)
        if n in arrays
    }
    return {name: tf.cast(value, spec.compute_dtype) for name, value in values.items()}


def write(variable: tf.Variable, value: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Assigns where `mask` is true, and returns what the variable then holds."""
    if mask is not None:
        value = tf.where(mask, value, variable)
    variable.assign(value, read_value=False)
    return value


def write_slot(
    var_state: VariableState, slot: Slot, value: tf.Tensor, mask: Mask, noise: Noise
) -> None:
    spec = var_state.spec
    if slot.by_row and mask is not None and mask.shape.rank:
        mask = tf.reduce_any(mask, list(range(1, mask.shape.rank)))
    for name, stored in encode_slot(value, slot, spec, noise).items():
        if name != slot.name and mask is not None:  # the ranges, which follow their groups
            grouped = codecs.to_groups(tf.broadcast_to(mask, spec.shape), spec.geometry)
            mask = tf.reduce_any(grouped, 1)
        write(var_state.arrays[name], stored, mask)


def open_elements(var_state: VariableState) -> Mask:
    """Where the variable's gate is open."""
    if var_state.gate is None:
        return None
    spec, m = var_state.spec, var_state.spec.geometry
    gate = tf.not_equal(
        tf.ensure_shape(tf.convert_to_tensor(var_state.gate), var_state.gate.shape), 0
    )
    if spec.packed_gate:
        return tf.reshape(gate, [-1, 1, 1])
    gate = tf.gather(gate, tf.range(m.rows) // min(m.block_rows, m.rows))
    return tf.reshape(tf.gather(gate, tf.range(m.cols) // m.run, axis=1), spec.shape)
