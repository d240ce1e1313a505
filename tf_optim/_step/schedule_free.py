"""Moves a schedule-free variable between its training point and its average.

A variable that holds its average is *parked*. Its ledger says so, and is saved with it. Rounding
loses the way back, so the training weights are kept, and saved too, for as long as it is parked.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._rules.base import Rule
from tf_optim._rules.schedule_free import EVAL_MODE, LAG, LEAD
from tf_optim._state import storage
from tf_optim._state.state import EXTRA, OptimizerState
from tf_optim._state.variable import VariableState

KEPT = f"_{EXTRA}training_weights"  # after a variable's position, among the held arrays


def is_lagging(rule: Rule) -> bool:
    return LAG in rule.carried


def lagging(var_states: Iterable[VariableState]) -> list[VariableState]:
    return [m for m in var_states if is_lagging(m.spec.config.rule) and not m.spec.takes_gradient]


def key_of(var_state: VariableState) -> str:
    return f"{var_state.spec.index}{KEPT}"


def parked(var_states: Iterable[VariableState]) -> list[VariableState]:
    """Call it eagerly."""
    chosen = lagging(var_states)
    books = {var_state.counters.number: var_state.counters for var_state in chosen}
    flags = {number: book.variables[EVAL_MODE].numpy() for number, book in books.items()}
    return [var_state for var_state in chosen if flags[var_state.counters.number][var_state.row]]


def mark(state: OptimizerState, var_states: Iterable[VariableState], is_parked: bool) -> None:
    state.execute(
        state.write_entries({var_state: {EVAL_MODE: float(is_parked)} for var_state in var_states})
    )


def _entry(var_state: VariableState, name: str) -> Any:
    return scalars.read(var_state.counters.variables[name])[var_state.row]


def _shifted(var_state: VariableState, sign: float) -> tf.Tensor:
    """The weights, moved along the lead in the open blocks."""
    spec, stored = var_state.spec, tf.convert_to_tensor(var_state.weight)
    lag = tf.cast(scalars.tensor(sign * _entry(var_state, LAG)), spec.compute_dtype)
    moved = tf.cast(stored, spec.compute_dtype) + lag * storage.read_slot(var_state, LEAD)
    opened = storage.open_elements(var_state)
    moved = tf.cast(moved, spec.dtype)
    return moved if opened is None else tf.where(opened, moved, stored)


def to_average(var_state: VariableState) -> None:
    var_state.weight.assign(_shifted(var_state, -1.0))
    if var_state.source.constraint is not None:
        var_state.variable.assign(
            var_state.source.constraint(tf.convert_to_tensor(var_state.variable))
        )


def to_training_point(var_state: VariableState) -> None:
    var_state.weight.assign(_shifted(var_state, 1.0))


def park_within_graph(var_state: VariableState, moves: Any) -> None:
    """For a traced `finalize_variable_values`, which can keep no weights."""

    def park() -> None:
        to_average(var_state)
        var_state.counters.write(EVAL_MODE, {var_state.row: 1.0})

    scalars.when(scalars.both(moves, scalars.equal(_entry(var_state, EVAL_MODE), 0)), park)


def leave_within_step(var_state: VariableState, live: Any) -> None:
    """`member` is the running replica's."""

    def leave() -> None:
        to_training_point(var_state)
        var_state.counters.write(EVAL_MODE, {var_state.row: 0.0})

    scalars.when(scalars.both(live, scalars.unequal(_entry(var_state, EVAL_MODE), 0)), leave)
