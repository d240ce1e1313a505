"""An optimizer's variables, and the one way to reach them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, views
from tf_optim._base.scalars import Scalar
from tf_optim._state import counters, quantizer, storage
from tf_optim._state.counters import BucketCounters
from tf_optim._state.spec import GATE, StateSpec, quantizer_of
from tf_optim._state.variable import VariableState

# The names of what belongs to no one variable. docs/saving.md lists all the names.
ITERATIONS, MICRO_STEP = "iterations", "micro_step"
SKIPPED_STEPS, GRAD_NORM = "skipped_steps", "grad_norm"
VERSION, LEARNING_RATE = "format_version", "learning_rate"
TUNER, EXTRA = "tuner_", "own_"  # prefixes

FORMAT_VERSION = 2
COUNTERS: dict[str, np.generic] = {
    VERSION: np.int64(FORMAT_VERSION),
    MICRO_STEP: np.int64(0),
    SKIPPED_STEPS: np.int64(0),
    GRAD_NORM: np.float32(0),
}

Initial = Callable[[], tf.Tensor]


def of_recipe(recipe: int, name: str) -> str:
    return f"rule{recipe}_{name}" if recipe else name


class Maker(Protocol):
    """What a front end does for its state."""

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable: ...

    def _run_in_session(self, ops: list[tf.Operation]) -> None:
        """Called only in a TensorFlow 1 graph."""


class OptimizerState:
    def __init__(self, maker: Maker) -> None:
        self._maker = maker
        self.variables: dict[str, tf.Variable] = {}  # all of them, by the names in a checkpoint
        self.shared: dict[str, tf.Variable] = {}
        self.var_states: list[VariableState] = []
        self._initials: dict[str, Initial] = {}
        self._positions: dict[str, int] = {}
        self._ledger_count = 0

    # Reading

    def find(self, variable: Any) -> VariableState | None:
        if not views.is_variable(variable):
            raise ValueError(f"The optimizer can only update variables. Received: {variable!r}")
        position = self._positions.get(views.key_of(variable))
        return None if position is None else self.var_states[position]

    def arrays_of(self, var_state: VariableState) -> dict[str, tf.Variable]:
        return var_state.arrays | {EXTRA + name: extra for name, extra in var_state.extras.items()}

    def tuner(self, recipe: int) -> dict[str, tf.Variable]:
        prefix = of_recipe(recipe, TUNER)
        return {n.removeprefix(prefix): v for n, v in self.shared.items() if n.startswith(prefix)}

    # Growing

    def share(self, name: str, variable: tf.Variable, initial: Initial | None = None) -> None:
        """Adds a variable that was made elsewhere. Without `initial`, a reset leaves it alone."""
        self.shared[name] = variable
        self._add(name, variable, initial)

    def unshare(self, name: str) -> None:
        for holder in (self.shared, self.variables, self._initials):
            holder.pop(name, None)

    def create_shared(self, name: str, value: np.ndarray | np.generic) -> None:
        self.share(name, *self._constant(name, value))

    def add_extra(self, var_state: VariableState, name: str, variable: tf.Variable) -> str:
        """Returns its name in a checkpoint."""
        var_state.extras[name] = variable
        label = f"{var_state.spec.index}_{EXTRA}{name}"
        self._add(label, variable, None)
        return label

    def set_initial(self, name: str, initial: Initial) -> None:
        self._initials[name] = initial

    def add_bucket(
        self,
        sources: Sequence[Any],
        specs: Sequence[StateSpec],
        entries: Sequence[dict[str, float]],
    ) -> list[VariableState]:
        """Creates a ledger that starts with `entries`, and each variable's arrays."""
        first, number = specs[0], self._ledger_count
        self._ledger_count += 1
        names = [
            counters.LR_SCALES,
            counters.FIRST_STEPS,
            counters.STREAMS,
            *first.config.rule.carried,
        ]
        names += [counters.AVERAGE_STARTS] * (first.average_dtype is not None)
        book = BucketCounters(number, {})
        for name in names + [counters.MARKS] * first.accumulates:
            values = np.array([entry.get(name, 0.0) for entry in entries], np.float64)
            book.variables[name], _ = self._constant(f"{name}_{number}", values)
            self._add(f"{name}_{number}", book.variables[name], None)
        return [
            self._add_member(source, spec, book, row)
            for row, (source, spec) in enumerate(zip(sources, specs, strict=True))
        ]

    def register(self, var_states: Iterable[VariableState]) -> None:
        """Makes known the members of `add_bucket`, or members with other layouts."""
        for var_state in sorted(var_states, key=lambda var_state: var_state.spec.index):
            index = self._positions[views.key_of(var_state.source)] = var_state.spec.index
            self.var_states[index : index + 1] = [var_state]

    def _add(self, name: str, variable: tf.Variable, initial: Initial | None) -> None:
        self.variables[name] = variable
        if initial is not None:
            self._initials[name] = initial

    def _constant(self, name: str, value: Any) -> tuple[tf.Variable, Initial]:
        initial = functools.partial(tf.constant, value)
        with replicas.beside(self.shared[ITERATIONS]):
            dtype = tf.as_dtype(value.dtype)
            return self._maker._new_variable(name, initial, value.shape, dtype), initial

    def _add_member(
        self, source: Any, spec: StateSpec, book: BucketCounters, row: int
    ) -> VariableState:
        variable, arrays = views.unwrap(source), {}
        with replicas.beside(variable):
            for name, (shape, dtype) in spec.arrays.items():
                label, initial = f"{spec.index}_{name}", _initial(spec, name)
                with replicas.initialized_locally(variable, initial):
                    arrays[name] = self._maker._new_variable(label, initial, shape, dtype)
                self._add(label, arrays[name], initial)
        gate = views.unwrap(source.gate) if spec.packed_gate else arrays.get(GATE)
        return VariableState(spec, source, variable, arrays, {}, gate, book, row)

    # Writing. Each method returns its ops, which `execute` runs if nothing else will.

    def execute(self, ops: Iterable[tf.Operation | None]) -> None:
        pending = [op for op in ops if op is not None]
        is_built_for_sessions = not tf.executing_eagerly() and not tf.inside_function()
        if pending and is_built_for_sessions:
            self._maker._run_in_session(pending)

    def restart(self, names: Iterable[str]) -> list[Any]:
        """Gives these variables their first values."""
        known = [name for name in names if name in self._initials]
        return [op for n in known for op in replicas.assign(self.variables[n], self._initials[n]())]

    def write_entries(self, entries: Mapping[VariableState, Mapping[str, Scalar]]) -> list[Any]:
        """Entries of a kind that a member's ledger does not keep are left out."""
        rows: dict[tuple[int, str], tuple[BucketCounters, dict[int, Scalar]]] = {}
        for var_state, values in entries.items():
            for name in values.keys() & var_state.counters.variables.keys():
                key = var_state.counters.number, name
                rows.setdefault(key, (var_state.counters, {}))[1][var_state.row] = values[name]
        return [op for (_, name), (book, own) in rows.items() for op in book.write(name, own)]

    def reset(self, var_states: Sequence[VariableState] | None) -> None:
        """Starts some members afresh, or for None everything. Gates and scales stay."""
        start = 0.0 if var_states is None else counters.NOT_STARTED
        entries = {counters.FIRST_STEPS: start, counters.AVERAGE_STARTS: start, counters.MARKS: 0.0}
        names = []
        if var_states is None:
            var_states, names = self.var_states, list(self.shared)
            entries[counters.STREAMS] = 0.0
        for var_state in var_states:
            entries |= dict.fromkeys(var_state.spec.config.rule.carried, 0.0)
            names += [f"{var_state.spec.index}_{n}" for n in self.arrays_of(var_state) if n != GATE]
        self.execute(self.restart(names) + self.write_entries(dict.fromkeys(var_states, entries)))


def _initial(spec: StateSpec, name: str) -> Initial:
    for slot in spec.kernel.slots:
        if slot.fill and slot.name == name.removesuffix("_ranges"):
            return functools.partial(storage.filled, slot, spec, name)
    for rounded, qspec in spec.qspecs.items():
        if name == quantizer_of(rounded):
            return functools.partial(tf.constant, quantizer.initial(qspec))
    return functools.partial(tf.ones if name == GATE else tf.zeros, *spec.arrays[name])
