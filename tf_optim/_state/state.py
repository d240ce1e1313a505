"""An optimizer's variables, and the one way to reach them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, views
from tf_optim._base.scalars import Scalar
from tf_optim._config.grouping import Candidates
from tf_optim._state import counters, quantizer, storage
from tf_optim._state.bucket import Bucket
from tf_optim._state.counters import BucketCounters
from tf_optim._state.spec import GATE, StateSpec, quantizer_of
from tf_optim._state.stats import GradientStats
from tf_optim._state.variable import VariableState

# The names of what belongs to no one variable. docs/saving.md lists all the names.
ITERATIONS, MICRO_STEP = "iterations", "micro_step"
SKIPPED_STEPS, GRAD_NORM = "skipped_steps", "grad_norm"
VERSION, LEARNING_RATE = "format_version", "learning_rate"
TUNER, EXTRA = "tuner_", "own_"  # prefixes
TRAINING_WEIGHTS = f"{EXTRA}training_weights"

FORMAT_VERSION = 2
COUNTERS: dict[str, np.generic] = {
    VERSION: np.int64(FORMAT_VERSION),
    MICRO_STEP: np.int64(0),
    SKIPPED_STEPS: np.int64(0),
    GRAD_NORM: np.float32(0),
}

Initial = Callable[[], tf.Tensor]


def of_optimizer(index: int, name: str) -> str:
    """The name of a scalar of the optimizer itself (0), or of a group's."""
    return f"rule{index}_{name}" if index else name


class VariableFactory(NamedTuple):
    """How one Keras makes variables, and runs ops in a TensorFlow 1 graph."""

    create: Callable[[str, Initial, tuple[int, ...], tf.DType], tf.Variable]
    run_in_session: Callable[[list[tf.Operation]], None]


