"""What an optimizer offers beyond its stock base class."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._base import checks, scalars
from tf_optim._keras import arguments
from tf_optim._rules.base import Rule
from tf_optim._spec import grouping
from tf_optim._spec.formats import QuantizeSpec
from tf_optim._spec.options import Options
from tf_optim._step import averaging, manifest, replicas, report, selection, state, store
from tf_optim._step.engine import Engine

_NODE_PREFIX = "tf_optim_"


class Optimizer:
    """A preset supplies the rule and defaults, and a front end the stock base and engine.Host."""

    _rule: ClassVar[type[Rule]]
    _defaults: ClassVar[dict[str, Any]] = {}
    _leading: ClassVar[tuple[str, ...]] = ()  # positional before the rule's own arguments
    _trailing: ClassVar[tuple[str, ...]]  # and after them; this depends on the front end
    _front_end_defaults: ClassVar[dict[str, Any]] = {}  # of arguments that only its stock base has
    _signature: ClassVar[inspect.Signature]
    _engine: Engine

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not (hasattr(cls, "_rule") and hasattr(cls, "_trailing")):
            return
        defaults = cls._defaults | cls._front_end_defaults
        cls._signature = arguments.signature_of(cls._rule, defaults, cls._leading, cls._trailing)
        if cls.__module__.startswith("tf_optim."):
            cls.__init__ = _initializer(cls)  # type: ignore[method-assign]
            cls.__doc__ = arguments.docstring(cls.__bases__[0].__doc__ or "", cls._rule)
            for name in arguments.field_names(cls._rule) + arguments.field_names(Options):
                if name != "exclude_from_weight_decay":  # also a method
                    setattr(cls, name, arguments.Setting(name))

    def _initialize(self, given: dict[str, Any]) -> None:
        values = self._translate(self._defaults | given, given)
        learning_rate = grouping.check_rate("learning_rate", values.pop("learning_rate"))
        if isinstance(learning_rate, tf.Tensor):
            learning_rate = grouping.check_rate("learning_rate", float(learning_rate))
        rule, options = (
            record(
                **{
                    name: values.pop(name)
                    for name in arguments.field_names(record)
                    if name in values
                }
            )
            for record in (self._rule, Options)
        )
        engine = Engine(self, rule, options, learning_rate)  # type: ignore[arg-type]
        self._initialize_front_end(engine, learning_rate, **values)

    def _rename(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Lets a front end take the older spellings that its stock classes take."""
        return kwargs

    def _translate(self, values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Lets a preset turn arguments of its own into those of the rule and `Options`."""
        return values

    def _initialize_front_end(self, engine: Engine, learning_rate: Any, **others: Any) -> None:
        raise NotImplementedError

    def _serialize_rate(self, rate: Any) -> Any:
        """A schedule as JSON."""
        raise NotImplementedError

    @classmethod
    def _deserialize_rate(cls, config: Any, custom_objects: Any) -> Any:
        raise NotImplementedError

    def _variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        return replicas.scope_of(self)

    # Settings

    def _holder(self, name: str) -> Any:
        return self._engine.rule if hasattr(self._engine.rule, name) else self._engine.options

    def _get_setting(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def _set_setting(self, name: str, value: Any) -> None:
        engine, holder = self._engine, self._holder(name)
        changed = dataclasses.replace(holder, **{name: value})
        engine.reconfigure(
            *((changed, engine.options) if holder is engine.rule else (engine.rule, changed))
        )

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
        self._engine.exclusions = selection.Exclusions(
            grouping.Match(list(var_list or [])), checks.regexes("var_names", var_names)
        )
        self._engine.selection = None

    def set_lr_scale(self, match: Any, value: float) -> None:
        """Replaces the rate multiplier of the matching variables.

        It takes effect on the next step with no retrace, and checkpoints hold it.

        Args:
            match: As for `Group`.
            value: At 0 the weights keep their bits.
        """
        value = scalars.read(checks.hyperparameter("value", value, at_least=0))
        self._engine.set_lr_scale(grouping.Match(match), value)

    # State

    @property
    def active_backend(self) -> str:
        """What the latest step used, or the first one will: "native" or "portable"."""
        engine = self._engine
        return engine.backend_in_use or choice.choose(engine.options.backend, "", tf.float32).name

    @property
    def grad_norm(self) -> tf.Variable:
        """The global norm of the latest update's gradient, unscaled and before clipping."""
        return self._engine.scalars[state.GRAD_NORM]

    @property
    def skipped_steps(self) -> tf.Variable:
        """How many calls were skipped, for a non-finite gradient or a `norm_scale` of 0."""
        return self._engine.scalars[state.SKIPPED_STEPS]

    def summary(self, print_fn: Callable[[str], Any] = print) -> str:
        """Prints and returns a table of each variable's groups, rate, decay and state."""
        text = report.summary(self._engine)
        print_fn(text)
        return text

    def read_state(self, variable: Any) -> dict[str, tf.Tensor]:
        """A variable's slots and its "average", by name and decoded to float32 (or float64)."""
        return report.decoded_state(self._engine.member(variable))

    def gate(self, variable: Any) -> tf.Variable:
        """A variable's gate. Assign 0 to an entry to close that block, and 1 to open it."""
        member = self._engine.member(variable)
        if member.gate is None:
            raise ValueError(
                f"Variable '{member.layout.path}' has no gate. Give it one with "
                "`Group(..., gate_block=...)`, or a `gate` attribute and `gated=True`."
            )
        return member.gate

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the variables hold their averages, for evaluation and export.

        On leaving it they get their own bits back. Before the first update it changes nothing.
        """
        return averaging.swapped(self._engine)

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Overwrites the variables with their averages, if there are any."""
        engine = self._engine
        if engine.options.use_ema and engine.built:
            averaging.overwrite(
                engine, [engine.members[k] for k in engine.positions(list(var_list))]
            )

    def scale_loss(self, loss: Any) -> Any:
        """Multiplies by `loss_scale_factor`, by which the step divides the gradients again."""
        factor = self._engine.options.loss_scale_factor
        return loss if factor is None else loss * factor

    # Saving

    def _assign_all(self, variables: list[tf.Variable], weights: Iterable[Any]) -> None:
        values = [np.asarray(value) for value in weights]
        # HDF5 has no bfloat16, so Keras 2 reads it back as two opaque bytes.
        values = [v.view(tf.bfloat16.as_numpy_dtype) if v.dtype == "V2" else v for v in values]
        if len(values) != len(variables):
            raise ValueError(
                f"The optimizer has {len(variables)} variables, but got {len(values)} values. "
                "It must be built, and for the same variables and settings. Nothing was loaded."
            )
        for variable, value in zip(variables, values, strict=True):
            store.check_array(variable.name, value, variable)
            if variable is self._engine.scalars[state.VERSION]:
                manifest.check_version(int(value))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        # All the state hangs below a name that holds the algorithm's, so that a checkpoint of
        # another optimizer restores none of it.
        engine = self._engine
        engine.create_scalars()
        return {_NODE_PREFIX + engine.rule.family: engine.store}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if cached_dependencies is None:  # only a restore passes the children
            return super()._lookup_dependency(name)  # type: ignore[misc]
        found = cached_dependencies.get(name)
        if found is None and (name.startswith(_NODE_PREFIX) or name in ("iter", "_iterations")):
            store.warn_afresh("it was saved by another optimizer")
        return found

    def _plain(self, value: Any) -> Any:
        """A setting as JSON."""
        if isinstance(value, grouping.Group):
            value = grouping.as_dict(value)
        if isinstance(value, QuantizeSpec):
            value = dataclasses.asdict(value)
        if isinstance(value, Mapping):
            return {key: self._plain(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(part) for part in value]
        if scalars.is_schedule(value):
            return self._serialize_rate(value)
        if not checks.is_live(value):
            return value
        with tf.init_scope():
            return float(scalars.read(value))

    def _settings_config(self) -> dict[str, Any]:
        engine = self._engine
        names = arguments.field_names(engine.rule) + arguments.field_names(engine.options)
        config = {name: self._plain(getattr(self._holder(name), name)) for name in names}
        exclusions = engine.exclusions
        resolved = {
            "excluded_paths": exclusions.variables.as_patterns(),
            "excluded_names": exclusions.names,
            "positions": dataclasses.asdict(engine.selection) if engine.selection else None,
            "patterns": selection.patterns_of(engine.options),
        }
        return config | {"resolved": resolved}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Creates an optimizer from the result of `get_config`, its own or the stock class's."""

        def revive(settings: Any) -> Any:
            if not isinstance(settings, Mapping):
                return settings
            return {
                key: cls._deserialize_rate(value, custom_objects)
                if key in ("learning_rate", "lr_factor") and isinstance(value, Mapping)
                else value
                for key, value in settings.items()
            }

        values = revive(config)
        resolved = values.pop("resolved", None)
        if values.get("groups"):
            values["groups"] = [revive(group) for group in values["groups"]]
        optimizer = cls(**values)
        if resolved:
            engine = optimizer._engine
            paths = grouping.Match(list(resolved["excluded_paths"]))
            engine.exclusions = selection.Exclusions(paths, list(resolved["excluded_names"]))
            patterns = selection.patterns_of(engine.options)
            if resolved["positions"] and resolved.get("patterns", patterns) == patterns:
                engine.selection = selection.Selection(**resolved["positions"])
        return optimizer


def _initializer(cls: type[Optimizer]) -> Callable[..., None]:
    """An `__init__` that shows the class's own signature to `help` and to editors."""

    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._initialize(arguments.bind(cls.__name__, cls._signature, args, self._rename(kwargs)))

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [this, *cls._signature.parameters.values()]
    __init__.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return __init__
