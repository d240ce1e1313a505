"""An optimizer without a front end: its settings, its state and its step."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.call import Member
from tf_optim._base import scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Rule, Tensors
from tf_optim._spec import grouping
from tf_optim._spec.options import Options
from tf_optim._state.layout import Layout, check_qspecs, lay_out, rule_with
from tf_optim._step import gradients, inheritance, manifest, replicas, selection, state
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.rates import NOT_SET, Overrides, Rates
from tf_optim._step.step import Step
from tf_optim._step.store import LEARNING_RATE, Initial, Store


class Host(Protocol):
    """What a front end does for its engine."""

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable: ...

    def _variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of the strategy in which the optimizer was made, unless one is active."""

    def _update_counter(self) -> tf.Variable: ...

    def _rate_source(self) -> Any:
        """The optimizer's rate: a variable, a schedule or a function."""

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor: ...

    def _expects_overflow(self) -> bool:
        """Whether float16 gradients or a loss scaler are in use."""


class Engine:
    def __init__(self, host: Host, rule: Rule, options: Options, learning_rate: Any) -> None:
        self._host, self._first_rate = host, learning_rate
        self._check(rule, options)
        self.rule, self.options = rule, options
        self.store = Store(rule)
        self.exclusions = selection.Exclusions()
        self.selection: selection.Selection | None = None  # may come from a config
        self.members: list[Member] = []
        self.overrides = Overrides([])
        self.backend_in_use: str | None = None
        self.backend_cache: dict[str, Any] = {}
        self._scalars: dict[str, tf.Variable] = {}
        self._positions: dict[str, int] = {}
        self._positions_by_id: dict[int, int] = {}
        self._replicas: dict[int, state.Replica] = {}
        self._queued_scales: list[tuple[grouping.Match, float]] = []
        self._reported_missing: set[int] = set()
        self._overflow_at_build = False
        scheduled = scalars.is_schedule(learning_rate) or any(
            map(grouping.has_schedule, options.groups)
        )
        if scheduled and options.micro_steps > 1:
            warnings.warn(
                f"With gradient_accumulation_steps={options.micro_steps}, tf_optim gives a "
                "schedule the number of updates, where Keras gives it the number of micro-steps.",
                stacklevel=4,
            )

    def _check(self, rule: Rule, options: Options) -> None:
        for name, value in (vars(rule) | vars(options)).items():
            if name != "lr_factor" and scalars.is_schedule(value):
                raise ValueError(
                    f"`{name}` takes no schedule. To change it while training, pass a "
                    f"`tf.Variable` or a function without arguments. Received: {value!r}"
                )
        rule.check(self._first_rate, options)
        for group in options.groups:
            rule_with(rule, grouping.settings_of(group))
        check_qspecs(rule, options)

    @property
    def built(self) -> bool:
        return bool(self.members)

    @property
    def scalars(self) -> dict[str, tf.Variable]:
        self.create_scalars()
        return self._scalars

    def create_scalars(self) -> None:
        """This waits for their first use, since an OptimizerV2 may enter its scope late."""
        if not self._scalars:
            with tf.init_scope(), self._host._variable_scope():
                self._create_scalars()

    def _create_scalars(self) -> None:
        counter, rate = self._host._update_counter(), self._host._rate_source()
        if views.is_variable(rate):
            self.store.add(LEARNING_RATE, views.unwrap(rate))
        tuner = self.rule.initial_scalars(self._first_rate)
        values = state.COUNTERS | {state.TUNER + name: value for name, value in tuner.items()}
        self._scalars = {state.ITERATIONS: self.store.add(state.ITERATIONS, counter)}
        self._scalars |= state.create_scalars(self.store, self._host._new_variable, values, counter)

    @property
    def skips_nonfinite(self) -> bool:
        wanted = self.options.skip_nonfinite
        if wanted != "auto":
            return bool(wanted)
        tunes = self.rule.sums_pass == "measure"
        overflow = self._overflow_at_build or self._host._expects_overflow()
        return bool(self.options.global_clipnorm) or tunes or overflow

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state, or if that exists, checks that it covers `variables`."""
        if self.built:
            self.positions(variables)
            return
        if not variables:
            return
        keys = [_key(variable) for variable in variables]
        _refuse_repeats(keys, variables)
        with tf.init_scope(), self._host._variable_scope():
            counter = self.scalars[state.ITERATIONS]
            replicas.check_placement([views.unwrap(v) for v in variables], counter)
            chosen = self.selection
            if chosen is None or not chosen.fits(variables, self.options):
                chosen = selection.resolve(variables, self.options, self.exclusions)
            layouts = lay_out(variables, self.rule, self.options, chosen)
            self.backend_in_use = self._choose_backend(variables, layouts)
            self.store.begin_build(self.rule, layouts)

            factory = self._host._new_variable
            scales = {state.LR_SCALES: np.full(len(variables), NOT_SET)}
            self._scalars |= state.create_scalars(self.store, factory, scales, counter)
            pairs = zip(variables, layouts, strict=True)
            self.members = [state.create_member(self.store, factory, *pair) for pair in pairs]
            self.selection, self.overrides = chosen, Overrides(layouts)
            self._positions = {key: index for index, key in enumerate(keys)}
            self._positions_by_id = {id(variable): k for k, variable in enumerate(variables)}
            self._overflow_at_build = self._host._expects_overflow()
            while self._queued_scales:
                self.set_lr_scale(*self._queued_scales.pop(0), everywhere=True)
            if self.store.inherited is not None:
                inheritance.fill(self.members, self.store.inherited)
                self.store.inherited = None

    def _choose_backend(self, variables: Sequence[Any], layouts: Sequence[Layout]) -> str:
        pairs = zip(variables, layouts, strict=True)
        kinds = {(views.unwrap(v).device, layout.dtype) for v, layout in pairs}
        return min(choice.choose(self.options.backend, *kind).name for kind in kinds)

    def reconfigure(self, rule: Rule, options: Options) -> None:
        """Changes settings. Once the state exists, only those that leave it as it is."""
        self._check(rule, options)
        layouts = None
        chosen = self.selection if _selectors(options) == _selectors(self.options) else None
        if self.built:
            variables = [member.source for member in self.members]
            if chosen is None:
                chosen = selection.resolve(variables, options, self.exclusions)
            layouts = lay_out(variables, rule, options, chosen)
        described = manifest.describe(rule, layouts)
        if self._scalars and described != self.store.manifest:
            raise ValueError("This setting decides which state is kept, so it cannot change now.")
        self.rule, self.options, self.store.manifest = rule, options, described
        self.selection, self.backend_cache = chosen, {}
        if layouts is not None:
            pairs = zip(self.members, layouts, strict=True)
            self.members = [dataclasses.replace(m, layout=layout) for m, layout in pairs]
            self.overrides, self._replicas = Overrides(layouts), {}

    def positions(self, variables: Sequence[Any]) -> list[int]:
        if not self.built:
            raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
        found = [self._positions_by_id.get(id(variable), -1) for variable in variables]
        for k, variable in enumerate(variables):
            if found[k] < 0:
                found[k] = self._positions.get(_key(variable), -1)
            if found[k] < 0:
                raise ValueError(
                    f"Unknown variable '{views.path_of(variable)}': the optimizer was built "
                    "for other variables. Build it with all of them first, or use a new optimizer. "
                    "To unfreeze layers later, start them at `lr_scale=0` and use `set_lr_scale`."
                )
        _refuse_repeats(found, variables)
        return found

    def member(self, variable: Any) -> Member:
        return self.members[self.positions([variable])[0]]

    def replica(self) -> state.Replica:
        """The running replica's view, or outside a replica the first one's."""
        key = id(views.local(self.scalars[state.ITERATIONS]))
        if key not in self._replicas:
            self._replicas[key] = state.Replica(self.members, self.scalars).local()
        return self._replicas[key]

    @tf.autograph.experimental.do_not_convert  # it takes seconds, and finds nothing to convert
    def step(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        *,
        summed: bool = False,
        scaling: LossScaling | None = None,
    ) -> None:
        """`summed` says that the caller has already combined the replicas' gradients."""
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        given = self._drop_missing(dict(zip(self.positions(variables), grads, strict=True)))
        weight = self.members[0].weight
        replicas.check_context(weight)
        if not summed and replicas.count() > 1:
            largest = [self.members[index].layout.takes_gradient for index in given]
            given = dict(zip(given, replicas.combine(list(given.values()), largest), strict=True))
        if replicas.is_bystander(weight):
            return
        step = Step(self, self.replica(), given, scaling)
        self.backend_in_use = min((b.name for _, b in step.batches), default=self.backend_in_use)
        step.run()

    def _drop_missing(self, offered: dict[int, Any]) -> dict[int, Any]:
        given, missing = {}, set()
        for index, gradient in offered.items():
            layout = self.members[index].layout
            if gradient is not None:
                given[index] = gradients.checked(gradient, layout)
            elif self.options.zero_grads and not layout.takes_gradient:
                given[index] = tf.zeros(layout.shape, layout.dtype)
            else:
                missing.add(index)
        if not missing <= self._reported_missing or not given:
            paths = [self.members[index].layout.path for index in sorted(missing)]
            if not given:
                raise ValueError(f"No gradients provided for any variable: {paths}.")
            self._reported_missing |= missing
            warnings.warn(
                f"Gradients do not exist for variables {paths}, so they are left as they are. "
                "Does the loss depend on them?",
                stacklevel=4,
            )
        return given

    def rates(self, replica: state.Replica, iterations: tf.Tensor, tuned: Tensors) -> Rates:
        def evaluate(rate: Any) -> Scalar:
            if scalars.is_schedule(rate):
                rate = self._host._call_schedule(rate, iterations)
            return scalars.read(rate)

        base = self.rule.base_rate(evaluate(self._host._rate_source()), tuned, evaluate)
        base = self.overrides.base_rates(base, evaluate)
        if self.options.decay:
            base = base / (1 + self.options.decay * tf.cast(iterations, tf.float64))
        scale = self.overrides.scales(replica.read(state.LR_SCALES))
        return Rates(base, scale, scale * base)

    def next_rates(self) -> np.ndarray:
        """Each variable's rate in the next update."""
        replica = self.replica()
        tuned = replica.read_tuner()
        return self.rates(replica, replica.read(state.ITERATIONS), tuned).rate.numpy()

    def set_lr_scale(self, match: grouping.Match, value: Any, everywhere: bool = False) -> None:
        if not self.built:
            self._queued_scales.append((match, value))
            return
        chosen = np.zeros(len(self.members), bool)
        chosen[selection.select(match, [member.source for member in self.members])] = True
        variable = self.scalars[state.LR_SCALES]
        if tf.distribute.get_replica_context() and tf.distribute.has_strategy() and not everywhere:
            variable = views.local(variable)
        replicas.assign(variable, scalars.select(chosen, value, tf.convert_to_tensor(variable)))


def _key(variable: Any) -> str:
    if not views.is_variable(variable):
        raise ValueError(f"The optimizer can only update variables. Received: {variable!r}")
    return views.key_of(variable)


def _refuse_repeats(keys: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(set(keys)) != len(keys):
        repeated = variables[keys.index(collections.Counter(keys).most_common(1)[0][0])]
        raise ValueError(f"Variable '{views.path_of(repeated)}' is listed twice.")


def _selectors(options: Options) -> tuple[Any, ...]:
    """The options on which a `Selection` depends."""
    patterns = options.include_in_weight_decay, options.exclude_from_weight_decay
    return options.groups, list(options.lr_map or {}), patterns
