"""Moves a schedule-free variable between its training point and its average.

A variable that holds its average is *parked*. Its ledger says so, and is saved with it. Rounding
loses the way back, so the training weights are kept, and saved too, for as long as it is parked.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._rules.base import Rule
from tf_optim._rules.schedule_free import LAG, LEAD, PARKED
from tf_optim._state import storage
from tf_optim._state.member import Member
from tf_optim._state.state import EXTRA, State

KEPT = f"_{EXTRA}training_weights"  # after a variable's position, among the held arrays


def is_lagging(rule: Rule) -> bool:
    return LAG in rule.carried


def lagging(members: Iterable[Member]) -> list[Member]:
    return [m for m in members if is_lagging(m.layout.terms.rule) and not m.layout.takes_gradient]


def key_of(member: Member) -> str:
    return f"{member.layout.index}{KEPT}"


def parked(members: Iterable[Member]) -> list[Member]:
    """Call it eagerly."""
    chosen = lagging(members)
    books = {member.ledger.number: member.ledger for member in chosen}
    flags = {number: book.variables[PARKED].numpy() for number, book in books.items()}
    return [member for member in chosen if flags[member.ledger.number][member.row]]


def mark(state: State, members: Iterable[Member], is_parked: bool) -> None:
    state.execute(state.write_entries({member: {PARKED: float(is_parked)} for member in members}))


def _entry(member: Member, name: str) -> Any:
    return scalars.read(member.ledger.variables[name])[member.row]


def _shifted(member: Member, sign: float) -> tf.Tensor:
    """The weights, moved along the lead in the open blocks."""
    layout, stored = member.layout, tf.convert_to_tensor(member.weight)
    lag = tf.cast(scalars.tensor(sign * _entry(member, LAG)), layout.compute_dtype)
    moved = tf.cast(stored, layout.compute_dtype) + lag * storage.read_slot(member, LEAD)
    opened = storage.open_elements(member)
    moved = tf.cast(moved, layout.dtype)
    return moved if opened is None else tf.where(opened, moved, stored)


def to_average(member: Member) -> None:
    member.weight.assign(_shifted(member, -1.0))
    if member.source.constraint is not None:
        member.variable.assign(member.source.constraint(tf.convert_to_tensor(member.variable)))


def to_training_point(member: Member) -> None:
    member.weight.assign(_shifted(member, 1.0))


def park_within_graph(member: Member, moves: Any) -> None:
    """For a traced `finalize_variable_values`, which can keep no weights."""

    def park() -> None:
        to_average(member)
        member.ledger.write(PARKED, {member.row: 1.0})

    scalars.when(scalars.both(moves, scalars.equal(_entry(member, PARKED), 0)), park)


def leave_within_step(member: Member, live: Any) -> None:
    """`member` is the running replica's."""

    def leave() -> None:
        to_training_point(member)
        member.ledger.write(PARKED, {member.row: 0.0})

    scalars.when(scalars.both(live, scalars.unequal(_entry(member, PARKED), 0)), leave)
