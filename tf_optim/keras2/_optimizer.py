"""The adapter for the default optimizers of tf_keras, and of TensorFlow 2.11 to 2.15."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, scalars, views
from tf_optim._checkpoint import saving, snapshot
from tf_optim._config.arguments import Pairs
from tf_optim._config.averaging import Averaging, Keras2Ema
from tf_optim._keras import config as configs
from tf_optim._keras import extension_points
from tf_optim._keras.base import OptimizerBase
from tf_optim._keras.extension_points import is_ours
from tf_optim._keras.stepping import read_only
from tf_optim._keras.update_step import (
    LR_IS_COMPUTED,
    NO_SESSIONS,
    SubclassStep,
    UpdateStepOptimizer,
)
from tf_optim._rules.custom import CustomRule
from tf_optim._state.state import LEARNING_RATE
from tf_optim._step.python_step import PythonStep
from tf_optim.legacy._keras import keras
from tf_optim.legacy._tf_keras import TfKerasOptimizer
from tf_optim.legacy._weight_list import listed_in

_Stock: Any = keras.optimizers.Optimizer
_Class = TypeVar("_Class", bound=type)
_STOCK_SETTINGS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema", "ema_momentum"),
    "ema_overwrite_frequency",
)
_INSIDE = "inner_optimizer/vars"  # where the stock wrapper saves the state
_LOSS_SCALE = "loss_scale_"  # before the names of a wrapper's variables in a file


def register(cls: _Class) -> _Class:
    """The plain names are those of `tf_optim.legacy`."""
    namespace = cls._namespace if issubclass(cls, OptimizerBase) else ""
    keras.utils.register_keras_serializable("tf_optim", f"keras2.{namespace}{cls.__name__}")(cls)
    return cls


class Variables(list[tf.Variable]):
    """As in the stock class, `variables` may also be called."""

    def __call__(self) -> Self:
        return self


class _Placeholder:
    """Takes a value from the stock wrapper's own copy of the state, and drops it."""

    def assign(self, value: Any) -> None: ...


class _Keras2Step(SubclassStep):
    def update(self, pairs: Pairs) -> None:
        optimizer = self._optimizer
        for gradient, variable in pairs:
            if LEARNING_RATE not in optimizer._overrides:
                optimizer = optimizer._showing(self.learning_rate_of(variable))
            optimizer._update_step(gradient, self.local_copy(variable))


