"""An optimizer without a front end: its buckets, and what they share."""

import collections
import contextlib
import dataclasses
import itertools
import operator
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_optim._backends.call import Plain, Settings
from tf_optim._backends.choice import Choice
from tf_optim._backends.python_rule import Hooks
from tf_optim._base import checks, compat, replicas, scalars, views
from tf_optim._checkpoint import lr_scales, saving
from tf_optim._checkpoint.restore import DeferredRestore, RestoreMatch
from tf_optim._checkpoint.snapshot import Manifest, Snapshot
from tf_optim._config.grouping import Match
from tf_optim._rules.recipe import OptimizerConfig, StateChangeError
from tf_optim._state import counters, state, storage
from tf_optim._state.spec import StateSpec, make_spec
from tf_optim._state.state import OptimizerState
from tf_optim._state.variable import VariableState
from tf_optim._step import accumulation, buckets, gradients, step
from tf_optim._step.bucket_step import BucketStep, Clock
from tf_optim._step.buckets import Bucket
from tf_optim._step.gradient_warnings import GradientWarnings
from tf_optim._step.inherited import Running
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.resolver import GroupResolver, Memberships
from tf_optim._step.saved_groups import SavedGroups
from tf_optim._step.stats import GradientStats


class Host(state.Maker, Protocol):
    """What a front end does for its engine."""

    def _variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of the strategy in which the optimizer was made, unless one is active."""

    def _update_counter(self) -> tf.Variable: ...

    def _expects_overflow(self) -> bool:
        """Whether float16 gradients or a loss scaler are in use."""


class Engine:
    def __init__(self, host: Host, recipe: OptimizerConfig) -> None:
        self._host, self.recipe = host, recipe
        self.resolver = GroupResolver(recipe)
        self._state = OptimizerState(host)
        self.archive = DeferredRestore(self._state, lambda: self.resolver.recipes)
        self.buckets: list[Bucket] = []
        self.remembered: SavedGroups | None = None
        self.running = Running()
        self.swaps = weakref.WeakSet[Any]()  # that hold the average in place of the weights
        self.stats: GradientStats | None = None  # once built, except in a TensorFlow 1 graph
        self.choices: dict[int, Choice] = {}  # by bucket: that of its latest step, or its first
        self.lock = threading.RLock()
        self._places: dict[int, tuple[int, int]] = {}  # bucket and row, by the variable's id
        self._oddities = GradientWarnings()
        self._overflow_at_build = False
        self._listen()

    # State

    @property
    def state(self) -> OptimizerState:
        """What is shared waits for its first use, since an OptimizerV2 may enter its scope late."""
        if not self._state.shared:
            with self._creating():
                self.share_counter()
                self._share_rates()
                for name, value in state.COUNTERS.items():
                    self._state.create_shared(name, value)
                self._create_tuners()
        return self._state

    @property
    def has_state(self) -> bool:
        return bool(self._state.shared)

    @property
    def built(self) -> bool:
        return bool(self.buckets)

    @property
    def is_traced(self) -> bool:
        return self.archive.traced

    def settled(self) -> OptimizerState:
        """The state, for a use that needs each variable to have its own."""
        self.archive.settle()
        return self.state

    def gather(self) -> None:
        """Before a save, gives each replica what only the others have accumulated."""
        accumulation.make_whole(self.buckets)

    @contextlib.contextmanager
    def _creating(self) -> Iterator[None]:
        with self.lock, compat.outside_traces(), self._host._variable_scope():
            yield

    def share_counter(self) -> None:
        self._state.share(state.ITERATIONS, *_zeroable(self._host._update_counter()))

    def _share_rates(self) -> None:
        for number, recipe in enumerate(self.resolver.recipes):
            name, learning_rate = (
                state.of_recipe(number, state.LEARNING_RATE),
                recipe.owner._rate_variable(),
            )
            if learning_rate is None:
                self._state.unshare(name)
            else:
                self._state.share(name, learning_rate)

    def _create_tuners(self) -> None:
        for number, recipe in enumerate(self.resolver.recipes):
            for name, value in recipe.rule.initial_scalars(recipe.initial_lr).items():
                name = state.of_recipe(number, state.TUNER + name)
                if name not in self._state.shared:
                    self._state.create_shared(name, value)

    def other_variables(self) -> list[tf.Variable]:
        """What a step reads or writes that is not part of the state."""
        values = [*self.stats.variables] if self.stats else []
        for recipe in self.resolver.recipes:
            values += [*map(recipe.get, recipe.names()), *recipe.variables.values()]
            values += [group.learning_rate for group in recipe.options.groups]
        return [views.unwrap(value) for value in values if views.is_variable(value)]

    def arrays(self) -> dict[str, tf.Variable]:
        return saving.arrays(self.state, self.archive)

    def manifest(self) -> Manifest:
        return saving.describe(
            self._state, self.archive, self.resolver.recipes, self.resolver.patterns
        )

    def load(self, saved: Snapshot, restore: compat.Restore | None = None) -> None:
        self.state  # noqa: B018 (creates what is shared)
        with self._creating():
            self.archive.hand_over = restore.add_ops if restore else lambda ops: False
            claim = self.archive.load(saved)
            # Saved state knows its variables better than a config does.
            if self.built and self._trusts(saved.patterns):
                pairs = zip(self._state.var_states, claim.records, strict=True)
                known = [(r and r.memberships) or m.spec.config.memberships for m, r in pairs]
                with contextlib.suppress(StateChangeError):
                    self._lay_out_again(self.resolver, known)

    def reset(self, match: Match | None) -> None:
        var_states = self.settled().var_states
        chosen = (
            None if match is None else match.selects([m.source for m in var_states], self.built)
        )
        self.archive.forget(match)
        self._state.reset(None if chosen is None else [var_states[k] for k in sorted(chosen)])
        if self.stats and match is None:
            self.stats.reset()

    def set_lr_scale(self, match: Match, value: Any) -> None:
        var_states = self.settled().var_states if self.built else []
        stored = counters.encode_scale(value)
        if tf.executing_eagerly() or checks.is_number(value):
            request = lr_scales.Request(match, [], float(stored))
            self.archive.requests = lr_scales.added(self.archive.requests, request)
        elif not var_states:
            raise ValueError("Build the optimizer before a traced `set_lr_scale` with a tensor.")
        if tf.distribute.get_replica_context() and tf.distribute.has_strategy():
            var_states = [m for bucket in self.buckets for m in bucket.local().var_states]
        chosen = match.selects([var_state.source for var_state in var_states], self.built)
        entries = {var_states[k]: {counters.LR_SCALES: stored} for k in chosen}
        self._state.execute(self._state.write_entries(entries))

    # Settings

    def _listen(self) -> None:
        for recipe in self.resolver.recipes:
            recipe.users.add(self)

    def refresh(self) -> None:
        """Takes up changed settings. Once there is state, only those that leave it as it is."""
        resolver, var_states = GroupResolver(self.recipe), self._state.var_states
        for number, recipe in enumerate(resolver.recipes):
            shapes = {n: v.shape for n, v in recipe.rule.initial_scalars(1.0).items()}
            kept = {n: tuple(v.shape) for n, v in self._state.tuner(number).items()}
            if kept and kept != shapes:
                raise StateChangeError("The state that is kept cannot change now.")
        known = [var_state.spec.config.memberships for var_state in var_states]
        if var_states and resolver.selectors != self.resolver.selectors:
            known = resolver.resolve([var_state.source for var_state in var_states], warn=True)
        self._lay_out_again(resolver, known)
        self._listen()
        if self.has_state:
            with self._creating():
                self._share_rates()
                self._create_tuners()

    def _lay_out_again(self, resolver: GroupResolver, memberships: Sequence[Memberships]) -> None:
        var_states = []
        for var_state, own in zip(self._state.var_states, memberships, strict=True):
            spec = make_spec(var_state.spec.index, var_state.source, resolver.terms(own))
            if _kept(spec) != _kept(var_state.spec):
                raise StateChangeError("The state that is kept cannot change now.")
            var_states.append(dataclasses.replace(var_state, spec=spec))
        remade = [
            Bucket(
                resolver.recipes[old.config.recipe],
                [var_states[m.spec.index] for m in old.var_states],
            )
            for old in self.buckets
        ]
        self.choices = {k: bucket.runner()[0] for k, bucket in enumerate(remade)}
        self._state.register(var_states)
        self.resolver, self.buckets = resolver, remade

    def _trusts(self, patterns: Any) -> bool:
        """Whether memberships that were resolved from these patterns hold here."""
        remembered = self.remembered
        return remembered is not None and patterns == remembered.patterns == self.resolver.patterns

    # Variables

    def unknown(self, variables: Sequence[Any]) -> list[Any]:
        if self._places.keys() >= set(map(id, variables)):
            return []
        others = [variable for variable in variables if id(variable) not in self._places]
        return [variable for variable in others if self._state.find(variable) is None]

    def add_variables(self, variables: Sequence[Any]) -> None:
        """Creates the state of those that are new, as new buckets. The others keep theirs."""
        with self.lock:
            new = self.unknown(variables)
            _refuse_repeats([views.key_of(variable) for variable in variables], variables)
            if not new:
                return
            counter = self.settled().shared[state.ITERATIONS]
            with self._creating():
                replicas.check_placement([views.unwrap(variable) for variable in new], counter)
                claim = self.archive.claim(new)
                config = map(
                    self.resolver.terms, self._memberships(new, claim, warn=not self.built)
                )
                first = len(self._state.var_states)
                specs = [
                    make_spec(first + k, *pair)
                    for k, pair in enumerate(zip(new, config, strict=True))
                ]
                var_states = self._add_buckets(new, specs, self.archive.entries(new, specs, claim))
                self._overflow_at_build |= self._host._expects_overflow()
                self.archive.fill(var_states, claim, var_states, restart=False).give()

    def _memberships(
        self, variables: Sequence[Any], claim: RestoreMatch, warn: bool
    ) -> list[Memberships]:
        known: dict[int, Memberships] = {}
        if self.remembered is not None and self._trusts(self.remembered.patterns):
            known = self.remembered.recall(variables, is_first=not self.built)
        if self.archive.loaded is not None and self._trusts(self.archive.loaded.patterns):
            known |= {k: r.memberships for k, r in enumerate(claim.records) if r and r.memberships}
        found = self.resolver.resolve(variables, warn and not known)
        return [known.get(k, own) for k, own in enumerate(found)]

    def _add_buckets(
        self, variables: Sequence[Any], specs: Sequence[StateSpec], entries: Sequence[Any]
    ) -> list[VariableState]:
        kinds: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for row in zip(variables, specs, entries, strict=True):
            kinds[buckets.kind_of(*row[:2])].append(row)
        # A backend that was asked for and is missing raises here, before anything is made.
        chosen = [
            buckets.backend_for(views.unwrap(v).device, spec) for (v, spec, _), *_ in kinds.values()
        ]
        made = [self._state.add_bucket(*zip(*rows, strict=True)) for rows in kinds.values()]
        self._state.register(var_state for var_states in made for var_state in var_states)
        if self.stats is None and tf.executing_eagerly():
            self.stats = GradientStats(self._state.shared[state.ITERATIONS])
        for var_states, choice in zip(made, chosen, strict=True):
            if self.stats:
                self.stats.add_bucket(var_states)
            number = len(self.buckets)
            self.choices[number] = choice
            self.buckets = [
                *self.buckets,
                Bucket(self.resolver.recipes[var_states[0].spec.config.recipe], var_states),
            ]
            self._places |= {
                id(var_state.source): (number, var_state.row) for var_state in var_states
            }
        return self._state.var_states[-len(variables) :]

    def place_of(self, variable: Any) -> tuple[int, int]:
        """A variable's bucket and row."""
        if id(variable) in self._places:
            return self._places[id(variable)]
        var_state = self._state.find(variable)
        if var_state is None and not self.built:
            raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
        if var_state is None:
            raise ValueError(
                f"Unknown variable '{views.path_of(variable)}': the optimizer has no state for it. "
                "Pass it to `build`, or take a step with it."
            )
        return self._places[id(var_state.source)]

    def var_state(self, variable: Any) -> VariableState:
        self.archive.settle()
        number, row = self.place_of(variable)
        return self.buckets[number].var_states[row]

    def read(self, variable: Any) -> dict[str, tf.Tensor]:
        """A variable's decoded state, also while that is loaded and waits for it."""
        self.archive.settle()
        record = self.archive.record_of(variable) if self.unknown([variable]) else None
        if record is None:
            var_state = self.var_state(variable)
            extras = {name: tf.convert_to_tensor(extra) for name, extra in var_state.extras.items()}
            return storage.decoded(var_state.arrays, var_state.spec) | extras
        (memberships,) = self._memberships(
            [variable], RestoreMatch([record], set(), True), warn=False
        )
        spec = make_spec(0, variable, self.resolver.terms(memberships))
        return storage.decoded(self.archive.preview(record, spec), spec)

    # Steps

    @property
    def skips_nonfinite(self) -> bool:
        options = self.recipe.options
        if options.skip_nonfinite != "auto":
            return bool(options.skip_nonfinite)
        tunes = any(recipe.rule.sums_pass == "measure" for recipe in self.resolver.recipes)
        overflow = self._overflow_at_build or self._host._expects_overflow()
        return any(each.global_clipnorm for each in self.resolver.options) or tunes or overflow

    def summed(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The gradients of all replicas together, except those that are accumulated locally."""
        replicas.check_context(self._state.var_states[0].variable)
        if replicas.count() == 1:
            return list(grads)
        largest = {
            k: self.var_state(variables[k]).spec.takes_gradient
            for k, g in enumerate(grads)
            if g is not None
        }
        if self.recipe.options.sums_locally:
            accumulation.check_strategy(self._state.var_states[0])
            largest = {k: True for k in largest if largest[k]}
        given = [gradients.as_tensor(grads[k], variables[k]) for k in largest]
        totals = dict(zip(largest, replicas.combine(given, [*largest.values()]), strict=True))
        return [totals.get(k, gradient) for k, gradient in enumerate(grads)]

    def step(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        scaling: LossScaling | None = None,
        divisor: float = 1.0,
        hooks: Hooks | None = None,
    ) -> None:
        """Takes gradients that are summed over the replicas, of variables that were admitted."""
        self.settled()
        replicas.check_context(self._state.var_states[0].variable)
        own = [bucket.local() for bucket in self.buckets]
        by_bucket = self._sorted_into_buckets(own, grads, variables)
        self._oddities.dense_tables(own, by_bucket)
        self._run(own, by_bucket, scaling, divisor, hooks, flushing=False)

    def flush(self, hooks: Hooks | None) -> None:
        """On one replica, makes an update from the micro-steps so far, if there are any."""
        own = [bucket.local() for bucket in self.buckets]
        self._run(own, [[None] * len(b.var_states) for b in own], None, 1.0, hooks, flushing=True)

    def _run(
        self,
        own: Sequence[Bucket],
        by_bucket: Sequence[Sequence[Any]],
        scaling: LossScaling | None,
        divisor: float,
        hooks: Hooks | None,
        flushing: bool,
    ) -> None:
        shared = self.settled().shared
        if replicas.is_bystander(self._state.var_states[0].variable):
            return
        self.archive.traced |= not tf.executing_eagerly()
        if not compat.in_export():
            self.choices |= {k: bucket.runner()[0] for k, bucket in enumerate(own)}
        tuners = {
            number: {name: views.local(v) for name, v in self._state.tuner(number).items()}
            for number, recipe in enumerate(self.resolver.recipes)
            if recipe.rule.sums_pass == "measure"
        }
        scalar_state = {
            name: views.local(shared[name]) for name in (state.ITERATIONS, *state.COUNTERS)
        }
        guarded = self.skips_nonfinite or scaling is not None
        common = step.Shared(
            *(self.recipe.options, scalar_state, tuners, guarded, scaling, divisor, hooks),
            *(self.running, self.recipe.read, self.stats, flushing),
        )
        # Threads take turns. Replicas must not, since a hook may wait for the others.
        with self.lock if replicas.count() == 1 else contextlib.nullcontext():
            step.run(own, by_bucket, common)

    def _sorted_into_buckets(
        self, own: Sequence[Bucket], grads: Sequence[Any], variables: Sequence[Any]
    ) -> list[list[Any]]:
        sources = [source for bucket in own for source in bucket.sources]
        if len(sources) == len(variables) and all(map(operator.is_, sources, variables)):
            ends = list(itertools.accumulate((len(bucket.sources) for bucket in own), initial=0))
            plain: list[list[Any]] = [Plain(grads[a:b]) for a, b in itertools.pairwise(ends)]
            if all(map(Bucket.takes_as_they_are, own, plain)):
                return plain
        known = self._places
        places = [known.get(id(variable)) or self.place_of(variable) for variable in variables]
        _refuse_repeats(places, variables)
        by_bucket: list[list[Any]] = [[None] * len(bucket.var_states) for bucket in own]
        missing = []
        for (number, row), gradient in zip(places, grads, strict=True):
            spec = own[number].var_states[row].spec
            if gradient is not None:
                by_bucket[number][row] = gradients.prepared(gradient, spec)
            elif self.recipe.options.zero_grads and not spec.takes_gradient:
                by_bucket[number][row] = tf.zeros(spec.shape, spec.dtype)
            else:
                missing.append(spec)
        if len(missing) == len(variables):
            raise ValueError(
                f"No gradients provided for any variable: {[x.path for x in missing]}."
            )
        self._oddities.missing(missing)
        return by_bucket

    def next_turn(self, number: int) -> BucketStep:
        """A bucket's part in the next update, as far as that is known before its gradients."""
        bucket, shared = self.buckets[number].local(), self.settled().shared
        bucket_step = BucketStep(
            bucket, Clock.read(views.local(shared[state.ITERATIONS])), self.recipe.read
        )
        tuner = {
            name: views.local(v) for name, v in self._state.tuner(bucket.config.recipe).items()
        }
        bucket_step.tuned = step.read_tuner(bucket.recipe, tuner)
        return bucket_step

    def apply_rule_alone(
        self, gradient: Any, variable: Any, learning_rate: Any, decays: bool
    ) -> tf.Tensor:
        """The rule on one variable, for a wrapper that runs the step by itself."""
        number, row = self.place_of(variable)
        bucket_step = self.next_turn(number)
        call, var_state = bucket_step.call(Settings()), bucket_step.bucket.var_states[row]
        # The rate replaces the optimizer's own, and the groups' settings still hold.
        learning_rate = (
            bucket_step.rates(learning_rate).learning_rate[row]
            if learning_rate is not None and bucket_step.recipe is self.recipe
            else None
        )
        weight_decay = call.settings.weight_decay if decays else 0.0
        call = call._replace(settings=call.settings._replace(weight_decay=weight_decay))
        start = tf.IndexedSlices([scalars.tensor(bucket_step.clock.count)], [row])
        var_state.counters.variables[counters.FIRST_STEPS].scatter_min(start)
        sums = bucket_step.apply_rule(var_state, gradient, call, learning_rate)
        with tf.control_dependencies([sums]):
            for name, values in bucket_step.carried_after(True).items():
                own = tf.IndexedSlices(scalars.tensor(values)[row : row + 1], [row])
                var_state.counters.variables[name].scatter_update(own)
        return sums


def _kept(spec: StateSpec) -> Any:
    """What cannot change while a variable has state."""
    rule = spec.config.rule
    fixed = [rule.part, spec.config.options.sums_locally, *(getattr(rule, n) for n in rule.fixed)]
    return spec.arrays, spec.cuts, spec.packed_gate, spec.config.recipe, rule.state_kind, fixed


def _zeroable(variable: tf.Variable) -> tuple[tf.Variable, state.Initial]:
    return variable, lambda: tf.zeros([], variable.dtype)


def _refuse_repeats(keys: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(set(keys)) != len(keys):
        repeated = variables[keys.index(collections.Counter(keys).most_common(1)[0][0])]
        raise ValueError(f"Variable '{views.path_of(repeated)}' is listed twice.")