class OptimizerState:
    def __init__(self, factory: VariableFactory) -> None:
        self._factory = factory
        self.variables: dict[str, tf.Variable] = {}  # all that is saved, by name
        self.shared: dict[str, tf.Variable] = {}  # those that belong to no one variable
        self.var_states: list[VariableState] = []
        self.candidates = Candidates(warn=True)  # their variables
        self.buckets: list[Bucket] = []
        self.stats: GradientStats | None = None  # once built, except in a TensorFlow 1 graph
        # By position, for each variable that holds its average. See `_step/averaging.py`.
        self.training_weights: dict[int, Any] = {}
        self.finalized = False  # the average has replaced the weights for good, since the last step
        self._initials: dict[str, Initial] = {}
        self._by_id: dict[int, VariableState] = {}

    # Reading

    def find(self, variable: Any) -> VariableState | None:
        if id(variable) in self._by_id:
            return self._by_id[id(variable)]
        if not views.is_variable(variable):
            raise ValueError(f"The optimizer can only update variables. Received: {variable!r}")
        position = self.candidates.positions.get(views.key_of(variable))
        return None if position is None else self.var_states[position]

    def of(self, variable: Any) -> VariableState:
        var_state = self.find(variable)
        if var_state is None and not self.buckets:
            raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
        if var_state is None:
            raise ValueError(
                f"Unknown variable '{views.path_of(variable)}': the optimizer has no state for it. "
                "Pass it to `build`, or take a step with it."
            )
        return var_state

    def known(self, variables: Iterable[Any]) -> list[VariableState]:
        return list(filter(None, map(self.find, variables)))

    def unknown(self, variables: Sequence[Any]) -> list[Any]:
        if self._by_id.keys() >= set(map(id, variables)):
            return []
        return [variable for variable in variables if self.find(variable) is None]

    def count(self, name: str) -> int:
        """The present value of a counter, on the host."""
        with tf.init_scope():
            return int(self.shared[name].numpy()) if name in self.shared else 0

    def selected(self, masks: Sequence[Any]) -> list[VariableState]:
        """`masks` has one for each of the first buckets."""
        pairs = zip(self.buckets, masks, strict=False)
        rows = [(bucket, np.broadcast_to(mask, bucket.size)) for bucket, mask in pairs]
        return [v for bucket, mask in rows for v in bucket.var_states if mask[v.row]]

    def arrays_of(self, var_state: VariableState) -> dict[str, tf.Variable]:
        return var_state.arrays | {EXTRA + name: v for name, v in var_state.extras.items()}

    def tuner(self, index: int) -> dict[str, tf.Variable]:
        prefix = of_optimizer(index, TUNER)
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
        if name not in self.shared:
            self.share(name, *self._constant(name, value))

    def add_extra(self, var_state: VariableState, name: str, variable: tf.Variable) -> str:
        """Returns its name in a checkpoint."""
        var_state.extras[name] = variable
        label = f"{var_state.spec.index}_{EXTRA}{name}"
        self._add(label, variable, None)
        return label

    def set_initial(self, name: str, initial: Initial) -> None:
        self._initials[name] = initial

    def create_bucket(
        self,
        sources: Sequence[Any],
        specs: Sequence[StateSpec],
        entries: Sequence[dict[str, float]],
        number: int,
    ) -> list[VariableState]:
        """Creates counters that start with `entries`, and each variable's arrays."""
        first, vectors = specs[0], BucketCounters(number, {})
        names = [counters.LR_SCALES, counters.FIRST_STEPS, counters.STREAMS]
        names += first.config.rule.carried
        if first.average_dtype is not None:
            names.append(counters.AVERAGE_STARTS)
        if first.accumulates:
            names.append(counters.MARKS)
        for name in names:
            values = np.array([entry.get(name, 0.0) for entry in entries], np.float64)
            vectors.variables[name], _ = self._constant(f"{name}_{number}", values)
            self._add(f"{name}_{number}", vectors.variables[name], None)
        pairs = enumerate(zip(sources, specs, strict=True))
        return [self._create_arrays(source, spec, vectors, row) for row, (source, spec) in pairs]

    def set_buckets(self, buckets: Sequence[Bucket]) -> None:
        """Takes the present buckets, or remade ones, followed by any new ones."""
        self.buckets = list(buckets)
        var_states = (var_state for bucket in buckets for var_state in bucket.var_states)
        self.var_states = sorted(var_states, key=lambda var_state: var_state.spec.index)
        self._by_id = {id(var_state.source): var_state for var_state in self.var_states}
        self.candidates.extend(v.source for v in self.var_states[len(self.candidates.paths) :])

    def _add(self, name: str, variable: tf.Variable, initial: Initial | None) -> None:
        self.variables[name] = variable
        if initial is not None:
            self._initials[name] = initial

    def _constant(self, name: str, value: Any) -> tuple[tf.Variable, Initial]:
        initial = functools.partial(tf.constant, value)
        with replicas.beside(self.shared[ITERATIONS]):
            dtype = tf.as_dtype(value.dtype)
            return self._factory.create(name, initial, value.shape, dtype), initial

    def _create_arrays(
        self, source: Any, spec: StateSpec, vectors: BucketCounters, row: int
    ) -> VariableState:
        variable, arrays = views.unwrap(source), {}
        with replicas.beside(variable):
            for name, (shape, dtype) in spec.arrays.items():
                label, initial = f"{spec.index}_{name}", _initial(spec, name)
                with replicas.initialized_locally(variable, initial):
                    arrays[name] = self._factory.create(label, initial, shape, dtype)
                self._add(label, arrays[name], initial)
        gate = views.unwrap(source.gate) if spec.packed_gate else arrays.get(GATE)
        return VariableState(spec, source, variable, arrays, {}, gate, vectors, row)

    # Writing. Each method returns its ops, which `execute` runs if nothing else will.

    def execute(self, ops: Iterable[tf.Operation | None]) -> None:
        pending = [op for op in ops if op is not None]
        is_built_for_sessions = not tf.executing_eagerly() and not tf.inside_function()
        if pending and is_built_for_sessions:
            self._factory.run_in_session(pending)

    def restart(self, names: Iterable[str]) -> list[Any]:
        """Gives these variables their initial values."""
        known = [name for name in names if name in self._initials]
        return [op for n in known for op in replicas.assign(self.variables[n], self._initials[n]())]

    def write_entries(self, entries: Mapping[VariableState, Mapping[str, Scalar]]) -> list[Any]:
        """Sets variables' entries in those of these counters that their buckets keep."""
        rows: dict[tuple[int, str], dict[int, Scalar]] = {}
        for var_state, values in entries.items():
            for name in values.keys() & var_state.counters.variables.keys():
                rows.setdefault((var_state.counters.number, name), {})[var_state.row] = values[name]
        return [
            op
            for (number, name), own in rows.items()
            for op in self.buckets[number].counters.write(name, own)
        ]

    def reset(self, var_states: Sequence[VariableState] | None) -> None:
        """Starts some variables afresh, or for None everything. Gates and scales stay."""
        start = 0.0 if var_states is None else counters.NOT_STARTED
        entries = {counters.FIRST_STEPS: start, counters.MARKS: 0.0}
        entries[counters.AVERAGE_STARTS] = counters.NOT_STARTED
        names = []
        if var_states is None:
            var_states, names, self.finalized = self.var_states, list(self.shared), False
            entries[counters.STREAMS] = 0.0
            if self.stats is not None:
                self.stats.reset()
        for var_state in var_states:
            index = var_state.spec.index
            entries |= dict.fromkeys(var_state.spec.config.rule.carried, 0.0)
            names += [f"{index}_{name}" for name in self.arrays_of(var_state) if name != GATE]
            self.training_weights.pop(index, None)
        self.execute(self.restart(names) + self.write_entries(dict.fromkeys(var_states, entries)))


def _initial(spec: StateSpec, name: str) -> Initial:
    for slot in spec.kernel.slots:
        if slot.fill and slot.name == name.removesuffix("_ranges"):
            return functools.partial(storage.filled, slot, spec, name)
    for rounded, qspec in spec.qspecs.items():
        if name == quantizer_of(rounded):
            return functools.partial(tf.constant, quantizer.initial(qspec))
    return functools.partial(tf.ones if name == GATE else tf.zeros, *spec.arrays[name])
