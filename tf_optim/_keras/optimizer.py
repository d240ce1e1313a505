"""What an optimizer offers beyond its stock base class."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import tensorflow as tf

from tf_optim._backends import choice, python_rule
from tf_optim._base import checks, compat, replicas, scalars, views
from tf_optim._checkpoint import messages, trackables
from tf_optim._config import grouping
from tf_optim._config.options import Options
from tf_optim._config.selection import Exclusions
from tf_optim._keras import arguments, config, extension_points, fit_hooks, transformers
from tf_optim._keras.subclass_state import SubclassState
from tf_optim._rules.base import Constructor, Rule
from tf_optim._rules.custom import CustomRule
from tf_optim._rules.recipe import OptimizerConfig
from tf_optim._state import state
from tf_optim._step import averaging, gradients, loss_scale, report, resolver, schedule_free
from tf_optim._step.engine import Engine
from tf_optim._step.loss_scale import LossScaling


class _Wrapping(threading.local):
    scaling: LossScaling | None = None  # while a loss-scaling wrapper calls the optimizer
    missing: list[Any] | None = None  # the variables without a gradient, while a subclass runs


class Optimizer(Constructor, grouping.GroupOptimizer, compat.Branch):
    """A constructor supplies the rule, and a front end the stock base and `engine.Host`."""

    _rule: ClassVar[type[Rule]] = CustomRule
    _options: ClassVar[type[Options]] = Options
    _front_end: ClassVar[str]
    _keras: ClassVar[Any]
    _points: ClassVar[extension_points.Points]
    _trailing: ClassVar[tuple[str, ...]]  # what the stock class takes by position, at the end
    _only_here: ClassVar[tuple[str, ...]] = ()  # arguments that the other front end lacks
    _stock_settings: ClassVar[tuple[str, ...]]  # those of ours that the stock base has too
    _overrides: ClassVar[list[str]] = []
    _namespace: ClassVar[str] = ""  # before the class's name in a config
    _in_own_wrapper = False
    gradient_transformers: list[Any]

    # Entry points carry `do_not_convert`. AutoGraph takes seconds, and finds nothing to convert.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._overrides = [n for n in extension_points.overridden(cls, cls._points) if n[:2] != "__"]
        if not cls.__module__.startswith("tf_optim."):
            return
        shared = arguments.shared_defaults(cls._only_here) | cls._defaults
        cls.__init__ = arguments.spelt_out(cls.__init__, cls._trailing, shared)  # type: ignore[method-assign]
        if cls._rule is not CustomRule:
            cls.__doc__ = arguments.docstring(cls.__bases__[0].__doc__ or "", cls._rule)
        for name in checks.field_names(cls._rule) + checks.field_names(cls._options):
            if name != "exclude_from_weight_decay":  # also a method
                setattr(cls, name, arguments.Setting(name))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # each setting is an attribute

        def __setattr__(self, name: str, value: Any) -> None: ...

    def _construct(self, given: dict[str, Any]) -> None:
        cls = type(self)
        extension_points.check(cls, self._points, has_rule=self._rule is not CustomRule)
        given = self._with_old_spellings(dict(given))
        shared = arguments.shared_defaults(self._only_here)
        values = self._defaults | arguments.gather(cls.__name__, given, self._trailing, shared)
        # A config may be passed to the constructor as it is.
        values = config.revived(cls, {**values, **given} if "resolved" in values else values, None)
        given |= {name: values[name] for name in given.keys() & values.keys()}
        learning_rate = given.get("learning_rate")
        if "learning_rate" in given:
            learning_rate = grouping.check_learning_rate("learning_rate", learning_rate)
            if isinstance(learning_rate, tf.Tensor) and tf.executing_eagerly():
                learning_rate = grouping.check_learning_rate("learning_rate", float(learning_rate))
        rule = self._rule(**{name: given[name] for name in checks.field_names(self._rule)})
        options = Options(**{n: values[n] for n in checks.field_names(Options) if n in values})
        functions = transformers.check(values.get("gradient_transformers"))
        self._check_options(options)
        for name in filter(values.get, config.FUNCTIONS):
            options.check_micro_steps_are_summed(f"`{name}`")
        resolver.warn_of_micro_steps(options, learning_rate)
        self._start(
            OptimizerConfig(self, rule, options, learning_rate), learning_rate, values, functions
        )

    def _start(
        self,
        recipe: OptimizerConfig,
        learning_rate: Any,
        values: Mapping[str, Any],
        functions: list[Any],
    ) -> None:
        engine = Engine(self, recipe)
        self._start_stock_base(learning_rate, values)
        self.__dict__.update(gradient_transformers=functions)
        self._attach(engine)
        if values.get("resolved"):
            config.take_up(self, values["resolved"])

    def _attach(self, engine: Engine) -> None:
        self.__dict__.update(
            _engine=engine,
            _recipe=engine.recipe,
            _subclass_state=SubclassState(engine),
            _node=trackables.Node(engine),
            _wrapping=_Wrapping(),
        )
        if schedule_free.is_lagging(engine.recipe.rule) or self._front_end == "legacy":
            fit_hooks.install(self._keras)

    # What a front end adds

    def _with_old_spellings(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _make_hooks(self) -> python_rule.Hooks:
        raise NotImplementedError

    def _own_name(self) -> str:
        raise NotImplementedError

    def _as_op(self, work: Callable[[], Any], variables: Sequence[Any]) -> tf.Operation | None:
        """Does `work`, or in a TensorFlow 1 graph returns the op that will."""
        work()
        return None

    def _share_rate_of(self, inner: "Optimizer") -> None:
        """For a wrapper: both optimizers read and set one rate."""
        raise NotImplementedError

    def _collect_state(self) -> None:
        """Takes in the variables that a subclass has added."""
        raise NotImplementedError

    def _serialize_schedule(self, learning_rate: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def _deserialize_schedule(cls, config: Any, custom_objects: Any) -> Any:
        raise NotImplementedError

    def _state_in_config(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """Enough to recognise the variables."""
        keys = "path", "shape", "fingerprint", "memberships"
        return {"variables": [{key: entry[key] for key in keys} for entry in manifest["variables"]]}

    def _current(self, value: Any) -> float:
        """The value of a variable, a tensor or a function."""
        with tf.init_scope():
            return float(scalars.read(value))

    def _variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        return replicas.scope_of(self)

    def _rate_variable(self) -> tf.Variable | None:
        learning_rate = self._rate_source()
        return views.unwrap(learning_rate) if views.is_variable(learning_rate) else None

    @classmethod
    def _registered_name(cls, value: Any) -> str:
        named = value if hasattr(value, "__name__") else type(value)
        return cls._keras.utils.get_registered_name(named)

    @classmethod
    def _registered_object(cls, name: str, custom_objects: Any) -> Any:
        return cls._keras.utils.get_registered_object(name, custom_objects)

    def _counting_along(self) -> list[Any]:
        """The optimizers inside this one that show its `iterations`."""
        return []

    # Settings

    def _has_own(self, name: str) -> bool:
        """Whether functions were given for this argument."""
        return name == "gradient_transformers" and bool(self.gradient_transformers)

    def _is_own_attribute(self, name: str) -> bool:
        """A Python rule that was written for Keras may have a `decay` or a `seed` of its own."""
        # So may any subclass that warms up by itself.
        if name in self._stock_settings or not (self._rule is CustomRule or name == "warmup_steps"):
            return False
        return name in vars(self) or ("__init__", self) in list(compat.callers(5))

    def _check_options(self, options: Options) -> None:
        if self._in_own_wrapper and options.loss_scale_factor is not None:
            raise ValueError("The wrapper's scale replaces `loss_scale_factor`. Give only one.")
        if self._in_own_wrapper and options.skip_nonfinite is False:
            raise ValueError(
                "A loss scaler must skip steps that overflow: drop `skip_nonfinite=False`."
            )

    def _get_setting(self, name: str) -> Any:
        return self._recipe.get(name)

    def _set_setting(self, name: str, value: Any) -> None:
        recipe = self._recipe
        before = recipe.get(name)
        if value is before or (
            checks.is_number(before) and checks.is_number(value) and value == before
        ):
            return
        if name in checks.field_names(Options):
            self._check_options(dataclasses.replace(recipe.options, **{name: value}))
        recipe.set(name, value)
        self._warn_if_traced(name)

    def _warn_if_traced(self, name: str) -> None:
        if tf.executing_eagerly() and any(user.is_traced for user in self._recipe.users):
            warnings.warn(
                f"A step that is already traced keeps the old `{name}`. Call `compile` again, or "
                "make a new `tf.function`.",
                stacklevel=5,
            )

    def _checked_learning_rate(self, learning_rate: Any) -> Any:
        is_known = (
            isinstance(learning_rate, tf.Tensor)
            and tf.executing_eagerly()
            and not learning_rate.shape.rank
        )
        learning_rate = grouping.check_learning_rate(
            "learning_rate", float(learning_rate) if is_known else learning_rate
        )
        if callable(learning_rate):
            self._recipe.rule.check(learning_rate, self._recipe.options)
        return learning_rate

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Turns off weight decay for some variables. It must be called before `build`.

        Args:
            var_list: Variables.
            var_names: Regular expressions, searched in each variable's `name` as Keras does. Under
                Keras 3 that is only the last part of its path, such as "bias".
        """
        if self._engine.built:
            raise ValueError("`exclude_from_weight_decay()` must be called before `build`.")
        match, names = grouping.Match(list(var_list or [])), checks.regexes("var_names", var_names)
        exclusions = Exclusions(match, names, decays=self._recipe.exclusions.decays)
        self._recipe.replace("exclusions", exclusions)
        self._engine.remembered = None

    @tf.autograph.experimental.do_not_convert
    def set_lr_scale(self, match: Any, value: float | None) -> None:
        """Replaces the rate multiplier of the matching variables, and of those that arrive later.

        It takes effect on the next step with no retrace, and checkpoints hold it.

        Args:
            match: As for `Group`.
            value: At 0 the weights keep their bits. None goes back to what the groups give.
        """
        if scalars.is_schedule(value):
            raise ValueError("`value` is read once. Give a schedule to `Group(learning_rate=...)`.")
        if value is not None:
            value = scalars.read(checks.hyperparameter("value", value, at_least=0))
            if tf.executing_eagerly():
                value = checks.number("value", float(value), at_least=0)
        self._engine.set_lr_scale(grouping.Match(match), value)

    # Steps

    @property
    def _hooked(self) -> list[str]:
        """The overrides that put this optimizer on the hooks backend."""
        names = [name for name in self._overrides if name in self._points.hooks]
        return names or ["its update"] * (self._rule is CustomRule)

    @property
    def _sees_gradients(self) -> bool:
        """Whether a user's code comes between a wrapper and the step."""
        overrides = self._points.before_step.intersection(self._overrides)
        return bool(overrides) or self._has_own("gradient_aggregator")

    @contextlib.contextmanager
    def _within_wrapper(self, scaling: LossScaling) -> Iterator[None]:
        self._wrapping.scaling = scaling
        try:
            yield
        finally:
            self._wrapping.scaling = None

    def _transformed(
        self, grads: Sequence[Any], variables: Sequence[Any], divisor: float
    ) -> tuple[Sequence[Any], Sequence[Any], LossScaling | None, float]:
        """Passes summed gradients through `gradient_transformers`, which get them unscaled."""
        scaling = self._wrapping.scaling
        if not self.gradient_transformers:
            return grads, variables, scaling, divisor
        self._recipe.options.check_micro_steps_are_summed("`gradient_transformers`")
        if scaling is not None:
            scaling = loss_scale.judged(scaling, grads, summed=True)
            divisor, scaling = divisor * scaling.divisor, scaling._replace(divisor=1.0)
        grads = gradients.unscaled(grads, variables, divisor)
        grads, variables = transformers.applied(self.gradient_transformers, grads, variables)
        self._maybe_build(variables)
        return grads, variables, scaling, 1.0

    def _maybe_build(self, variables: Sequence[Any]) -> None:
        """Builds whatever these variables need."""
        raise NotImplementedError

    def _run_step(
        self, grads: Sequence[Any], variables: Sequence[Any], scaling: Any, divisor: float
    ) -> None:
        self._engine.step(
            grads, variables, scaling, divisor, self._make_hooks() if self._hooked else None
        )

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> tf.Operation | None:
        """Makes an update from the mean of the micro-steps so far, if there are any.

        Under tf.distribute, every worker must call it. In a TensorFlow 1 graph it returns the op.
        """
        engine = self._engine
        if engine.archive.held and not engine.built:
            raise ValueError(
                "The state was loaded, but the optimizer is not built. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        is_idle = not engine.built or self._recipe.options.micro_steps == 1
        if is_idle or (tf.executing_eagerly() and not report.micro_steps(engine)):
            return self._as_op(lambda: None, [])
        if engine.swaps:
            raise RuntimeError(
                "The model holds the average, so this update would be lost. Call `flush` outside "
                "`averaged_weights()`, and from a callback that is listed before `SwapEMAWeights`."
            )

        def work() -> None:
            engine.flush(self._make_hooks() if self._hooked else None)
            self._show_count()

        anchor = engine.state.var_states[0].variable
        return self._as_op(lambda: replicas.on_each(anchor, work), [])

    def _show_count(self) -> None:
        """After a step, for a front end whose `iterations` is a copy."""

    @tf.autograph.experimental.do_not_convert
    def _apply_rule(self, gradient: Any, variable: Any, learning_rate: Any, decays: bool) -> Any:
        """What `super()` does in a hook. Outside a step, somebody else's wrapper is calling."""
        engine = self._engine
        if self._rule is CustomRule:
            return self._recipe.rule.step(None, None, None, {})
        if engine.running.has(variable):
            return engine.running.apply_rule(gradient, variable, learning_rate)
        self._maybe_build([variable])
        options = self._recipe.options
        for name in options.off_default():
            if (
                name in _NEED_THE_WHOLE_STEP
                and getattr(options, name)
                and name not in self._left_to_callers
            ):
                raise ValueError(
                    f"`{name}` needs the whole step, but something calls this optimizer's update "
                    "for one variable at a time. Set it on that wrapper, or do without."
                )
        if any(recipe.rule.sums_pass == "measure" for recipe in engine.resolver.recipes):
            raise ValueError(
                "YellowFin needs the whole step, and cannot update one variable alone."
            )
        return engine.apply_rule_alone(gradient, variable, learning_rate, decays)

    # State

    @property
    def active_backend(self) -> str:
        """What the latest step used, or the first one will: "native", "portable" or "hooks"."""
        if self._hooked:
            return python_rule.NAME
        wanted = self._recipe.options.backend
        chosen = self._engine.choices.values() or [choice.choose(wanted, "", tf.float32)]
        return min(each.name for each in chosen)

    @property
    def grad_norm(self) -> tf.Variable:
        """The global norm of the latest update's gradient, unscaled and before clipping."""
        return self._engine.state.shared[state.GRAD_NORM]

    @property
    def skipped_steps(self) -> tf.Variable:
        """How many calls were skipped, for a non-finite gradient or a `norm_scale` of 0."""
        return self._engine.state.shared[state.SKIPPED_STEPS]

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each variable's gradient in the latest call, skipped or not, by its path.

        Like `grad_norm`, they are unscaled and before clipping, and under accumulation are of the
        mean so far. A variable that had no gradient is left out.
        """
        return report.by_path(self._engine, report.gradient_norms(self._engine))

    def summary(self, print_fn: Callable[[str], Any] = print) -> str:
        """Prints and returns a table of each variable's groups, rate, decay, state and backend."""
        self._collect_state()
        text = report.summary(self._engine, self._hooked)
        print_fn(text)
        return text

    def _member(self, variable: Any) -> Any:
        """A variable's state, which may have been loaded and be waiting for it."""
        engine = self._engine
        if (
            engine.archive.held
            and engine.unknown([variable])
            and engine.archive.record_of(variable)
        ):
            with engine.archive.quietly():
                self._maybe_build([variable])
        return engine.var_state(variable)

    @tf.autograph.experimental.do_not_convert
    def read_state(self, variable: Any) -> dict[str, tf.Tensor]:
        """A variable's slots and its "average", by name and decoded to float32 (or float64)."""
        return self._engine.read(variable)

    @tf.autograph.experimental.do_not_convert
    def gate(self, variable: Any) -> tf.Variable:
        """A variable's gate. Assign 0 to an entry to close that block, and 1 to open it."""
        var_state = self._member(variable)
        if var_state.gate is None:
            raise ValueError(
                f"Variable '{var_state.spec.path}' has no gate. Give it one with "
                "`Group(..., gate_block=...)`, or a `gate` attribute and `gated=True`."
            )
        return var_state.gate

    @tf.autograph.experimental.do_not_convert
    def reset_state(self, match: Any = None) -> None:
        """Goes back to the state before the first step. Settings, rates, scales and gates stay.

        Args:
            match: As for `Group`. Only these variables start afresh, each with its own bias
                correction and average, and the counters go on.
        """
        self._collect_state()
        self._engine.reset(None if match is None else grouping.Match(match))

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the variables hold their averages, for evaluation and export.

        On leaving it they get their own bits back. Before the first update it changes nothing.
        """
        return averaging.swapped(self._engine)

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Overwrites the variables with their averages, if there are any."""
        self._warn_of_skips(self._stock_wrapper())  # Keras 3 ends each `fit` with this method
        if averaging.ends_training(self._engine):
            self._adopt_averages(list(var_list))

    def _stock_wrapper(self) -> Any:
        """Keras 3's loss scaler, if that is what calls this optimizer."""

    def _warn_of_skips(self, wrapper: Any) -> None:
        if tf.executing_eagerly():
            if self._engine.stats is not None:
                self._engine.stats.look()
            if not self._in_own_wrapper:
                loss_scale.warn_if_collapsed(wrapper)

    def _adopt_averages(self, variables: list[Any]) -> None:
        engine = self._engine
        if engine.archive.held and not engine.built:
            self._maybe_build(variables)
        if engine.built:
            averaging.overwrite(engine, list(filter(None, map(engine.state.find, variables))))

    def scale_loss(self, loss: Any) -> Any:
        """Multiplies by `loss_scale_factor`, by which the step divides the gradients again."""
        factor = self._recipe.options.loss_scale_factor
        return loss if factor is None else loss * factor

    # Saving

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        self._collect_state()
        engine, node = self._engine, self._node
        own = {id(variable) for variable in engine.state.variables.values()}
        # A list that holds part of the state would be restored by position.
        children = {
            name: child
            for name, child in compat.tracked(self).items()
            if name not in self._untracked and _holds_none_of(child, own)
        }
        if exporting and engine.is_traced:
            choice.warn_of_native_signatures()
        if exporting:  # a traced step captures these too
            children |= {f"setting_{k}": v for k, v in enumerate(engine.other_variables())}
        name = trackables.PREFIX + self._recipe.rule.family
        return children | {name: node.for_export if exporting else node}

    def restored_child(self, name: str, children: Mapping[str, Any]) -> Any:
        if name.startswith(trackables.PREFIX):
            return self._node.receiver()
        if name in compat.V2Fields.COUNTERS_IN_CHECKPOINTS and name not in children:
            saved = compat.names_being_restored()
            if "inner_optimizer" not in saved:
                messages.skipping("it was saved by another optimizer")
        return children.get(name)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Creates an optimizer from the result of `get_config`, its own or the stock class's."""
        return _from_config(cls, config, custom_objects)


# What acts between the gradients and the rule, or after it.
_NEED_THE_WHOLE_STEP = (
    *("clipnorm", "clipvalue", "global_clipnorm", "use_ema", "gradient_accumulation_steps"),
    *("loss_scale_factor", "zero_infs", "zero_nans", "saturate", "grad_scale", "norm_scale"),
    *("skip_nonfinite", "param_qspec", "mean_qspec", "var_qspec"),
)


def _holds_none_of(child: Any, variables: set[int]) -> bool:
    if isinstance(child, Mapping | list | tuple):
        parts = child.values() if isinstance(child, Mapping) else child
        return all(_holds_none_of(part, variables) for part in parts)
    return id(views.unwrap(child)) not in variables


def _from_config(cls: Any, given: Mapping[str, Any], custom_objects: Any) -> Any:
    values = config.revived(cls, given, custom_objects)
    found = values.pop("resolved", None)  # which a subclass's constructor may not take
    optimizer = cls(**values)
    if found:
        config.take_up(optimizer, found, custom_objects)
    return optimizer
