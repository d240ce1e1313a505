"""Lookahead, SWA and MovingAverage: the step of the optimizer inside, with an average."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tf_optim._base import checks
from tf_optim._checkpoint import matching, snapshot
from tf_optim._config import averages
from tf_optim._config.arguments import Live
from tf_optim._config.options import Options
from tf_optim._keras import arguments, config, extension_points
from tf_optim._keras.addons import inner as inners
from tf_optim._keras.addons.spellings import Addon
from tf_optim._rules.custom import CustomRule
from tf_optim._rules.wrapped import WrappedRecipe, own_names
from tf_optim._state import counters, state
from tf_optim._step import averaging, schedule_free


class Wrapper(Addon):
    """It has the state and takes the steps. The optimizer inside keeps the settings."""

    _options: ClassVar[type[Options]]

    def _construct(self, given: dict[str, Any]) -> None:
        cls = type(self)
        extension_points.check(cls, self._points, has_rule=True)
        values = arguments.gather(
            cls.__name__, given, (), arguments.shared_defaults(self._only_here)
        )
        inner = inners.adopted(self, given["optimizer"])
        _check_inner(cls.__name__, inner)
        names = own_names(self._options)
        own = {name: x for name, x in (given | values).items() if name in names}
        recipe = WrappedRecipe(self, inner, self._options, own)
        shared = values.keys() - {*names, "name", "resolved"}
        # An option is declared after those that it needs.
        for name in dict.fromkeys([*checks.field_names(Options), *sorted(shared)]):
            if name in shared:
                _hand_on(inner, name, values[name])
        self.__dict__["_rule"] = inner._rule
        self._start(recipe, inner._rate_source(), {"name": values["name"]}, [])
        self._take_over(inner)
        if values.get("resolved"):
            config.take_up(self, values["resolved"])

    def _attach(self, engine: Any) -> None:
        self._share_rate_of(engine.recipe.inner)
        for name in config.FUNCTIONS:
            vars(self).pop(name, None)
        super()._attach(engine)  # type: ignore[misc]

    def _take_over(self, inner: Any) -> None:
        """As in Addons, a used optimizer keeps its moments, and counts from 0 again."""
        engine = inner._engine
        if engine.built or engine.archive.held or engine.archive.requests:
            engine.settled()
            saved = {name: variable.numpy() for name, variable in engine.arrays().items()}
            saved[state.ITERATIONS] = np.int64(0)
            taken = snapshot.parse(engine.manifest(), saved)
            for record, var_state in zip(taken.records, engine.state.var_states, strict=False):
                record.identity = matching.identify(var_state.source)
                record.entries[counters.FIRST_STEPS] = 0.0
            self._engine.load(taken)
            self.build([var_state.source for var_state in engine.state.var_states])

    # What belongs to the optimizer inside

    @property
    def _optimizer(self) -> Any:
        return self._recipe.inner

    def _counting_along(self) -> list[Any]:
        return [self._optimizer]

    def __dir__(self) -> list[str]:
        # Keras 3 saves each optimizer that it finds here.
        return [name for name in super().__dir__() if name != "_optimizer"]

    def _is_inner_setting(self, name: str) -> bool:
        if "_engine" not in vars(self):
            return False
        functions = "gradient_transformers", *self._only_here
        return name in functions or name in checks.field_names(self._rule)

    def __getattr__(self, name: str) -> Any:
        if not self._is_inner_setting(name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inner_setting(name):
            setattr(self._optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._optimizer.learning_rate = learning_rate

    def _has_own(self, name: str) -> bool:
        return bool(self._optimizer._has_own(name))

    def _rate_source(self) -> Any:
        return self._optimizer._rate_source()

    def _rate_variable(self) -> tf.Variable | None:
        return self._optimizer._rate_variable()

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)  # type: ignore[misc]
        self._optimizer._check_options(options)

    def get_config(self) -> dict[str, Any]:
        recipe = self._recipe
        own = {name: recipe.get(name) for name in own_names(self._options)}
        own = {n: x for n, x in own.items() if n not in averages.REPLACED}
        return {
            "name": self._own_name(),
            "optimizer": inners.serialized(self._optimizer),
            **config.plain(self, own),
            "resolved": config.resolved(self),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Creates a wrapper from the result of `get_config`, its own or that of Addons' class."""
        inner = inners.adopted(cls, config["optimizer"], custom_objects)
        return super().from_config({**config, "optimizer": inner}, custom_objects)  # type: ignore[misc]


