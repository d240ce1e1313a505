"""Turns one variable's saved state into the formats that its variable keeps."""

import math
from typing import NamedTuple

import tensorflow as tf

from tf_optim._checkpoint.snapshot import Record
from tf_optim._rules.base import COLUMN_MOMENT, ROW_MOMENT
from tf_optim._state import counters, storage
from tf_optim._state.geometry import Geometry
from tf_optim._state.spec import (
    AVERAGE,
    GATE,
    GRADIENT_SUM,
    LISTED_ROWS,
    MARKS,
    StateSpec,
    ranges_of,
)
from tf_optim._state.state import EXTRA


class Fit(NamedTuple):
    """What a record can give a spec."""

    resumes: bool  # False if the record is another algorithm's
    names: list[str]  # of the spec's arrays that get a value
    entries: dict[str, float]
    dropped: list[str]  # saved arrays that matter, and have no place


def fit(record: Record, spec: StateSpec, family: str | None, lenient: bool) -> Fit:
    """`family` is the snapshot's own rule's. `lenient` takes whatever a stock optimizer had."""
    saved, rule = record.arrays, spec.config.rule
    squares = {slot.name for slot in spec.kernel.slots if not slot.signed}  # perhaps row-wise

    def suits(name: str) -> bool:
        shapes = (spec.shape, spec.shape[:1]) if name in squares else ()
        return name in saved and tuple(saved[name].shape) in (spec.arrays[name].shape, *shapes)

    needed = [slot.name for slot in spec.kernel.slots]
    needed += [ROW_MOMENT, COLUMN_MOMENT] * bool(spec.kernel.axes)
    same_rule = (
        rule.family == family if record.state_kind is None else rule.state_kind == record.state_kind
    )
    axes = spec.cuts.get("axes")
    resumes = same_rule and record.cuts.get("axes", axes) == axes
    resumes = resumes and (lenient or all(map(suits, needed)))
    same_gate = record.cuts.get("gate_block") == spec.cuts.get("gate_block")

    wanted = [n for n in spec.arrays if (same_gate if n == GATE else resumes)]
    names = [name for name in wanted if not name.endswith("_ranges") and suits(name)]
    entries = dict(record.entries)
    if not resumes:
        entries |= {counters.FIRST_STEPS: counters.NOT_STARTED, counters.MARKS: 0.0}
    if AVERAGE not in names and not lenient:
        entries[counters.AVERAGE_STARTS] = counters.NOT_STARTED
    dropped = [
        name
        for name in saved
        if resumes and not lenient and name not in names
        if not name.endswith(("_ranges", MARKS, LISTED_ROWS)) and not name.startswith(EXTRA)
        if name != GRADIENT_SUM or record.entries.get(counters.MARKS)
    ]
    return Fit(resumes, names, entries, dropped)


def convert(record: Record, spec: StateSpec, names: list[str]) -> dict[str, tf.Tensor]:
    """A slot in another format is rounded to nearest."""
    saved = {name: tf.convert_to_tensor(array) for name, array in record.arrays.items()}
    values = {}
    slots = {slot.name: slot for slot in spec.kernel.slots}
    for name in names:
        dtype = spec.arrays[name].dtype
        runs = record.cuts.get("int8_runs") if saved[name].dtype == tf.uint8 else None
        if name not in slots:
            values[name] = tf.cast(saved[name], dtype)
        elif (saved[name].shape, saved[name].dtype) == spec.arrays[name] and runs in (
            None,
            spec.cuts.get("int8_runs"),
        ):
            values |= {n: saved[n] for n in (name, ranges_of(name)) if n in spec.arrays}
        else:
            cols, run = runs or (1, 1)
            geometry = Geometry(math.prod(spec.shape) // cols, cols, run, 1)
            decoded = tf.cast(storage.decode_slot(saved, slots[name], geometry), spec.compute_dtype)
            decoded = _in_shape(decoded, spec.arrays[name].shape)
            values |= storage.encode_slot(decoded, slots[name], spec, storage.nearest(spec))
    for name in (spec.arrays.keys() & {MARKS, LISTED_ROWS}) - values.keys():
        if GRADIENT_SUM in values:  # saved without the rows that it holds
            rows = tf.reshape(tf.not_equal(values[GRADIENT_SUM], 0), [spec.shape[0], -1])
            values[name] = tf.cast(tf.reduce_any(rows, 1), tf.uint8)
    return values


def _in_shape(moment: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """A second moment for each weight from one for each row, or the reverse."""
    if moment.shape.rank > len(shape):
        return tf.reduce_mean(moment, range(1, moment.shape.rank))
    return (
        moment
        if moment.shape == shape
        else tf.broadcast_to(storage.by_row(moment, len(shape)), shape)
    )
