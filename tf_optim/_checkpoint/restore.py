"""Gives saved state to the variables that it was saved for, whenever they arrive."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, replicas, scalars, views
from tf_optim._checkpoint import conversion, matching, messages
from tf_optim._checkpoint.identity import VariableId
from tf_optim._checkpoint.lr_scales import ScaleRequest
from tf_optim._checkpoint.matching import Evidence, Renumbering
from tf_optim._checkpoint.messages import RestoreReport
from tf_optim._checkpoint.snapshot import Record, Snapshot, check_array
from tf_optim._config.grouping import Candidates, Match
from tf_optim._config.optimizer import OptimizerConfig
from tf_optim._state import counters
from tf_optim._state.spec import AVERAGE, StateSpec
from tf_optim._state.state import (
    EXTRA,
    ITERATIONS,
    LEARNING_RATE,
    MICRO_STEP,
    TRAINING_WEIGHTS,
    TUNER,
    VERSION,
    OptimizerState,
    of_optimizer,
)
from tf_optim._state.variable import VariableState


class RestoreMatch(NamedTuple):
    """What some variables get of the pending state."""

    variables: Sequence[Any]
    records: list[Record | None]
    ambiguous: set[int]
    renumbering: Renumbering
    is_whole_list: bool  # they are the first that the latest load meets, so it reports on them


class _Provisional(NamedTuple):
    """A load that may have come before the weights that would have broken its ties."""

    records: list[Record]
    match: RestoreMatch
    report: RestoreReport | None  # unless it has been given


class DeferredRestore:
    """Saved state that has no variable yet is pending, and is saved again with the rest."""

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self.snapshot: Snapshot | None = None  # the latest that was loaded, without its arrays
        self.pending: list[Record] = []
        self.pending_arrays: dict[str, Any] = {}  # of a subclass or a wrapper, by their full names
        self.scale_requests: dict[Hashable, ScaleRequest] = {}  # by their targets, oldest first
        self.awaits_variables = False  # whether the latest load has yet to meet its list of them
        self._hand_over: Callable[[list[Any]], bool] = lambda ops: False
        self._renumbering = Renumbering()
        self._progress = 0, 0  # the updates and micro-steps as of which `pending` holds
        self._in_saved_order = True
        self._index: dict[Hashable, list[Record]] | None = None  # of `pending`
        self._provisional: _Provisional | None = None

    def request_scale(self, request: ScaleRequest) -> None:
        self.scale_requests.pop(request.target, None)
        self.scale_requests[request.target] = request

    # Loading

    def load(
        self,
        snapshot: Snapshot,
        configs: Sequence[OptimizerConfig],
        hand_over: Callable[[list[Any]], bool] | None = None,
    ) -> None:
        """Replaces all the state, or raises and changes none.

        In a TensorFlow 1 graph, `hand_over` passes ops to the status of a checkpoint's restore.
        """
        state, var_states = self.state, self.state.var_states
        shared = _usable_shared(snapshot, configs, state)
        variables = state.candidates.variables
        match = _match(snapshot, snapshot.records, variables, Renumbering(), is_whole_list=True)

        _warn_of_learning_rates(snapshot, shared, state)
        self.snapshot = dataclasses.replace(snapshot, records=[], shared={})
        self.pending, self._index, self.awaits_variables = list(snapshot.records), None, True
        self.pending_arrays = {n: x for n, x in shared.items() if n not in state.shared}
        self._hand_over, self._renumbering = hand_over or (lambda ops: False), Renumbering()
        self._progress = int(shared.get(ITERATIONS, 0)), int(shared.get(MICRO_STEP, 0))
        self._in_saved_order, self._provisional = False, None
        earlier = [] if var_states else list(self.scale_requests.values())
        self.scale_requests = {}
        for request in (*earlier, *snapshot.scale_requests):
            self.request_scale(dataclasses.replace(request, was_loaded=True))
        state.training_weights.clear()
        state.finalized = snapshot.finalized
        ops = state.restart(state.shared.keys() - shared.keys())
        for name in shared.keys() & state.shared.keys():
            if name.startswith(EXTRA):
                self.pending_arrays[name] = shared[name]
            else:
                variable = state.shared[name]
                ops += replicas.assign(variable, tf.cast(shared[name], variable.dtype))
        self._execute(ops)
        if var_states:
            report = self._replace(match, var_states)
            can_wait = tf.compat.v1.executing_eagerly_outside_functions()
            shapes = {record.identity.shape for record in self.pending} if can_wait else ()
            left = (v for v, record in zip(variables, match.records, strict=True) if not record)
            may_gain = any(tuple(variable.shape) in shapes for variable in left)
            later = report if may_gain and snapshot.weights_loaded else None
            if may_gain or (can_wait and _lacks_weights(match, snapshot)):
                self._provisional = _Provisional(snapshot.records, match, later)
            if later is None:
                report.warn()
        self.fill_extras(list(state.variables))

    def match_again(self) -> None:
        """Once, at the first use after a load, since the weights may have arrived meanwhile.

        Keras may load an optimizer before some of its layers, and a user in two separate calls.
        """
        if self._provisional is None or self.snapshot is None:
            return
        (records, first, report), self._provisional = self._provisional, None
        with tf.init_scope():
            match = _match(self.snapshot, records, first.variables, Renumbering(), True)
            if match.records != first.records and self._progress == self._present_progress():
                self.pending, self.awaits_variables = list(records), True
                self.state.training_weights.clear()
                revised = self._replace(match, self.state.var_states)
                report = report and revised
                self.fill_extras(list(self.state.variables))
            if report is not None:
                report.warn()

    def _replace(self, match: RestoreMatch, var_states: Sequence[VariableState]) -> RestoreReport:
        """Overwrites state that exists already."""
        entries = self.entries(match, [var_state.spec for var_state in var_states])
        self._execute(self.state.write_entries(dict(zip(var_states, entries, strict=True))))
        return self.fill(match, var_states, restart=True)

    # Variables that arrive

    def _present_progress(self) -> tuple[int, int]:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return self._progress
        return self.state.count(ITERATIONS), self.state.count(MICRO_STEP)

    def up_to_date(self) -> list[Record]:
        """The pending records. Their variables have been frozen in any steps since the load."""
        if self.pending and (now := self._present_progress()) != self._progress:
            for record in self.pending:
                record.skip_updates(now[0] - self._progress[0])
            self._progress = now
        return self.pending

    def present_paths(self) -> list[str | None]:
        """What the pending records' variables are called in this model, as far as that is known."""
        linked = self.snapshot.links().paths if self.snapshot else {}
        renumbered = self._renumbering.present_path
        return [linked.get(record) or renumbered(record.identity.path) for record in self.pending]

    def match(self, variables: Sequence[Any], is_whole_list: bool = True) -> RestoreMatch:
        """Changes nothing that shows. Raises if state of format 1 is pending, and does not fit."""
        is_whole_list &= self.awaits_variables
        if self.snapshot is None:
            return RestoreMatch(variables, [None] * len(variables), set(), Renumbering(), False)
        records = self.up_to_date()
        if len(variables) == 1 and not is_whole_list and not self.snapshot.by_position:
            records = self._candidates_for(variables[0])
        return _match(self.snapshot, records, variables, self._renumbering, is_whole_list)

    def record_of(self, variable: Any) -> Record | None:
        """What is pending for a variable that has not arrived."""
        if not self.pending or self.snapshot is None or self.snapshot.by_position:
            return None
        return self.match([variable], is_whole_list=False).records[0]

    def _candidates_for(self, variable: Any) -> list[Record]:
        """Spares a search of all the records for each single variable."""
        assert self.snapshot is not None
        if self._index is None:
            self._index = collections.defaultdict(list)
            for record in self.pending:
                saved = record.identity
                values = [saved.fingerprint] if saved.has_distinct_values else []
                for key in (record, saved.key, saved.path, *values):
                    self._index[key].append(record)
        own = VariableId.of(variable)
        keys = own.key, self.snapshot.links().records.get(own.key), own.path, own.fingerprint
        found = dict.fromkeys(r for key in filter(None, keys) for r in self._index.get(key, ()))
        return list(found) or self.pending

    def _fit(self, record: Record, spec: StateSpec) -> conversion.Fit:
        assert self.snapshot is not None
        family = self.snapshot.rules[0]["family"]
        return conversion.fit(record, spec, family, self.snapshot.from_stock)

    def preview(self, record: Record, spec: StateSpec) -> dict[str, tf.Tensor]:
        return conversion.convert(record, spec, self._fit(record, spec).names)

    def entries(self, match: RestoreMatch, specs: Sequence[StateSpec]) -> list[dict[str, float]]:
        """Each variable's entries in its bucket's counters, whether or not it has a record."""
        is_late = self._progress[0] if match.is_whole_list else self.state.var_states
        start = counters.NOT_STARTED if is_late else 0.0
        # Random streams are numbered as they would be had the saved run gone on.
        earlier = 0 if match.is_whole_list else len(self.state.var_states)
        streams = itertools.count(earlier + len(self.pending))
        found = []
        for spec, record in zip(specs, match.records, strict=True):
            entry = {counters.FIRST_STEPS: start, counters.AVERAGE_STARTS: counters.NOT_STARTED}
            zeroed = counters.LR_SCALES, counters.MARKS, *spec.config.rule.carried
            entry |= dict.fromkeys(zeroed, 0.0)
            entry |= {} if record is None else self._fit(record, spec).entries
            stream = entry[counters.STREAMS] if counters.STREAMS in entry else next(streams)
            found.append(entry | {counters.STREAMS: float(stream - spec.index)})
        has_saved_scale = [entry[counters.LR_SCALES] != 0 for entry in found]
        for request, chosen in self._scaled(match):
            for k in chosen:
                if not (request.was_loaded and has_saved_scale[k]):
                    found[k][counters.LR_SCALES] = request.stored
        return found

    def _scaled(self, match: RestoreMatch) -> list[tuple[ScaleRequest, set[int]]]:
        """The positions of the variables that each request selects."""
        requests, candidates = list(self.scale_requests.values()), Candidates(match.variables)
        chosen = []
        for request in requests:
            candidates.warn = not self.state.var_states and not request.was_loaded
            chosen.append(request.match.selects(candidates))
        saved = list(dict.fromkeys(identity for r in requests for identity in r.identities))
        if saved:
            current = list(map(VariableId.of, match.variables))
            pairing = matching.pair(saved, current, Evidence(), match.renumbering)
            positions = {saved[j]: k for k, j in pairing.pairs.items()}
            unsure = pairing.ambiguous.difference(
                *chosen, (k for k, r in enumerate(match.records) if r)
            )
            messages.unsure_of("`set_lr_scale`", [current[k].path for k in sorted(unsure)])
            for request, own in zip(requests, chosen, strict=True):
                own.update(positions[each] for each in request.identities if each in positions)
        return list(zip(requests, chosen, strict=True))

    def fill(
        self, match: RestoreMatch, var_states: Sequence[VariableState], restart: bool = False
    ) -> RestoreReport:
        """Writes the matched records' arrays. `restart` also resets what has no record."""
        report = RestoreReport()
        had_records = bool(self.pending) and not (self.snapshot and self.snapshot.from_stock)
        for k, (var_state, record) in enumerate(zip(var_states, match.records, strict=True)):
            fit = None if record is None else self._fit(record, var_state.spec)
            path = var_state.spec.path
            if k in match.ambiguous:
                report.add("ambiguous", path)
            elif fit is None and had_records and match.is_whole_list:
                report.add("afresh", path)
            elif fit is not None and not fit.resumes:
                report.add("other rule", path)
            for name in fit.dropped if fit else ():
                report.add("dropped", f"{path}/{name}")
            self._write(var_state, record, fit, restart)
        if match.is_whole_list:
            self._in_saved_order, self.awaits_variables = match.records == self.pending, False
        given = set(match.records)
        self.pending, self._index = [r for r in self.pending if r not in given], None
        self._renumbering = match.renumbering
        for record in self.pending if match.is_whole_list else ():
            if not record.was_pending:
                report.add("unclaimed", record.identity.path or record.identity.key)
        if self.snapshot is not None:
            self.snapshot.by_position = False
        return report

    def _write(
        self,
        var_state: VariableState,
        record: Record | None,
        fit: conversion.Fit | None,
        restart: bool,
    ) -> None:
        index, values, extras = var_state.spec.index, {}, {}
        with tf.device(var_state.variable.device):
            if record is not None and fit is not None:
                values = conversion.convert(record, var_state.spec, fit.names)
                if fit.resumes:
                    extras = {n: a for n, a in record.arrays.items() if n.startswith(EXTRA)}
                kept = extras.pop(TRAINING_WEIGHTS, None)
                if kept is not None and tuple(kept.shape) == var_state.spec.shape:
                    self.state.training_weights[index] = kept
                self.pending_arrays |= {f"{index}_{name}": a for name, a in extras.items()}
                from_stock = self.snapshot is not None and self.snapshot.from_stock
                if from_stock and AVERAGE in var_state.arrays and AVERAGE not in values:
                    weights = tf.convert_to_tensor(var_state.weight)
                    values[AVERAGE] = tf.cast(weights, var_state.arrays[AVERAGE].dtype)
            ops = [op for n, x in values.items() for op in replicas.assign(var_state.arrays[n], x)]
            if restart:
                others = self.state.arrays_of(var_state).keys() - {*values, *extras}
                ops += self.state.restart(f"{index}_{name}" for name in others)
        self._execute(ops)

    def fill_extras(self, names: Sequence[str]) -> None:
        """Gives pending values to the variables that a subclass or a wrapper has added."""
        report = RestoreReport()
        for name in filter(self.pending_arrays.__contains__, names):
            variable, value = self.state.variables[name], self.pending_arrays.pop(name)
            # An array that belongs to no variable may yet be indexed by their positions.
            is_safe = self._in_saved_order or not name.startswith(EXTRA) or not len(value.shape)
            if is_safe and tuple(value.shape) == tuple(variable.shape):
                self._execute(replicas.assign(variable, tf.cast(value, variable.dtype)))
            else:
                report.add("dropped", name)
                self._execute(self.state.restart([name]))
        report.warn()

    def _execute(self, ops: list[Any]) -> None:
        pending = [op for op in ops if op is not None]
        if pending and not self._hand_over(pending):
            self.state.execute(pending)

    def forget(self, match: Match | None) -> None:
        """Drops what is pending for the matching variables, or for None all of it."""
        self._index = None
        if match is None:
            self.snapshot, self.pending, self.pending_arrays = None, [], {}
            self.awaits_variables = False
        elif self.snapshot is not None and not self.snapshot.by_position:
            owned = set(self.match(self.state.unknown(match.owned()), False).records)
            kept = (record for record in self.pending if record not in owned)
            self.pending = [r for r in kept if not match.finds(r.identity.path or "")]
            self._index = None