def _check_inner(name: str, inner: Any) -> None:
    kind, recipes = type(inner).__name__, inner._engine.resolver.recipes
    if any(r.options.use_ema or schedule_free.is_lagging(r.rule) for r in recipes):
        raise ValueError(
            f"{name} needs the step's one average, but this {kind} already keeps an average."
        )
    if isinstance(inner._recipe.rule, CustomRule) or inner._overrides:
        raise ValueError(
            f"{name} configures the fused step, so it cannot call what {kind} overrides: "
            f"{', '.join(inner._overrides) or 'its update'}."
        )


def _hand_on(inner: Any, name: str, value: Any) -> None:
    """A shared option that the wrapper was given becomes that of the optimizer inside."""
    if name in config.FUNCTIONS:
        is_taken = inner._has_own(name)
    else:
        is_taken = name in inner._recipe.options.off_default() and inner._recipe.get(name) != value
    if is_taken:
        raise ValueError(f"Both the wrapper and the optimizer inside have `{name}`. Give only one.")
    if name in config.FUNCTIONS:
        setattr(inner, name, value)
    else:
        inner._set_setting(name, value)


class Lookahead(Wrapper):
    """Addons' Lookahead. Slow weights start as the weights, and once in `sync_period` updates:

        slow += slow_step_size * (weights - slow)
        weights = slow

    The slow weights are the step's average, so they take 4 bytes per parameter and no pass.

    Args:
        optimizer: A tf_optim optimizer or its name. A stock one is converted, as by `from_keras`.
        sync_period: The updates from one such step to the next.
        slow_step_size: The share of the way that the slow weights go.
        name: The optimizer's name.
        **options: Shared options, such as `clipnorm`, for the optimizer inside; or `ema_dtype`.
    """

    _options: ClassVar[type[Options]] = averages.Slow

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: Live = 0.5,
        name: str = "Lookahead",
        **options: Any,
    ) -> None:
        self._construct(locals())


class _Averaging(Wrapper):
    @tf.autograph.experimental.do_not_convert
    def assign_average_vars(self, var_list: Iterable[Any]) -> Any:
        """Overwrites the variables with their averages, for good. `fit` does not do that."""
        variables = list(var_list)
        return self._as_op(lambda: self._adopt_averages(variables), [])


class SWA(_Averaging):
    """Addons' stochastic weight averaging: the plain mean of snapshots of the weights.

    `assign_average_vars`, `averaged_weights()` and `callbacks.SwapEMAWeights` put it in the model.
    Until the first snapshot it holds the first weights. Batch-norm statistics are not averaged.

    Args:
        optimizer: A tf_optim optimizer or its name. A stock one is converted, as by `from_keras`.
        start_averaging: The first snapshot follows update number `start_averaging + 1`.
        average_period: The updates from one snapshot to the next.
        name: The optimizer's name.
        **options: Shared options, such as `clipnorm`, for the optimizer inside; or `ema_dtype`.
    """

    _options: ClassVar[type[Options]] = averages.Snapshots

    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str = "SWA",
        **options: Any,
    ) -> None:
        self._construct(locals())


class MovingAverage(_Averaging):
    """Addons' moving average. It starts as the first weights, and after each update:

        average += (1 - decay) * (weights - average)

    `assign_average_vars`, `averaged_weights()` and `callbacks.SwapEMAWeights` put it in the model.

    Args:
        optimizer: A tf_optim optimizer or its name. A stock one is converted, as by `from_keras`.
        average_decay: The decay, unless the next three lower it.
        num_updates: A count n, read at each step, that limits the decay to `(1 + n) / (10 + n)`.
        start_step: For so many updates the average is a copy of the weights.
        dynamic_decay: Applies that limit with the updates since `start_step` as n.
        name: The optimizer's name.
        **options: Shared options, such as `clipnorm`, for the optimizer inside; or `ema_dtype`.
    """

    _options: ClassVar[type[Options]] = averages.Moving

    def __init__(
        self,
        optimizer: Any,
        average_decay: Live = 0.99,
        num_updates: Live | None = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str = "MovingAverage",
        **options: Any,
    ) -> None:
        self._construct(locals())

    def shadow_copy(self, model_weights: Iterable[Any]) -> None:
        """Creates the state of the trainable ones, as the first step would."""
        self.build([variable for variable in model_weights if variable.trainable])

    @property
    def has_shadow_copy(self) -> bool:
        return bool(self._engine.built)

    @tf.autograph.experimental.do_not_convert
    def swap_weights(self) -> Any:
        """Exchanges the weights and their averages, bit for bit. A second call undoes it."""
        if averaging.is_waiting(self._engine):
            raise ValueError(
                "The average was loaded, but the optimizer is not built. "
                "Call `optimizer.shadow_copy(model.weights)` first."
            )
        return self._as_op(lambda: averaging.exchange(self._engine), [])
