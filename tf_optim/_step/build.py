"""Gives variables their state, and fits that state to a changed config."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._base import replicas, views
from tf_optim._checkpoint.restore import DeferredRestore, RestoreMatch
from tf_optim._config.resolver import GroupResolver, Memberships
from tf_optim._rules.base import Tuner
from tf_optim._state import bucket as buckets
from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import StateSpec, make_spec
from tf_optim._state.state import COUNTERS, ITERATIONS, TUNER, OptimizerState, of_optimizer
from tf_optim._state.stats import GradientStats


class StateChangeError(ValueError):
    """A new config would need other state than there is."""


def create_scalars(state: OptimizerState, resolver: GroupResolver) -> None:
    """Creates the counters and the tuners' state, where those are missing."""
    for name, value in COUNTERS.items():
        state.create_shared(name, value)
    for index, config in enumerate(resolver.configs):
        if isinstance(config.rule, Tuner):
            for name, array in config.rule.initial_scalars(config.initial_lr).items():
                state.create_shared(of_optimizer(index, TUNER + name), array)


def add_variables(
    state: OptimizerState,
    resolver: GroupResolver,
    restore: DeferredRestore,
    match: RestoreMatch,
    memberships: Sequence[Memberships],
) -> None:
    """Gives the variables of `match` new buckets. The others keep their state and their traces."""
    variables, first = match.variables, len(state.var_states)
    replicas.check_placement(list(map(views.unwrap, variables)), state.shared[ITERATIONS])
    configs = map(resolver.config_of, memberships)
    specs = [
        make_spec(k, *pair) for k, pair in enumerate(zip(variables, configs, strict=True), first)
    ]
    kinds: dict[Hashable, list[Any]] = collections.defaultdict(list)
    for variable, spec, entries in zip(
        variables, specs, restore.entries(match, specs), strict=True
    ):
        kinds[buckets.kind_of(variable, spec)].append((variable, spec, entries))
    # A backend that was asked for and is missing raises here, before anything is made.
    for (variable, spec, _), *_ in kinds.values():
        choice.for_variable(views.unwrap(variable).device, spec)
    made = []
    for number, rows in enumerate(kinds.values(), len(state.buckets)):
        sources, own_specs, own_entries = zip(*rows, strict=True)
        made.append(Bucket(state.create_bucket(sources, own_specs, own_entries, number)))
    state.set_buckets([*state.buckets, *made])
    if state.stats is None and tf.executing_eagerly():
        state.stats = GradientStats(state.shared[ITERATIONS])
    if state.stats is not None:
        for bucket in made:
            state.stats.add_bucket(bucket)
    restore.fill(match, state.var_states[first:]).warn()


def rebuilt_buckets(state: OptimizerState, old: GroupResolver, new: GroupResolver) -> list[Bucket]:
    """The same arrays under another config. It raises or returns, and changes nothing."""
    for index, config in enumerate(new.configs):
        wanted = config.rule.initial_scalars(1.0) if isinstance(config.rule, Tuner) else {}
        kept = {name: tuple(variable.shape) for name, variable in state.tuner(index).items()}
        if kept and kept != {name: array.shape for name, array in wanted.items()}:
            raise StateChangeError("The state that is kept cannot change now.")
    memberships = [var_state.spec.config.memberships for var_state in state.var_states]
    if memberships and not new.matches_like(old):
        memberships = new.memberships(state.candidates.variables, warn=True)
    var_states = []
    for var_state, own in zip(state.var_states, memberships, strict=True):
        spec = make_spec(var_state.spec.index, var_state.source, new.config_of(own))
        if _fixed_part(spec) != _fixed_part(var_state.spec):
            raise StateChangeError("The state that is kept cannot change now.")
        var_states.append(dataclasses.replace(var_state, spec=spec))
    remade = [Bucket([var_states[v.spec.index] for v in b.var_states]) for b in state.buckets]
    for bucket in remade:
        choice.latest_for(bucket)
    return remade


def _fixed_part(spec: StateSpec) -> Any:
    """What cannot change while a variable has state."""
    config, rule = spec.config, spec.config.rule
    own = [rule.part, rule.state_kind, *(getattr(rule, name) for name in rule.fixed)]
    shared = config.optimizer_index, config.options.sums_locally
    return spec.arrays, spec.cuts, spec.packed_gate, shared, own