def _lacks_weights(match: RestoreMatch, snapshot: Snapshot) -> bool:
    """Whether a variable that was matched without a link has other values than were saved."""
    linked = snapshot.links().paths
    return not snapshot.by_position and any(
        record.identity.fingerprint != VariableId.of(variable).fingerprint
        for variable, record in zip(match.variables, match.records, strict=True)
        if record and record not in linked
    )


def _usable_shared(
    snapshot: Snapshot, configs: Sequence[OptimizerConfig], state: OptimizerState
) -> dict[str, Any]:
    saved = [rule["family"] for rule in snapshot.rules]
    families = [config.rule.family for config in configs]
    if set(saved).isdisjoint(families):
        return {}
    shared = {name: value for name, value in snapshot.shared.items() if name != VERSION}
    for index, family in enumerate(saved):
        if families[index : index + 1] != [family]:
            own = of_optimizer(index, LEARNING_RATE), of_optimizer(index, TUNER)
            shared = {name: value for name, value in shared.items() if not name.startswith(own)}
    for name in list(shared):
        variable = state.shared.get(name)
        if variable is not None and not name.startswith(EXTRA):
            check_array(name, np.asarray(shared[name]), variable.dtype, tuple(variable.shape))
        elif name.endswith(LEARNING_RATE):  # it is a schedule now
            del shared[name]
    if configs[0].options.micro_steps == 1:
        shared.pop(MICRO_STEP, None)
    return shared


