"""An optimizer's construction, settings and state, for any Keras."""

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_optim._base import checks, compat, replicas, scalars, views
from tf_optim._checkpoint import messages
from tf_optim._checkpoint.restore import DeferredRestore, RestoreMatch
from tf_optim._checkpoint.saved_groups import SavedGroups
from tf_optim._config import grouping, resolver, unused
from tf_optim._config.averaging import Averaging, Ema
from tf_optim._config.optimizer import OptimizerConfig
from tf_optim._config.options import Options
from tf_optim._config.resolver import GroupResolver, Memberships
from tf_optim._config.selection import Exclusions
from tf_optim._keras import arguments, config, descriptors, extension_points, transformers
from tf_optim._keras.arguments import TRANSFORMERS
from tf_optim._keras.own_attributes import OwnAttributes
from tf_optim._keras.subclass_state import SubclassState
from tf_optim._rules.base import Constructor, Rule
from tf_optim._rules.custom import CustomRule
from tf_optim._state.state import (
    ITERATIONS,
    LEARNING_RATE,
    MICRO_STEP,
    SKIPPED_STEPS,
    Initial,
    OptimizerState,
    VariableFactory,
    of_optimizer,
)
from tf_optim._step import build, gradients
from tf_optim._step.eager import EagerSteps
from tf_optim._step.inputs import RoundedSetting

_EXCLUDE = "exclude_from_weight_decay"


