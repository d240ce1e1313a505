"""Lookahead, SWA and MovingAverage: the config of the optimizer inside, with an average."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tf_optim._base import checks
from tf_optim._config import averaging as presets
from tf_optim._config.arguments import Live
from tf_optim._config.options import Options
from tf_optim._keras import arguments, config, descriptors, extension_points
from tf_optim._keras.addons import inner as inners
from tf_optim._keras.addons.spellings import Addon
from tf_optim._keras.base import OptimizerBase
from tf_optim._keras.optimizer import Optimizer
from tf_optim._rules.custom import CustomRule
from tf_optim._state import counters
from tf_optim._state.state import ITERATIONS, LEARNING_RATE
from tf_optim._step import averaging

_EMA_ONLY = ("use_ema", "ema_momentum", "ema_overwrite_frequency", "ema_warmup")


class Wrapper(Addon):
    """It has the state and takes the steps. The optimizer inside keeps the settings."""

    _preset: ClassVar[type[presets.Averaging]]
    _own_averaging: presets.Averaging
    _optimizer: Optimizer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in checks.field_names(cls._preset) if "_preset" in vars(cls) else ():
            setattr(cls, name, descriptors.Setting(name))

    def _construct(self, given: dict[str, Any]) -> None:
        cls = type(self)
        extension_points.check(cls, self._points, has_rule=True)
        values = arguments.gather(
            cls.__name__, given, (), arguments.shared_defaults(self._only_here)
        )
        inner = inners.adopted(self, given["optimizer"])
        _check_inner(cls.__name__, inner)
        names, merged = checks.field_names(self._preset), given | values
        own = self._preset(**{name: merged[name] for name in names if name in merged})
        self._store(_optimizer=inner, _own_averaging=own, _rule=inner._rule)
        shared = values.keys() - {*names, "name", "resolved"}
        # An option is declared after those that it needs.
        for name in dict.fromkeys([*checks.field_names(Options), *sorted(shared)]):
            if name in shared and name in _EMA_ONLY:
                self._set_setting(name, values[name])
            elif name in shared:
                _hand_on(inner, name, values[name])
        self._start_stock_base(inner._lr_source(), {"name": values["name"]})
        self._attach()
        self._take_over(inner)
        if values.get("resolved"):
            config.take_up(self, values["resolved"])

    def _attach(self) -> None:
        self._share_learning_rate_of(self._optimizer)
        self._store(_hyper_variables=self._optimizer._hyper_variables)
        super()._attach()

    def _take_over(self, inner: Optimizer) -> None:
        """As in Addons, a used optimizer keeps its moments, and counts from 0 again."""
        if inner._is_built or inner._restore.pending or inner._restore.scale_requests:
            taken = inner._snapshot()
            taken.shared[ITERATIONS] = np.int64(0)
            for record in taken.records:
                record.entries[counters.FIRST_STEPS] = 0.0
            self._load(taken)
            self._maybe_build(inner._get_state().candidates.variables)

    # Its own settings

    def _averaging(self) -> presets.Averaging:
        return self._own_averaging

    def _get_setting(self, name: str) -> Any:
        if name in checks.field_names(self._preset):
            return getattr(self._own_averaging, name)
        return name == "use_ema" or super()._get_setting(name)

    def _set_setting(self, name: str, value: Any) -> None:
        if name in _EMA_ONLY:
            if value != self._get_setting(name):
                raise ValueError(
                    f"`{name}` cannot be set here: the wrapper's own arguments set its average."
                )
        elif name in checks.field_names(self._preset):
            before = self._own_averaging
            self._store(_own_averaging=dataclasses.replace(before, **{name: value}))
            try:
                self._change_config(name, self._config)
            except ValueError:
                self._store(_own_averaging=before)
                raise
        else:
            super()._set_setting(name, value)

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        if options.use_ema:
            raise ValueError("`use_ema` cannot be set: the wrapper has the step's one average.")

    # What belongs to the optimizer inside

    def _config_owner(self) -> OptimizerBase:
        return self._optimizer

    def _sharing_iterations(self) -> list[Any]:
        return [self._optimizer]

    def __dir__(self) -> list[str]:
        # Keras 3 saves each optimizer that it finds here.
        return [name for name in super().__dir__() if name != "_optimizer"]

    def _is_inner_attribute(self, name: str) -> bool:
        return "_resolver" in vars(self) and name in checks.field_names(self._rule)

    def __getattr__(self, name: str) -> Any:
        """Which rule's settings it has depends on the optimizer inside."""
        if name.startswith("_") or not self._is_inner_attribute(name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inner_attribute(name):
            setattr(self._optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        return getattr(self._optimizer, LEARNING_RATE)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        setattr(self._optimizer, LEARNING_RATE, value)

    lr = learning_rate

    def _has_functions(self, name: str) -> bool:
        return self._optimizer._has_functions(name)

    def _lr_source(self) -> Any:
        return self._optimizer._lr_source()

    def _lr_variable(self) -> tf.Variable | None:
        return self._optimizer._lr_variable()

    def get_config(self) -> dict[str, Any]:
        own = {name: self._get_setting(name) for name in checks.field_names(self._preset)}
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
        return super().from_config({**config, "optimizer": inner}, custom_objects)


def _check_inner(name: str, inner: Optimizer) -> None:
    kind = type(inner).__name__
    if averaging.is_enabled(inner._resolver):
        raise ValueError(
            f"{name} needs the step's one average, but this {kind} already keeps an average."
        )
    if inner._rule is CustomRule or inner._overrides:
        raise ValueError(
            f"{name} configures the fused step, so it cannot call what {kind} overrides: "
            f"{', '.join(inner._overrides) or 'its update'}."
        )


def _hand_on(inner: Any, name: str, value: Any) -> None:
    """A shared option that the wrapper was given becomes that of the optimizer inside."""
    if name in config.FUNCTIONS:
        is_taken = inner._has_functions(name)
    else:
        is_taken = name in inner._config.options.in_use() and inner._config.get(name) != value
    if is_taken:
        raise ValueError(f"Both the wrapper and the optimizer inside have `{name}`. Give only one.")
    inner._set_setting(name, value)


class Lookahead(Wrapper):
    """Addons' Lookahead. Slow weights start as the weights, and once in `sync_period` updates:

        slow += slow_step_size * (weights - slow)
        weights = slow

    The slow weights take 4 bytes per parameter, and no further pass over memory.

    Args:
        optimizer: A tf_optim optimizer or its name. A stock one is converted, as by `from_keras`.
        sync_period: The updates from one such step to the next.
        slow_step_size: The share of the way that the slow weights go.
        name: The optimizer's name.
        **options: Shared options, such as `clipnorm`, for the optimizer inside; or `ema_dtype`.

    Examples:
        >>> ranger = tf_optim.addons.Lookahead(tf_optim.addons.RectifiedAdam(), sync_period=6)
        >>> model.compile(ranger, "mse")

    References:
        - Zhang et al. 2019, Lookahead Optimizer: k steps forward, 1 step back. arXiv:1907.08610
    """

    _preset: ClassVar[type[presets.Averaging]] = presets.Lookahead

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
        """Overwrites the variables with their averages, for good. `fit` does not do that.

        Args:
            var_list: Usually the model's `trainable_variables`.
        """
        variables = list(var_list)
        return self._as_op(lambda: self._finalize(variables), [])


class SWA(_Averaging):
    """Addons' stochastic weight averaging: the plain mean of snapshots of the weights.

        average += (weights - average) / n      # at snapshot number n

    `assign_average_vars`, `averaged_weights()` and `callbacks.SwapEMAWeights` put it in the model.
    Until the first snapshot they change nothing. Batch-norm statistics need `update_bn`.

    Args:
        optimizer: A tf_optim optimizer or its name. A stock one is converted, as by `from_keras`.
        start_averaging: The first snapshot follows update number `start_averaging + 1`.
        average_period: The updates from one snapshot to the next.
        name: The optimizer's name.
        **options: Shared options, such as `clipnorm`, for the optimizer inside; or `ema_dtype`.

    Examples:
        >>> swa = tf_optim.addons.SWA(tf_optim.SGD(0.01), start_averaging=0, average_period=1)
        >>> model.compile(swa, "mse")
        >>> history = model.fit(x, y, verbose=0)
        >>> _ = swa.assign_average_vars(model.trainable_variables)

    References:
        - Izmailov et al. 2018, Averaging Weights Leads to Wider Optima and Better Generalization.
          arXiv:1803.05407
    """

    _preset: ClassVar[type[presets.Averaging]] = presets.Swa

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
    """Addons' EMA of the weights. It starts as the first weights, and after each update:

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

    Examples:
        >>> model.compile(tf_optim.addons.MovingAverage("adam", average_decay=0.999), "mse")

    References:
        - Polyak and Juditsky 1992, Acceleration of Stochastic Approximation by Averaging.
    """

    _preset: ClassVar[type[presets.Averaging]] = presets.MovingAverage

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
        """Creates the state of the trainable ones, as the first step would.

        Args:
            model_weights: The model's variables.
        """
        self._maybe_build([variable for variable in model_weights if variable.trainable])

    @property
    def has_shadow_copy(self) -> bool:
        """Whether the averages exist yet."""
        return self._is_built

    @tf.autograph.experimental.do_not_convert
    def swap_weights(self) -> None:
        """Puts the averages in the model. A second call, or the next step, undoes it exactly."""
        if not self._enter_eval_mode(None, "`swap_weights`"):
            state = self._get_state()
            averaging.leave_eval_mode(state, state.var_states)
