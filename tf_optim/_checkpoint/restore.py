"""Gives saved state to the variables that it was saved for, whenever they arrive."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, replicas, scalars
from tf_optim._checkpoint import conversion, lr_scales, matching, messages
from tf_optim._checkpoint.lr_scales import Request
from tf_optim._checkpoint.matching import Evidence
from tf_optim._checkpoint.messages import RestoreReport
from tf_optim._checkpoint.snapshot import Record, Snapshot, check_array
from tf_optim._config.grouping import Match
from tf_optim._rules.recipe import OptimizerConfig
from tf_optim._state import counters
from tf_optim._state.spec import AVERAGE, StateSpec
from tf_optim._state.state import (
    EXTRA,
    ITERATIONS,
    LEARNING_RATE,
    MICRO_STEP,
    TUNER,
    VERSION,
    OptimizerState,
    of_recipe,
)
from tf_optim._state.variable import VariableState


class RestoreMatch(NamedTuple):
    """What some variables get of the state that is held."""

    records: list[Record | None]
    ambiguous: set[int]
    certain: bool
    values_loaded: bool = False


class DeferredRestore:
    """Saved state that has no variable yet is held, and is saved again with the rest."""

    def __init__(
        self, state: OptimizerState, recipes: Callable[[], Sequence[OptimizerConfig]]
    ) -> None:
        self._state, self._recipes = state, recipes
        self.loaded: Snapshot | None = None  # without the arrays that have been given out
        self.held: list[Record] = []
        self.held_arrays: dict[str, Any] = {}  # of a subclass or a wrapper, by their full names
        self.requests: list[Request] = []
        self.traced = False  # whether a step may run without passing through Python
        self.hand_over: Callable[[list[Any]], bool] = lambda ops: False  # to a restore's status
        self._in_same_order = True  # as the variables that were saved
        self._unreported = False  # whether the latest load has yet to meet any variables
        self._updates = 0  # that it had seen
        self._doubt: tuple[Snapshot, RestoreMatch, RestoreReport, list[int]] | None = None

    @property
    def has_reported(self) -> bool:
        """Whether a warning has listed what is held."""
        return not self._unreported

    # Loading

    def load(self, snapshot: Snapshot) -> RestoreMatch:
        """Replaces all the state, or raises and changes none."""
        state, var_states = self._state, self._state.var_states
        shared = self._usable_shared(snapshot)
        sources = [var_state.source for var_state in var_states]
        is_final = not snapshot.values_were_saved
        evidence = Evidence(renumbered=is_final or not self.traced)
        claim = _pair(snapshot, snapshot.records, sources, evidence)

        self._warn_of_rates(snapshot, shared)
        self.loaded = dataclasses.replace(snapshot, records=[], shared={})
        self.held, self._unreported, self._doubt = list(snapshot.records), True, None
        self.held_arrays = {n: value for n, value in shared.items() if n not in state.shared}
        earlier = [] if var_states else self.requests
        self.requests = [
            dataclasses.replace(request, yields=True)
            for request in lr_scales.added(earlier, *snapshot.requests)
        ]
        self._updates = int(shared.get(ITERATIONS, 0))
        self._in_same_order = claim.records == snapshot.records
        ops = state.restart(state.shared.keys() - shared.keys())
        for name in shared.keys() & state.shared.keys():
            if name.startswith(EXTRA):
                self.held_arrays[name] = shared[name]
            else:
                variable = state.shared[name]
                ops += replicas.assign(variable, tf.cast(shared[name], variable.dtype))
        self._execute(ops)
        if var_states:
            notice = self._replace(var_states, claim)
            notice.give()
            if not claim.certain and tf.compat.v1.executing_eagerly_outside_functions():
                self._doubt = snapshot, claim, notice, self._progress()
        self.claim_extras(list(state.variables))
        return claim

    def _usable_shared(self, snapshot: Snapshot) -> dict[str, Any]:
        recipes, saved = self._recipes(), [rule["family"] for rule in snapshot.rules]
        families = [recipe.rule.family for recipe in recipes]
        if set(saved).isdisjoint(families):
            return {}
        shared = {name: value for name, value in snapshot.shared.items() if name != VERSION}
        for k, family in enumerate(saved):
            if families[k : k + 1] != [family]:
                own = of_recipe(k, LEARNING_RATE), of_recipe(k, TUNER)
                shared = {name: v for name, v in shared.items() if not name.startswith(own)}
        for name in list(shared):
            variable = self._state.shared.get(name)
            if variable is not None and not name.startswith(EXTRA):
                check_array(name, np.asarray(shared[name]), variable.dtype, tuple(variable.shape))
            elif name.endswith(LEARNING_RATE):  # the rate is a schedule now
                del shared[name]
        if recipes[0].options.micro_steps == 1:
            shared.pop(MICRO_STEP, None)
        return shared

    def _warn_of_rates(self, snapshot: Snapshot, shared: dict[str, Any]) -> None:
        """A run that resumes with the rate that it started with expects the saved one."""
        for k, rule in enumerate(snapshot.rules):
            name = of_recipe(k, LEARNING_RATE)
            if name in shared and tf.executing_eagerly():
                own, saved = float(self._state.shared[name].numpy()), float(shared[name])
                expected = [saved, rule["first_rate"]]
                if scalars.as_float32(own) not in map(
                    scalars.as_float32, filter(checks.is_number, expected)
                ):
                    messages.rate_replaced(own, saved)

    def _progress(self) -> list[int]:
        with tf.init_scope():
            return [int(self._state.shared[name].numpy()) for name in (ITERATIONS, MICRO_STEP)]

    def settle(self) -> None:
        """Pairs again, now that the weights have arrived, if the load had to go by paths.

        Keras may load an optimizer before some of its layers, and a user in two separate calls.
        """
        if self._doubt is None:
            return
        (snapshot, first, notice, progress), self._doubt = self._doubt, None
        if progress != self._progress():
            return
        var_states = self._state.var_states[: len(first.records)]
        evidence = Evidence(snapshot.values_were_saved, renumbered=True)
        with tf.init_scope():
            claim = _pair(snapshot, snapshot.records, [m.source for m in var_states], evidence)
            changed = {
                m
                for m, a, b in zip(var_states, first.records, claim.records, strict=True)
                if a is not b
            }
            if changed:
                self.held, self._unreported = list(snapshot.records), True
                self._in_same_order = claim.records == snapshot.records
                revised = self._replace(var_states, claim, changed)
                if revised.names != notice.names:
                    revised.give()
                self.claim_extras(list(self._state.variables))

    def _replace(
        self,
        var_states: Sequence[VariableState],
        claim: RestoreMatch,
        only: set[VariableState] | None = None,
    ) -> RestoreReport:
        """Overwrites the state of members that exist already."""
        state = self._state
        sources, specs = [m.source for m in var_states], [m.spec for m in var_states]
        entries = dict(zip(var_states, self.entries(sources, specs, claim), strict=True))
        chosen = [var_state for var_state in var_states if only is None or var_state in only]
        self._execute(state.write_entries({var_state: entries[var_state] for var_state in chosen}))
        return self.fill(var_states, claim, chosen, restart=True)

    # Arrivals

    def claim(self, variables: Sequence[Any]) -> RestoreMatch:
        """Changes nothing. Raises if state of format 1 is held, and does not fit."""
        if self.loaded is None or not self.held:
            return RestoreMatch([None] * len(variables), set(), True)
        evidence = Evidence(self.loaded.values_were_saved, renumbered=not self._state.var_states)
        return _pair(self.loaded, self.held, variables, evidence)

    def record_of(self, variable: Any) -> Record | None:
        """What is held for a variable that has not arrived."""
        by_position = self.loaded is not None and self.loaded.by_position
        return None if by_position else self.claim([variable]).records[0]

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """For an arrival that says nothing about which other variables there are."""
        unreported, self._unreported = self._unreported, False
        try:
            yield
        finally:
            self._unreported = unreported

    def preview(self, record: Record, spec: StateSpec) -> dict[str, tf.Tensor]:
        return conversion.convert(record, spec, self._fit(record, spec).names)

    def _fit(self, record: Record, spec: StateSpec) -> conversion.Fit:
        assert self.loaded is not None
        family = self.loaded.rules[0]["family"]
        return conversion.fit(record, spec, family, self.loaded.from_stock)

    def entries(
        self, variables: Sequence[Any], specs: Sequence[StateSpec], claim: RestoreMatch
    ) -> list[dict[str, float]]:
        """What the ledger holds for each of the variables, whether or not it has a record."""
        is_late = bool(self._updates) if self._unreported else bool(self._state.var_states)
        start = counters.NOT_STARTED if is_late else 0.0
        # Random streams are numbered as they would be had the saved run gone on.
        earlier = 0 if self._unreported else len(self._state.var_states)
        streams = itertools.count(earlier + len(self.held))
        found = []
        for spec, record in zip(specs, claim.records, strict=True):
            entry = dict.fromkeys((counters.FIRST_STEPS, counters.AVERAGE_STARTS), start)
            entry |= dict.fromkeys(
                (counters.LR_SCALES, counters.MARKS, *spec.config.rule.carried), 0.0
            )
            entry |= {} if record is None else self._fit(record, spec).entries
            stream = entry[counters.STREAMS] if counters.STREAMS in entry else next(streams)
            found.append(entry | {counters.STREAMS: float(stream - spec.index)})
        has_saved_scale = [entry[counters.LR_SCALES] != 0 for entry in found]
        for request in self.requests:
            for k in request.selects(variables, warn=not self._state.var_states):
                if not (request.yields and has_saved_scale[k]):
                    found[k][counters.LR_SCALES] = request.stored
        return found

    def fill(
        self,
        var_states: Sequence[VariableState],
        claim: RestoreMatch,
        chosen: Sequence[VariableState],
        restart: bool,
    ) -> RestoreReport:
        """Writes the arrays of the `chosen` members. `restart` also resets what has no record."""
        notice, writes = RestoreReport(), set(chosen)
        had_records = bool(self.held) and not (self.loaded and self.loaded.from_stock)
        for k, (var_state, record) in enumerate(zip(var_states, claim.records, strict=True)):
            fit = None if record is None else self._fit(record, var_state.spec)
            path = var_state.spec.path
            if k in claim.ambiguous:
                notice.add("ambiguous", path)
            elif fit is None and had_records and self._unreported:
                notice.add("afresh", path)
            elif fit is not None and not fit.resumes:
                notice.add("other rule", path)
            for name in fit.dropped if fit else ():
                notice.add("dropped", f"{path}/{name}")
            if var_state in writes:
                self._write(var_state, record, fit, restart)
        if self._unreported and not restart:
            self._in_same_order = claim.records == self.held
        given = set(claim.records)
        self.held = [record for record in self.held if record not in given]
        if self._unreported:
            for record in (record for record in self.held if not record.was_held):
                notice.add("unclaimed", record.identity.path or record.identity.key)
        # A record that has not started will miss the update with which it would have.
        for record in self.held:
            starts = record.entries.keys() & {counters.FIRST_STEPS, counters.AVERAGE_STARTS}
            record.entries |= {
                n: counters.NOT_STARTED for n in starts if record.entries[n] >= self._updates
            }
        self._unreported = False
        if self.loaded is not None:
            self.loaded.by_position = False
            self.loaded.values_were_saved |= claim.values_loaded
        return notice

    def _write(
        self,
        var_state: VariableState,
        record: Record | None,
        fit: conversion.Fit | None,
        restart: bool,
    ) -> None:
        prefix, values = f"{var_state.spec.index}_", {}
        for name in [n for n in self.held_arrays if n.startswith(prefix)] if restart else ():
            del self.held_arrays[name]
        with tf.device(var_state.variable.device):
            if record is not None and fit is not None:
                values = conversion.convert(record, var_state.spec, fit.names)
                extras = {n: a for n, a in record.arrays.items() if n.startswith(EXTRA)}
                self.held_arrays |= {prefix + n: a for n, a in extras.items() if fit.resumes}
                from_stock = self.loaded is not None and self.loaded.from_stock
                if from_stock and AVERAGE in var_state.arrays and AVERAGE not in values:
                    weights = tf.convert_to_tensor(var_state.weight)
                    values[AVERAGE] = tf.cast(weights, var_state.arrays[AVERAGE].dtype)
            ops = [op for n, v in values.items() for op in replicas.assign(var_state.arrays[n], v)]
            if restart:
                others = self._state.arrays_of(var_state).keys() - values.keys()
                ops += self._state.restart(
                    prefix + name for name in others if prefix + name not in self.held_arrays
                )
        self._execute(ops)

    def claim_extras(self, names: Sequence[str]) -> None:
        """Gives held values to the variables that a subclass or a wrapper has added."""
        notice = RestoreReport()
        for name in names:
            if name not in self.held_arrays:
                continue
            variable, value = self._state.variables[name], self.held_arrays.pop(name)
            # An array that belongs to no variable may yet be indexed by their positions.
            is_safe = self._in_same_order or not name.startswith(EXTRA) or not len(value.shape)
            if is_safe and tuple(value.shape) == tuple(variable.shape):
                self._execute(replicas.assign(variable, tf.cast(value, variable.dtype)))
            else:
                notice.add("dropped", name)
                self._execute(self._state.restart([name]))
        notice.give()

    def _execute(self, ops: list[Any]) -> None:
        pending = [op for op in ops if op is not None]
        if pending and not self.hand_over(pending):
            self._state.execute(pending)

    def forget(self, match: Match | None) -> None:
        """Drops what is held for the matching variables, or for None all of it."""
        self._doubt = None
        if match is None:
            self.loaded, self.held, self.held_arrays, self._unreported = None, [], {}, False
        elif self.loaded is not None and not self.loaded.by_position:
            claimed = set(self.claim(match.owned()).records)
            self.held = [
                record
                for record in self.held
                if record not in claimed and not match.finds(record.identity.path or "")
            ]


def _pair(
    snapshot: Snapshot, records: list[Record], variables: Sequence[Any], evidence: Evidence
) -> RestoreMatch:
    if not variables or not records:
        return RestoreMatch([None] * len(variables), set(), True)
    if snapshot.by_position:
        _check_positions(records, variables)
        return RestoreMatch(list(records), set(), True)
    pairing = matching.pair(
        [record.current_identity() for record in records],
        [matching.identify(variable) for variable in variables],
        evidence,
        values_were_saved=snapshot.values_were_saved,
        linked_only=snapshot.restored(),
    )
    found = [
        records[pairing.pairs[k]] if k in pairing.pairs else None for k in range(len(variables))
    ]
    return RestoreMatch(found, pairing.ambiguous, pairing.certain, pairing.values_loaded)


def _check_positions(records: list[Record], variables: Sequence[Any]) -> None:
    saved, now = [r.identity.shape for r in records], [tuple(v.shape) for v in variables]
    if saved == now:
        return
    difference = f"it is for {len(saved)} variables, but the optimizer has {len(now)}"
    if len(saved) == len(now):
        k = next(k for k, shape in enumerate(saved) if shape != now[k])
        path = matching.identify(variables[k]).path
        difference = f"for '{path}' the shape was {list(saved[k] or ())}, but is now {list(now[k])}"
    raise ValueError(
        f"The saved optimizer state does not fit: {difference}. It has format 1, which knows "
        "variables only by their order. Load it with the same variables, and save it again."
    )