def _warn_of_learning_rates(
    snapshot: Snapshot, shared: dict[str, Any], state: OptimizerState
) -> None:
    """A run that resumes with the learning rate that it started with expects the saved one."""
    for index, rule in enumerate(snapshot.rules):
        name = of_optimizer(index, LEARNING_RATE)
        if name in shared and tf.executing_eagerly():
            own, saved = float(state.shared[name].numpy()), float(shared[name])
            expected = filter(checks.is_number, [saved, rule["first_rate"]])
            if scalars.as_float32(own) not in map(scalars.as_float32, expected):
                messages.learning_rate_replaced(own, saved)


def _match(
    snapshot: Snapshot,
    records: list[Record],
    variables: Sequence[Any],
    renumbering: Renumbering,
    is_whole_list: bool,
) -> RestoreMatch:
    """A link to the variable itself comes first, and then `matching`."""
    found: list[Record | None] = [None] * len(variables)
    if not variables or not records:
        return RestoreMatch(variables, found, set(), renumbering, is_whole_list)
    if snapshot.by_position:
        _check_positions(records, variables)
        return RestoreMatch(variables, list(records), set(), renumbering, is_whole_list)
    links, available = snapshot.links(), set(records)
    by_key = {record.identity.key: record for record in records if record.identity.key}
    for k, variable in enumerate(variables):
        key = views.key_of(variable)
        record = by_key.get(key) or links.records.get(key)
        if record in available and record.identity.shape in (None, tuple(variable.shape)):
            found[k] = record
    taken = set(found)
    unlinked = [record for record in records if record not in taken and record not in links.paths]
    rest = [k for k, record in enumerate(found) if record is None]
    if not unlinked or not rest:
        return RestoreMatch(variables, found, set(), renumbering, is_whole_list)
    loaded, current = snapshot.weights_loaded, [VariableId.of(variables[k]) for k in rest]
    pairing = matching.pair(
        [record.identity for record in unlinked],
        current,
        Evidence(is_whole_list, by_values=True, weights_loaded=loaded, same_order=loaded),
        renumbering,
    )
    ambiguous = {rest[k] for k in pairing.ambiguous}
    for k, j in pairing.pairs.items():
        # A variable that had never trained may share the path. Then the file holds both.
        both = {current[k].fingerprint, unlinked[j].identity.fingerprint}
        if len(both & snapshot.weights_beside) == 2:
            ambiguous.add(rest[k])
        else:
            found[rest[k]] = unlinked[j]
    return RestoreMatch(variables, found, ambiguous, pairing.renumbering, is_whole_list)


def _check_positions(records: list[Record], variables: Sequence[Any]) -> None:
    saved, now = [r.identity.shape for r in records], [tuple(v.shape) for v in variables]
    if saved == now:
        return
    difference = f"it is for {len(saved)} variables, but the optimizer has {len(now)}"
    if len(saved) == len(now):
        k = next(k for k, shape in enumerate(saved) if shape != now[k])
        path = views.path_of(variables[k])
        difference = f"for '{path}' the shape was {list(saved[k] or ())}, but is now {list(now[k])}"
    raise ValueError(
        f"The saved optimizer state does not fit: {difference}. It has format 1, which knows "
        "variables only by their order. Load it with the same variables, and save it again."
    )
