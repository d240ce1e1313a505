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
from tf_optim._backends.hooks import Hooks
from tf_optim._base import checks, compat, replicas, scalars, views
from tf_optim._rules.recipe import FixedError, Recipe
from tf_optim._spec.grouping import Match
from tf_optim._state import ledger, saving, scales, state, storage
from tf_optim._state.archive import Archive, Claim
from tf_optim._state.layout import Layout, lay_out
from tf_optim._state.member import Member
from tf_optim._state.snapshot import Manifest, Snapshot
from tf_optim._state.state import State
from tf_optim._step import buckets, gradients, local_sums, step
from tf_optim._step.buckets import Bucket
from tf_optim._step.inherited import Running
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.oddities import Oddities
from tf_optim._step.remembered import Remembered
from tf_optim._step.terms import Memberships, Rulebook
from tf_optim._step.turn import Clock, Turn
from tf_optim._step.watch import Watch


class Host(state.Maker, Protocol):
    """What a front end does for its engine."""

    def _variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of the strategy in which the optimizer was made, unless one is active."""

    def _update_counter(self) -> tf.Variable: ...

    def _expects_overflow(self) -> bool:
        """Whether float16 gradients or a loss scaler are in use."""


class Engine:
    def __init__(self, host: Host, recipe: Recipe) -> None:
        self._host, self.recipe = host, recipe
        self.rulebook = Rulebook(recipe)
        self._state = State(host)
        self.archive = Archive(self._state, lambda: self.rulebook.recipes)
        self.buckets: list[Bucket] = []
        self.remembered: Remembered | None = None
        self.running = Running()
        self.swaps = weakref.WeakSet[Any]()  # that hold the average in place of the weights
        self.watch: Watch | None = None  # once built, except in a TensorFlow 1 graph
        self.choices: dict[int, Choice] = {}  # by bucket: that of its latest step, or its first
        self.lock = threading.RLock()
        self._places: dict[int, tuple[int, int]] = {}  # bucket and row, by the variable's id
        self._oddities = Oddities()
        self._overflow_at_build = False
        self._listen()

    # State

    @property
    def state(self) -> State:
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

    def settled(self) -> State:
        """The state, for a use that needs each variable to have its own."""
        self.archive.settle()
        return self.state

    def gather(self) -> None:
        """Before a save, gives each replica what only the others have accumulated."""
        local_sums.make_whole(self.buckets)

    @contextlib.contextmanager
    def _creating(self) -> Iterator[None]:
        with self.lock, compat.outside_traces(), self._host._variable_scope():
            yield

    def share_counter(self) -> None:
        self._state.share(state.ITERATIONS, *_zeroable(self._host._update_counter()))

    def _share_rates(self) -> None:
        for number, recipe in enumerate(self.rulebook.recipes):
            name, rate = state.of_recipe(number, state.LEARNING_RATE), recipe.owner._rate_variable()
            if rate is None:
                self._state.unshare(name)
            else:
                self._state.share(name, rate)

    def _create_tuners(self) -> None:
        for number, recipe in enumerate(self.rulebook.recipes):
            for name, value in recipe.rule.initial_scalars(recipe.first_rate).items():
                name = state.of_recipe(number, state.TUNER + name)
                if name not in self._state.shared:
                    self._state.create_shared(name, value)

    def other_variables(self) -> list[tf.Variable]:
        """What a step reads or writes that is not part of the state."""
        values = [*self.watch.variables] if self.watch else []
        for recipe in self.rulebook.recipes:
            values += [*map(recipe.get, recipe.names()), *recipe.variables.values()]
            values += [group.learning_rate for group in recipe.options.groups]
        return [views.unwrap(value) for value in values if views.is_variable(value)]

    def arrays(self) -> dict[str, tf.Variable]:
        return saving.arrays(self.state, self.archive)

    def manifest(self) -> Manifest:
        return saving.describe(
            self._state, self.archive, self.rulebook.recipes, self.rulebook.patterns
        )

    def load(self, saved: Snapshot, restore: compat.Restore | None = None) -> None:
        self.state  # noqa: B018 (creates what is shared)
        with self._creating():
            self.archive.hand_over = restore.add_ops if restore else lambda ops: False
            claim = self.archive.load(saved)
            # Saved state knows its variables better than a config does.
            if self.built and self._trusts(saved.patterns):
                pairs = zip(self._state.members, claim.records, strict=True)
                known = [(r and r.memberships) or m.layout.terms.memberships for m, r in pairs]
                with contextlib.suppress(FixedError):
                    self._lay_out_again(self.rulebook, known)

    def reset(self, match: Match | None) -> None:
        members = self.settled().members
        chosen = None if match is None else match.selects([m.source for m in members], self.built)
        self.archive.forget(match)
        self._state.reset(None if chosen is None else [members[k] for k in sorted(chosen)])
        if self.watch and match is None:
            self.watch.reset()

    def set_lr_scale(self, match: Match, value: Any) -> None:
        members = self.settled().members if self.built else []
        stored = ledger.encode_scale(value)
        if tf.executing_eagerly() or checks.is_number(value):
            request = scales.Request(match, [], float(stored))
            self.archive.requests = scales.added(self.archive.requests, request)
        elif not members:
            raise ValueError("Build the optimizer before a traced `set_lr_scale` with a tensor.")
        if tf.distribute.get_replica_context() and tf.distribute.has_strategy():
            members = [m for bucket in self.buckets for m in bucket.local().members]
        chosen = match.selects([member.source for member in members], self.built)
        entries = {members[k]: {ledger.LR_SCALES: stored} for k in chosen}
        self._state.execute(self._state.write_entries(entries))

    # Settings

    def _listen(self) -> None:
        for recipe in self.rulebook.recipes:
            recipe.users.add(self)

    def refresh(self) -> None:
        """Takes up changed settings. Once there is state, only those that leave it as it is."""
        rulebook, members = Rulebook(self.recipe), self._state.members
        for number, recipe in enumerate(rulebook.recipes):
            shapes = {n: v.shape for n, v in recipe.rule.initial_scalars(1.0).items()}
            kept = {n: tuple(v.shape) for n, v in self._state.tuner(number).items()}
            if kept and kept != shapes:
                raise FixedError("The state that is kept cannot change now.")
        known = [member.layout.terms.memberships for member in members]
        if members and rulebook.selectors != self.rulebook.selectors:
            known = rulebook.resolve([member.source for member in members], warn=True)
        self._lay_out_again(rulebook, known)
        self._listen()
        if self.has_state:
            with self._creating():
                self._share_rates()
                self._create_tuners()

    def _lay_out_again(self, rulebook: Rulebook, memberships: Sequence[Memberships]) -> None:
        members = []
        for member, own in zip(self._state.members, memberships, strict=True):
            layout = lay_out(member.layout.index, member.source, rulebook.terms(own))
            if _kept(layout) != _kept(member.layout):
                raise FixedError("The state that is kept cannot change now.")
            members.append(dataclasses.replace(member, layout=layout))
        remade = [
            Bucket(
                rulebook.recipes[old.terms.recipe], [members[m.layout.index] for m in old.members]
            )
            for old in self.buckets
        ]
        self.choices = {k: bucket.runner()[0] for k, bucket in enumerate(remade)}
        self._state.enrol(members)
        self.rulebook, self.buckets = rulebook, remade

    def _trusts(self, patterns: Any) -> bool:
        """Whether memberships that were resolved from these patterns hold here."""
        remembered = self.remembered
        return remembered is not None and patterns == remembered.patterns == self.rulebook.patterns

    # Variables

    def unknown(self, variables: Sequence[Any]) -> list[Any]:
        if self._places.keys() >= set(map(id, variables)):
            return []
        others = [variable for variable in variables if id(variable) not in self._places]
        return [variable for variable in others if self._state.find(variable) is None]

    def admit(self, variables: Sequence[Any]) -> None:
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
                terms = map(self.rulebook.terms, self._memberships(new, claim, warn=not self.built))
                first = len(self._state.members)
                layouts = [
                    lay_out(first + k, *pair) for k, pair in enumerate(zip(new, terms, strict=True))
                ]
                members = self._add_buckets(new, layouts, self.archive.entries(new, layouts, claim))
                self._overflow_at_build |= self._host._expects_overflow()
                self.archive.fill(members, claim, members, restart=False).give()

    def _memberships(self, variables: Sequence[Any], claim: Claim, warn: bool) -> list[Memberships]:
        known: dict[int, Memberships] = {}
        if self.remembered is not None and self._trusts(self.remembered.patterns):
            known = self.remembered.recall(variables, is_first=not self.built)
        if self.archive.loaded is not None and self._trusts(self.archive.loaded.patterns):
            known |= {k: r.memberships for k, r in enumerate(claim.records) if r and r.memberships}
        found = self.rulebook.resolve(variables, warn and not known)
        return [known.get(k, own) for k, own in enumerate(found)]

    def _add_buckets(
        self, variables: Sequence[Any], layouts: Sequence[Layout], entries: Sequence[Any]
    ) -> list[Member]:
        kinds: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for row in zip(variables, layouts, entries, strict=True):
            kinds[buckets.kind_of(*row[:2])].append(row)
        # A backend that was asked for and is missing raises here, before anything is made.
        chosen = [
            buckets.backend_for(views.unwrap(v).device, layout)
            for (v, layout, _), *_ in kinds.values()
        ]
        made = [self._state.add_bucket(*zip(*rows, strict=True)) for rows in kinds.values()]
        self._state.enrol(member for members in made for member in members)
        if self.watch is None and tf.executing_eagerly():
            self.watch = Watch(self._state.shared[state.ITERATIONS])
        for members, choice in zip(made, chosen, strict=True):
            if self.watch:
                self.watch.add_bucket(members)
            number = len(self.buckets)
            self.choices[number] = choice
            self.buckets = [
                *self.buckets,
                Bucket(self.rulebook.recipes[members[0].layout.terms.recipe], members),
            ]
            self._places |= {id(member.source): (number, member.row) for member in members}
        return self._state.members[-len(variables) :]

    def place_of(self, variable: Any) -> tuple[int, int]:
        """A variable's bucket and row."""
        if id(variable) in self._places:
            return self._places[id(variable)]
        member = self._state.find(variable)
        if member is None and not self.built:
            raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
        if member is None:
            raise ValueError(
                f"Unknown variable '{views.path_of(variable)}': the optimizer has no state for it. "
                "Pass it to `build`, or take a step with it."
            )
        return self._places[id(member.source)]

    def member(self, variable: Any) -> Member:
        self.archive.settle()
        number, row = self.place_of(variable)
        return self.buckets[number].members[row]

    def read(self, variable: Any) -> dict[str, tf.Tensor]:
        """A variable's decoded state, also while that is loaded and waits for it."""
        self.archive.settle()
        record = self.archive.record_of(variable) if self.unknown([variable]) else None
        if record is None:
            member = self.member(variable)
            extras = {name: tf.convert_to_tensor(extra) for name, extra in member.extras.items()}
            return storage.decoded(member.arrays, member.layout) | extras
        (memberships,) = self._memberships([variable], Claim([record], set(), True), warn=False)
        layout = lay_out(0, variable, self.rulebook.terms(memberships))
        return storage.decoded(self.archive.preview(record, layout), layout)

    # Steps

    @property
    def skips_nonfinite(self) -> bool:
        options = self.recipe.options
        if options.skip_nonfinite != "auto":
            return bool(options.skip_nonfinite)
        tunes = any(recipe.rule.sums_pass == "measure" for recipe in self.rulebook.recipes)
        overflow = self._overflow_at_build or self._host._expects_overflow()
        return any(each.global_clipnorm for each in self.rulebook.options) or tunes or overflow

    def summed(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The gradients of all replicas together, except those that are accumulated locally."""
        replicas.check_context(self._state.members[0].variable)
        if replicas.count() == 1:
            return list(grads)
        largest = {
            k: self.member(variables[k]).layout.takes_gradient
            for k, g in enumerate(grads)
            if g is not None
        }
        if self.recipe.options.sums_locally:
            local_sums.check_strategy(self._state.members[0])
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
        replicas.check_context(self._state.members[0].variable)
        own = [bucket.local() for bucket in self.buckets]
        by_bucket = self._sorted_into_buckets(own, grads, variables)
        self._oddities.dense_tables(own, by_bucket)
        self._run(own, by_bucket, scaling, divisor, hooks, flushing=False)

    def flush(self, hooks: Hooks | None) -> None:
        """On one replica, makes an update from the micro-steps so far, if there are any."""
        own = [bucket.local() for bucket in self.buckets]
        self._run(own, [[None] * len(b.members) for b in own], None, 1.0, hooks, flushing=True)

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
        if replicas.is_bystander(self._state.members[0].variable):
            return
        self.archive.traced |= not tf.executing_eagerly()
        if not compat.in_export():
            self.choices |= {k: bucket.runner()[0] for k, bucket in enumerate(own)}
        tuners = {
            number: {name: views.local(v) for name, v in self._state.tuner(number).items()}
            for number, recipe in enumerate(self.rulebook.recipes)
            if recipe.rule.sums_pass == "measure"
        }
        counters = {name: views.local(shared[name]) for name in (state.ITERATIONS, *state.COUNTERS)}
        guarded = self.skips_nonfinite or scaling is not None
        common = step.Shared(
            *(self.recipe.options, counters, tuners, guarded, scaling, divisor, hooks),
            *(self.running, self.recipe.read, self.watch, flushing),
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
        by_bucket: list[list[Any]] = [[None] * len(bucket.members) for bucket in own]
        missing = []
        for (number, row), gradient in zip(places, grads, strict=True):
            layout = own[number].members[row].layout
            if gradient is not None:
                by_bucket[number][row] = gradients.prepared(gradient, layout)
            elif self.recipe.options.zero_grads and not layout.takes_gradient:
                by_bucket[number][row] = tf.zeros(layout.shape, layout.dtype)
            else:
                missing.append(layout)
        if len(missing) == len(variables):
            raise ValueError(
                f"No gradients provided for any variable: {[x.path for x in missing]}."
            )
        self._oddities.missing(missing)
        return by_bucket

    def next_turn(self, number: int) -> Turn:
        """A bucket's part in the next update, as far as that is known before its gradients."""
        bucket, shared = self.buckets[number].local(), self.settled().shared
        turn = Turn(bucket, Clock.read(views.local(shared[state.ITERATIONS])), self.recipe.read)
        tuner = {name: views.local(v) for name, v in self._state.tuner(bucket.terms.recipe).items()}
        turn.tuned = step.read_tuner(bucket.recipe, tuner)
        return turn

    def apply_rule_alone(self, gradient: Any, variable: Any, rate: Any, decays: bool) -> tf.Tensor:
        """The rule on one variable, for a wrapper that runs the step by itself."""
        number, row = self.place_of(variable)
        turn = self.next_turn(number)
        call, member = turn.call(Settings()), turn.bucket.members[row]
        # The rate replaces the optimizer's own, and the groups' settings still hold.
        rate = (
            turn.rates(rate).rate[row] if rate is not None and turn.recipe is self.recipe else None
        )
        weight_decay = call.settings.weight_decay if decays else 0.0
        call = call._replace(settings=call.settings._replace(weight_decay=weight_decay))
        start = tf.IndexedSlices([scalars.tensor(turn.clock.count)], [row])
        member.ledger.variables[ledger.FIRST_STEPS].scatter_min(start)
        sums = turn.apply_rule(member, gradient, call, rate)
        with tf.control_dependencies([sums]):
            for name, values in turn.carried_after(True).items():
                own = tf.IndexedSlices(scalars.tensor(values)[row : row + 1], [row])
                member.ledger.variables[name].scatter_update(own)
        return sums


def _kept(layout: Layout) -> Any:
    """What cannot change while a variable has state."""
    rule = layout.terms.rule
    fixed = [rule.part, layout.terms.options.sums_locally, *(getattr(rule, n) for n in rule.fixed)]
    return layout.arrays, layout.cuts, layout.packed_gate, layout.terms.recipe, rule.meaning, fixed


def _zeroable(variable: tf.Variable) -> tuple[tf.Variable, state.Initial]:
    return variable, lambda: tf.zeros([], variable.dtype)


def _refuse_repeats(keys: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(set(keys)) != len(keys):
        repeated = variables[keys.index(collections.Counter(keys).most_common(1)[0][0])]
        raise ValueError(f"Variable '{views.path_of(repeated)}' is listed twice.")