class Optimizer(UpdateStepOptimizer, TfKerasOptimizer, _Stock):
    """The base of every optimizer, and of one that you write in Python.

    Write a subclass as for tf_keras's `optimizers.Optimizer`: `__init__` calls
    `_build_learning_rate`, `build` creates the state with `add_variable_from_reference`, and
    `update_step(gradient, variable)` updates one variable. It then has groups, `lr_map`,
    accumulation and skipping, and its state is saved with its variables.
    """

    _front_end, _points = "keras2", extension_points.KERAS2
    _trailing = (*_STOCK_SETTINGS, "jit_compile", "name")
    _only_here = {"jit_compile": True, "gradient_aggregator": None}
    _stock_settings = _left_to_callers = _STOCK_SETTINGS
    _untracked = compat.Keras2Fields.TRACKED
    _saved_list: Sequence[Any] = ()  # from `from_config`, until the state is loaded or used

    def __init__(self, name: str, *more: Any, **options: Any) -> None:
        self._construct(locals())

    def _as_in_family(self, given: dict[str, Any]) -> dict[str, Any]:
        given["options"].pop("is_legacy_optimizer", None)
        if given["options"].pop("mesh", None) is not None:
            raise ValueError("`mesh` is not supported: tf_optim does not run on DTensor.")
        return super()._as_in_family(given)

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise RuntimeError(NO_SESSIONS)
        v2_hooks = extension_points.V2.hooks if "update_step" not in self._overrides else ()
        for name in sorted(filter(lambda name: hasattr(type(self), name), v2_hooks)):
            raise TypeError(
                f"{type(self).__name__} has `{name}`, which only an OptimizerV2 calls. Derive it "
                "from a class in `tf_optim.legacy`."
            )
        name, fields = values.get("name") or type(self).__name__, compat.Keras2Fields(self)
        compiles = checks.flag_or("jit_compile", values.get("jit_compile"), True)
        with compat.outside_traces():
            _Stock.__init__(self, name, jit_compile=compiles)
        fields.wrapped, fields.own_variables, fields.learning_rate = False, [], None
        if callable(learning_rate):
            fields.learning_rate = learning_rate
        elif learning_rate is not None:
            fields.learning_rate = self._build_learning_rate(learning_rate)
        self._store(_aggregator=values.get("gradient_aggregator"))

    def _attach(self) -> None:
        super()._attach()
        for inner in self._sharing_iterations():
            setattr(inner, compat.V2Fields.COUNTER, self._update_counter())

    def _share_learning_rate_of(self, inner: OptimizerBase) -> None:
        """The state takes it from `_lr_variable`, and the stock base keeps no list of its own."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == compat.Keras2Fields.LEARNING_RATE:  # which a Python rule's constructor sets
            self._reconfigure(self._config)

    def _averaging(self) -> Averaging | None:
        return Keras2Ema.of(self._config.options)

    def _update_counter(self) -> tf.Variable:
        return compat.Keras2Fields(self).counter

    def _has_stock_wrapper(self) -> bool:
        return compat.Keras2Fields(self).wrapped and not self._in_own_wrapper

    def _progress_in_stock_wrapper(self) -> list[Any]:
        """It counts the steps that it skips in `iterations`."""
        good = compat.Keras2Fields(self).loss_scale_variables().get("good_steps")
        return (
            super()._progress_in_stock_wrapper()
            if good is None
            else [good.numpy(), self.grad_norm.numpy()]
        )

    # The learning rate

    def _build_learning_rate(self, learning_rate: Any) -> Any:
        """A variable for a number. A schedule, a function or a variable stays as it is."""
        learning_rate = self._checked_learning_rate(learning_rate)
        if callable(learning_rate) or views.is_variable(learning_rate):
            return learning_rate
        with compat.outside_traces(), replicas.scope_of(self):
            dtype = tf.as_dtype(keras.backend.floatx())
            return self._plain_variable(LEARNING_RATE, tf.cast(learning_rate, dtype), dtype)

    def _given_lr(self) -> Any:
        source = compat.Keras2Fields(self).learning_rate
        if source is None:
            raise ValueError(
                f"{type(self).__name__} has no learning rate. In its `__init__`, write "
                "`self._learning_rate = self._build_learning_rate(learning_rate)`."
            )
        return source

    def _lr_source(self) -> Any:
        if LEARNING_RATE in self._overrides:
            return lambda: self._showing(self._lr_after(0)).learning_rate
        return self._given_lr()

    def _lr_variable(self) -> tf.Variable | None:
        source = compat.Keras2Fields(self).learning_rate
        return source if views.is_variable(source) else None

    def _lr_after(self, offset: int) -> tf.Tensor:
        """That of the next update, or with an offset of -1 of the latest."""
        value = scalars.read(self._evaluate(self._given_lr(), offset))
        return tf.cast(value, keras.backend.floatx())

    @property
    def learning_rate(self) -> Any:
        """A schedule gives its value in the latest update. `update_step` sees its variable's."""
        if self._arguments.learning_rate is not None:
            return self._arguments.learning_rate
        if views.is_variable(self._given_lr()):
            return self._given_lr()
        return read_only(self._lr_after(-1 if self._arguments.python_step is None else 0))

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        fields = compat.Keras2Fields(self)
        checked, before = self._checked_learning_rate(learning_rate), fields.learning_rate
        if callable(checked) or before is None:
            fields.learning_rate = self._build_learning_rate(checked)
            self._reconfigure(self._config)
            self._warn_if_traced(LEARNING_RATE)
        elif views.is_variable(before):
            replicas.assign(before, tf.cast(checked, before.dtype))
        else:
            raise TypeError(LR_IS_COMPUTED)

    # State

    def _stock_variables(self) -> Sequence[Any]:
        return compat.Keras2Fields(self).own_variables

    def _stock_fields_of_copy(self, slots: set[int]) -> dict[str, Any]:
        return compat.Keras2Fields(self).without_default_strategy()

    def _show_variables(self, known: Sequence[Any]) -> None:
        fields = compat.Keras2Fields(self)
        if len(known) != fields.count_indexed():
            self._build_index_dict(known)
        if self._rule is not CustomRule:  # a Python rule's `build` sets it, as with the stock base
            fields.built = bool(known or self._postponed)

    def add_variable_from_reference(
        self, model_variable: Any, variable_name: str, *args: Any, **kwargs: Any
    ) -> tf.Variable:
        return self._add_slot(model_variable, variable_name, *args, **kwargs)

    @property
    def variables(self) -> list[tf.Variable]:
        """The stock wrapper loads a copy of these by position, and raises unless they all fit.

        The state itself is loaded after that. So it is shown none while there is none, which suits
        a file without state, and in `load_model` what the config says that it saved.
        """
        if not self._has_stock_wrapper():
            return Variables(self._weight_list())
        saved = self._saved_list
        own = self._weight_list() if self._is_built else []
        specs = [snapshot.spec_of("", variable)[1:] for variable in own]
        fits = specs == [spec[1:] for spec in saved] and all(x[0] != "bfloat16" for x in specs)
        return Variables(own if fits or not saved else [_Placeholder()] * len(saved))

    def _after_step(self) -> None:
        self._store(_saved_list=())

    # The step

    def _make_python_step(self) -> PythonStep:
        return _Keras2Step(self)

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        """Of the loss times any `loss_scale_factor`, by which the step divides them again."""
        if self._config.options.loss_scale_factor is None or not (callable(loss) or tape):
            return super().compute_gradients(loss, var_list, tape)
        return super().compute_gradients(
            lambda: self.scale_loss(loss() if callable(loss) else loss), var_list, tape
        )

    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Pairs:
        return self._get_setting("gradient_aggregator")(list(grads_and_vars))

    def _aggregate(self, pairs: Pairs) -> Iterable[tuple[Any, Any]]:
        return self._sum_by("aggregate_gradients", pairs)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        *,
        experimental_aggregate_gradients: bool = True,
    ) -> tf.Variable:
        """Takes one step, and returns `iterations`."""
        if pairs := list(grads_and_vars):
            is_summed = skip_gradients_aggregation or not experimental_aggregate_gradients
            with tf.name_scope(name or self.name):
                self._step(*self._prepared(pairs, is_summed))
        return self.iterations

    def update_step(self, gradient: Any, variable: Any) -> None:
        """Applies the rule to one variable. Clipping and decay have come before, as in Keras."""
        self._apply_rule(gradient, variable, None, decays=False)

    # Saving

    def __dir__(self) -> list[str]:
        # A load reads each name here, and this one would match the state before the weights are in.
        return [name for name in super().__dir__() if name != "variables"]

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        stock = compat.Keras2Fields(self).for_saved_model() if exporting else {}
        return stock | super().checkpoint_children(exporting)

    def _load(self, saved: snapshot.Snapshot, restore: compat.Restore | None = None) -> None:
        self._store(_saved_list=())
        super()._load(saved, restore)

    def save_own_variables(self, store: Any) -> None:
        """The scale of any wrapper is saved too, which the stock one would lose."""
        self._exchange_local_sums()
        saving.write(store, self._manifest(), self._saved_arrays())
        for name, variable in compat.Keras2Fields(self).loss_scale_variables().items():
            store[_LOSS_SCALE + name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        group = compat.keras2_group(store)
        if group is not None and saving.MANIFEST not in group and _INSIDE in group.parent:
            inside = group.parent[_INSIDE]
            store = inside if group is store else type(store)(inside)  # which checks the datasets
        saved = saving.read(store)
        if saved is None:
            return
        scale = [
            (variable, np.asarray(store[_LOSS_SCALE + name]))
            for name, variable in compat.Keras2Fields(self).loss_scale_variables().items()
            if _LOSS_SCALE + name in store
        ]
        for variable, value in scale:
            snapshot.check_array(variable.name, value, variable.dtype, ())
        if group is not None:
            saved.weights_loaded = True
            saved.weights_beside = saving.weights_beside(saved, group.file)
        self._load(saved)
        for variable, value in scale:
            replicas.assign(variable, value)

    def get_config(self) -> dict[str, Any]:
        self._store(_saved_list=())
        own = {} if self._rule is CustomRule else {LEARNING_RATE: self._given_lr()}
        stock = {"name": self.name, "jit_compile": self.jit_compile, "is_legacy_optimizer": False}
        return stock | configs.plain(self, own) | configs.settings(self, _STOCK_SETTINGS)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """Takes the config of any family. That of a used `legacy` optimizer gives such a one.

        It may come from an .h5 file, in which tf_keras's wrapper for that family awaits it.
        """
        state = (config.get("resolved") or {}).get("state", {})
        is_legacy = "arrays" in state and "is_legacy_optimizer" not in config
        if is_legacy and is_ours(cls) and not cls._namespace:
            legacy = getattr(front_ends.named("legacy"), cls.__name__)
            return legacy.from_config(config, custom_objects)
        optimizer = super().from_config(config, custom_objects)
        optimizer._store(_saved_list=listed_in(state) if state.get("variables") else ())
        return optimizer