class OptimizerBase(Constructor, grouping.GroupOptimizer, OwnAttributes, compat.Branch):
    """A `Constructor` supplies the rule, and an adapter the stock base class."""

    _rule: ClassVar[type[Rule]] = CustomRule
    _front_end: ClassVar[str]
    _keras: ClassVar[Any]
    _trailing: ClassVar[tuple[str, ...]]  # what the stock class takes by position, at the end
    _only_here: ClassVar[dict[str, Any]] = {}  # this adapter's own arguments, with their defaults
    _overrides: ClassVar[list[str]] = []
    _namespace: ClassVar[str] = ""  # before the class's name in a config

    # Keras would wrap and track some of these, so `_store` sets them.
    _own_config: OptimizerConfig
    _resolver: GroupResolver
    _restore: DeferredRestore
    _eager_steps: EagerSteps
    _transformers: list[Any]
    _thread_lock: threading.RLock
    _users: "weakref.WeakSet[OptimizerBase]"  # the optimizers whose steps use this config
    _hyper_variables: dict[str, tf.Variable]  # in which an OptimizerV2 keeps numbers of its config
    _saved_groups: SavedGroups | None = None
    _postponed: Sequence[Any] = ()  # variables whose build waits for their weights
    _is_traced = False
    _in_own_wrapper = False
    _overflow_at_build = False
    gradient_transformers: list[Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "_points"):  # it has no adapter yet
            return
        cls._overrides = [n for n in extension_points.overridden(cls, cls._points) if n[:2] != "__"]
        if extension_points.is_ours(cls):
            cls._spell_out_arguments()
        cls._list_names()

    @classmethod
    def _spell_out_arguments(cls) -> None:
        shared = arguments.shared_defaults(cls._only_here) | cls._defaults
        # An editor would take an assignment for the class's constructor, and show its `*args`.
        type.__setattr__(cls, "__init__", arguments.spelt_out(cls.__init__, cls._trailing, shared))
        if cls._rule is CustomRule:
            cls.__doc__ = arguments.docstring(cls.__doc__, None, cls.__init__)
        else:
            cls.__doc__ = arguments.docstring(cls.__bases__[0].__doc__, cls._rule, cls.__init__)
        for name in [*checks.field_names(cls._rule), *checks.field_names(Options), TRANSFORMERS]:
            if name != _EXCLUDE:  # a `SettingAndMethod`
                setattr(cls, name, descriptors.Setting(name))

    def _store(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def _construct(self, given: dict[str, Any]) -> None:
        cls = type(self)
        extension_points.check(cls, self._points, has_rule=self._rule is not CustomRule)
        given = self._as_in_family(given | {"options": dict(given["options"])})
        shared = arguments.shared_defaults(self._only_here)
        values = self._defaults | arguments.gather(cls.__name__, given, self._trailing, shared)
        # A config may be passed to the constructor as it is.
        values = config.revived(cls, {**values, **given} if "resolved" in values else values, None)
        given |= {name: values[name] for name in given.keys() & values.keys()}
        learning_rate = _checked_lr(given["learning_rate"]) if "learning_rate" in given else None
        rule = self._rule(**{name: given[name] for name in checks.field_names(self._rule)})
        values[_EXCLUDE], excluded = _patterns_and_objects(values.get(_EXCLUDE))
        options = Options(**{n: values[n] for n in checks.field_names(Options) if n in values})
        functions = transformers.check(values.get(TRANSFORMERS))
        self._check_options(options)
        for name in filter(values.get, config.FUNCTIONS):
            options.check_micro_steps_are_summed(f"`{name}`")
        resolver.warn_of_micro_steps(options, learning_rate)
        self._store(
            _own_config=OptimizerConfig(
                cls.__name__, rule, options, learning_rate, Exclusions(excluded)
            )
        )
        self._start_stock_base(learning_rate, values)
        self._store(_transformers=functions, _hyper_variables={})
        self._attach()
        if values.get("resolved"):
            config.take_up(self, values["resolved"])

    def _attach(self) -> None:
        """Starts with the config, and no state."""
        state = OptimizerState(VariableFactory(self._new_variable, self._run_in_session))
        restore = DeferredRestore(state)
        self._store(_users=weakref.WeakSet(), _thread_lock=threading.RLock())
        self._store(_subclass_state=SubclassState(restore), _restore=restore)
        self._use(self._resolve())

    # What an adapter adds

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _as_in_family(self, given: dict[str, Any]) -> dict[str, Any]:
        """The constructor's locals, with the stock family's spellings and defaults resolved."""
        return given

    def _own_name(self) -> str:
        raise NotImplementedError

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        raise NotImplementedError

    def _run_in_session(self, ops: list[tf.Operation]) -> None:
        raise NotImplementedError

    def _update_counter(self) -> tf.Variable:
        raise NotImplementedError

    def _stock_variables(self) -> Sequence[Any]:
        """The stock base's own list, to which a subclass's variables are added."""
        raise NotImplementedError

    def _lr_source(self) -> Any:
        """The learning rate: a variable, a schedule or a function."""
        raise NotImplementedError

    def _lr_variable(self) -> tf.Variable | None:
        source = self._lr_source()
        return views.unwrap(source) if views.is_variable(source) else None

    def _share_learning_rate_of(self, inner: "OptimizerBase") -> None:
        """For a wrapper: both optimizers read and set one learning rate."""
        raise NotImplementedError

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor:
        return schedule(iterations)

    def _has_stock_wrapper(self) -> bool:
        """Whether Keras's LossScaleOptimizer is around it."""
        raise NotImplementedError

    def _progress_in_stock_wrapper(self) -> list[Any]:
        """Numbers that stay as they are while that wrapper skips every step."""
        return [*map(self._restore.state.count, (ITERATIONS, SKIPPED_STEPS, MICRO_STEP))]

    def _is_mixed_float16(self) -> bool:
        raise NotImplementedError

    def _expects_overflow(self) -> bool:
        return self._in_own_wrapper or self._has_stock_wrapper() or self._is_mixed_float16()

    def _maybe_build(self, variables: Sequence[Any]) -> None:
        """Builds whatever these variables need."""
        raise NotImplementedError

    def _serialize_schedule(self, schedule: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def _deserialize_schedule(cls, config: Any, custom_objects: Any) -> Any:
        raise NotImplementedError

    def _current(self, value: Any) -> float:
        """The value of a variable, a tensor or a function."""
        with tf.init_scope():
            return float(scalars.read(value))

    @classmethod
    def _registered_name(cls, value: Any) -> str:
        named = value if hasattr(value, "__name__") else type(value)
        return cls._keras.utils.get_registered_name(named)

    @classmethod
    def _registered_object(cls, name: str, custom_objects: Any) -> Any:
        return cls._keras.utils.get_registered_object(name, custom_objects)

    # Settings

    @property
    def _config(self) -> OptimizerConfig:
        return self._config_owner()._own_config

    def _config_owner(self) -> "OptimizerBase":
        """Addons' wrappers use the config of the optimizer inside."""
        return self

    def _averaging(self) -> Averaging | None:
        return Ema.of(self._config.options)

    def _sharing_iterations(self) -> list[Any]:
        """The optimizers inside this one that show its `iterations`."""
        return []

    @property
    def _python_methods(self) -> list[str]:
        """The overrides that put this optimizer on the hooks backend."""
        names = [name for name in self._overrides if name in self._points.hooks]
        return names or (["its update"] if self._rule is CustomRule else [])

    def _has_functions(self, name: str) -> bool:
        """Whether any were given for this one of `config.FUNCTIONS`."""
        return name == TRANSFORMERS and bool(self._transformers)

    def _check_options(self, options: Options) -> None:
        """For the constructor and for each setter, so that any config can be loaded again."""
        for name in self._required:
            if getattr(options, name) is None:
                raise ValueError(
                    f"{type(self).__name__}'s `{name}` must be a number. Received: None"
                )
        if self._in_own_wrapper and options.loss_scale_factor is not None:
            raise ValueError("The wrapper's scale replaces `loss_scale_factor`. Give only one.")
        if self._in_own_wrapper and options.skip_nonfinite is False:
            raise ValueError(
                "A loss scaler must skip steps that overflow: drop `skip_nonfinite=False`."
            )

    def _checked_learning_rate(self, learning_rate: Any) -> Any:
        checked = _checked_lr(learning_rate)
        if callable(checked) or checks.is_number(checked):
            self._config.rule.check(checked, self._config.options)
        return checked

    def _get_setting(self, name: str) -> Any:
        if name == TRANSFORMERS:
            return self._config_owner()._transformers
        return self._config.get(name)

    def _set_setting(self, name: str, value: Any) -> None:
        if name == TRANSFORMERS:
            self._config_owner()._store(_transformers=transformers.check(value))
            return self._warn_if_traced(name)
        if name == _EXCLUDE:
            value, excluded = _patterns_and_objects(value)
            if excluded.owners or self._config.exclusions.variables.as_patterns():
                self._set_exclusions(variables=excluded)
                self._warn_if_traced(name)
        before = self._config.get(name)
        if value is before or (all(map(checks.is_number, (before, value))) and value == before):
            return None
        return self._change_config(name, self._config.with_setting(name, value))

    def _change_config(self, name: str, new: OptimizerConfig) -> None:
        try:
            self._reconfigure(new)
        except build.StateChangeError:
            raise ValueError(
                f"`{name}` decides which state is kept, or how it starts, so it cannot change now "
                "that the state exists."
            ) from None
        self._warn_if_traced(name)

    def _set_exclusions(self, **fields: Any) -> None:
        exclusions = dataclasses.replace(self._config.exclusions, **fields)
        self._reconfigure(dataclasses.replace(self._config, exclusions=exclusions))

    def _reconfigure(self, new: OptimizerConfig) -> None:
        """Changes the config for every optimizer that uses it, or for none."""
        owner, before = self._config_owner(), self._config
        owner._store(_own_config=new)
        try:
            commits = [user._prepare_change() for user in list(owner._users)]
        except Exception:
            owner._store(_own_config=before)
            raise
        for commit in commits:
            commit()

    def _prepare_change(self) -> Callable[[], None]:
        self._check_options(self._config.options)
        state, new = self._restore.state, self._resolve()
        buckets = build.rebuilt_buckets(state, self._resolver, new)

        def commit() -> None:
            state.set_buckets(buckets)
            self._use(new)
            if state.shared:
                self._create_scalars()

        return commit

    def _resolve(self) -> GroupResolver:
        for group in self._config.options.groups:
            if group.optimizer is not None:
                _check_group_optimizer(group.optimizer, self)
        return GroupResolver(self._config, self._averaging())

    def _use(self, new: GroupResolver) -> None:
        self._store(_resolver=new, _eager_steps=EagerSteps(self._restore.state, new))
        for optimizer in (self, *new.group_optimizers):
            optimizer._config_owner()._users.add(self)

    def _warn_if_traced(self, name: str) -> None:
        if tf.executing_eagerly() and any(user._is_traced for user in self._config_owner()._users):
            warnings.warn(
                f"A step that is already traced keeps the old `{name}`. Call `compile` again, or "
                "make a new `tf.function`.",
                stacklevel=5,
            )

    def _hyperparameters(self) -> dict[Hashable, Any]:
        """For `StepInputs`. Each schedule and function is called here, outside the step."""
        values = dict[Hashable, Any]()
        optimizers = [self, *self._resolver.group_optimizers]
        for index, optimizer in enumerate(optimizers):
            sources = self._resolver.dynamic_settings[index] | {
                LEARNING_RATE: optimizer._lr_source()
            }
            values |= {(index, n): self._evaluate(x) for n, x in sources.items()}
            for name, variable in optimizer._hyper_variables.items():
                values[index, name] = RoundedSetting(variable, optimizer._config.get(name))
        sources_by_id = {id(source): source for source in self._resolver.dynamic_group_lrs}
        return values | {key: self._evaluate(x) for key, x in sources_by_id.items()}

    def _evaluate(self, source: Any, offset: int = 0) -> Any:
        """Calls a function, or a schedule at `iterations + offset`. A variable stays as it is."""
        if views.is_variable(source):
            return source
        if scalars.is_schedule(source):
            count = tf.convert_to_tensor(views.local(self._update_counter()))
            source = self._call_schedule(source, tf.maximum(count + offset, 0) if offset else count)
        return scalars.tensor(scalars.read(source))

    def _read_setting(self, name: str) -> Any:
        """Its value in the next step."""
        value = self._config.get(name)
        if name in self._hyper_variables:
            return RoundedSetting(self._hyper_variables[name], value).read()
        return value if checks.is_number(value) else scalars.read(self._evaluate(value))

    # State

    def _get_state(self) -> OptimizerState:
        """The state, with all that a load or a subclass has left to be taken in."""
        state = self._restore.state
        if not state.shared:  # an OptimizerV2 may enter its strategy's scope late
            self._create_scalars()
        if self._postponed:
            self._maybe_build(self._postponed)
        self._restore.match_again()
        self._subclass_state.collect(self._stock_variables())
        return state

    @property
    def _is_built(self) -> bool:
        return bool(self._restore.state.buckets)

    @contextlib.contextmanager
    def _creating_variables(self) -> Iterator[None]:
        with self._thread_lock, compat.outside_traces(), replicas.scope_of(self):
            yield

    def _create_scalars(self) -> None:
        state = self._restore.state
        with self._creating_variables():
            counter = self._update_counter()
            state.share(ITERATIONS, counter, lambda: tf.zeros([], counter.dtype))
            for index, optimizer in enumerate([self, *self._resolver.group_optimizers]):
                name, variable = of_optimizer(index, LEARNING_RATE), optimizer._lr_variable()
                if variable is None:
                    state.unshare(name)
                else:
                    state.share(name, variable)
            build.create_scalars(state, self._resolver)

    def _add_variables(
        self, variables: Sequence[Any], may_postpone: bool = False, is_whole_list: bool = True
    ) -> None:
        """Creates the state of those that have none.

        `load_model` builds the optimizer before it loads the weights. So with `may_postpone`, a
        list in which only the weights can tell the saved groups apart waits for its next use.
        """
        with self._thread_lock:
            may_postpone &= not (self._postponed or self._is_built)
            self._store(_postponed=())
            state = self._get_state()
            new = state.unknown(variables)
            gradients.refuse_repeats(list(map(views.key_of, variables)), variables)
            if not new:
                return
            with self._creating_variables():
                match = self._restore.match(new, is_whole_list)
                memberships, has_ties, remaining = self._memberships(match, may_postpone)
                if has_ties and may_postpone:
                    return self._store(_postponed=new)
                first = not self._is_built and self._saved_groups is None
                build.add_variables(state, self._resolver, self._restore, match, memberships)
            configs = list(map(self._resolver.config_of, memberships))
            unused.warn(self._resolver, new, configs, first)
            self._store(_saved_groups=remaining, _eager_steps=EagerSteps(state, self._resolver))
            self._store(_overflow_at_build=self._overflow_at_build or self._expects_overflow())

    def _memberships(
        self, match: RestoreMatch, may_postpone: bool
    ) -> tuple[list[Memberships], bool, Any]:
        """Those that were saved, if the config came with them, and otherwise the patterns'."""
        variables, saved, is_first = match.variables, self._saved_groups, not self._is_built
        if saved is None or saved.patterns != self._resolver.patterns:
            return self._resolver.memberships(variables, warn=is_first), False, saved
        loaded, recorded = self._restore.snapshot, {}
        if loaded is not None and loaded.patterns == saved.patterns:
            recorded = {
                k: r.memberships for k, r in enumerate(match.records) if r and r.memberships
            }
            saved = saved.after_load(match.renumbering)
        others = [k for k in range(len(variables)) if k not in recorded]
        recalled = saved.recall([variables[k] for k in others], is_first)
        known = recorded | {others[k]: own for k, own in recalled.memberships.items()}
        has_ties, remaining = recalled.has_ties, recalled.remaining
        if not (has_ties and may_postpone):
            unsure = [views.path_of(variables[others[k]]) for k in recalled.unsure]
            messages.unsure_of("A group", unsure if saved.object_patterns else [])
        if not all(map(self._resolver.fits, known.values())):
            raise ValueError("The optimizer's saved config is damaged: it names a missing group.")
        others = [k for k in range(len(variables)) if k not in known]
        ignored = saved.object_patterns if known or has_ties or not is_first else ()
        warn = is_first and not known and not has_ties
        found = self._resolver.memberships([variables[k] for k in others], warn, ignored)
        known |= dict(zip(others, found, strict=True))
        return [known[k] for k in range(len(variables))], has_ties, remaining


def _patterns_and_objects(value: Any) -> tuple[Any, grouping.Match]:
    """Divides what is to be excluded from weight decay. The options hold only patterns."""
    parts = value if isinstance(value, list | tuple) else [value]
    objects = list(filter(grouping.holds_variables, parts))
    patterns = [part for part in parts if not grouping.holds_variables(part)]
    if not objects:
        return value, grouping.Match([])
    return patterns, grouping.Match(objects if patterns else parts)


def _checked_lr(learning_rate: Any) -> Any:
    checked = grouping.check_learning_rate("learning_rate", learning_rate)
    if isinstance(checked, tf.Tensor) and tf.executing_eagerly():
        return grouping.check_learning_rate("learning_rate", float(checked))
    return checked


def _check_group_optimizer(optimizer: OptimizerBase, outer: OptimizerBase) -> None:
    name = type(optimizer).__name__
    if optimizer._config_owner() is outer._config_owner():
        raise ValueError("An optimizer cannot be the optimizer of one of its own groups.")
    if optimizer._keras is not outer._keras:
        raise ValueError(f"A group's optimizer, {name}, must be for the same Keras.")
    if optimizer._rule is CustomRule or optimizer._overrides:
        raise ValueError(
            f"A group's optimizer must have a built-in rule, but {name} overrides "
            f"{', '.join(optimizer._overrides) or 'its update'}. Make it the outer optimizer."
        )
    own = [f"`{setting}`" for setting in config.FUNCTIONS if optimizer._has_functions(setting)]
    if optimizer._config_owner() is not optimizer:
        own.append(f"{name}'s average")
    for setting in own:
        raise ValueError(
            f"A group's optimizer has {setting}, but that belongs to the whole step. "
            "Set it on the optimizer that has the group."
        )
