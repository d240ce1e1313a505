"""The adapter for Keras 3."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import keras
import numpy as np
import tensorflow as tf

from tf_optim._base import compat, replicas, views
from tf_optim._checkpoint import positional, saving, trackables
from tf_optim._config.arguments import Arguments, LearningRate
from tf_optim._config.options import Options
from tf_optim._keras import config, extension_points
from tf_optim._keras.base import OptimizerBase
from tf_optim._keras.update_step import LR_IS_COMPUTED
from tf_optim._state.spec import AVERAGE
from tf_optim._state.state import Initial
from tf_optim._step import gradients
from tf_optim.keras3._subclasses import Subclassing

register = keras.saving.register_keras_serializable("tf_optim")

_STOCK_SETTINGS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema", "ema_momentum"),
    *("ema_overwrite_frequency", "loss_scale_factor", "gradient_accumulation_steps"),
)


class _Variables(list[Any]):
    """An optimizer's `variables`, which also learn those of Keras's LossScaleOptimizer.

    That wrapper lists its own variables plus these, and loads nothing unless their number is the
    saved one. The number grows with each stage of unfreezing, so the optimizer loads the scale.
    """

    def __init__(self, variables: Iterable[Any], of_wrapper: list[Any]) -> None:
        super().__init__(variables)
        self._of_wrapper = of_wrapper

    def __radd__(self, earlier: list[Any]) -> list[Any]:
        if any(getattr(variable, "name", None) == "dynamic_scale" for variable in earlier):
            self._of_wrapper[:] = map(views.unwrap, earlier)
        return [*earlier, *self]

    def __reduce__(self) -> Any:
        return list, (list(self),)


class Optimizer(Subclassing):
    """The base of every optimizer, and of one that you write in Python.

    Write a subclass as for `keras.optimizers.Optimizer`: `build` creates the state with
    `add_variable_from_reference`, and `update_step` updates one variable. It then has groups,
    `lr_map`, accumulation, clipping after the replicas' sum, skipping and the EMA, and its
    state is saved with its variables.

    Examples:
        >>> class SignSGD(tf_optim.Optimizer):
        ...     def update_step(self, gradient, variable, learning_rate):
        ...         self.assign_sub(variable, learning_rate * tf.sign(gradient))
        >>> model.compile(SignSGD(1e-3, lr_map={"head/": 10}, use_ema=True), "mse")
    """

    _front_end, _keras, _points = "keras3", keras, extension_points.KERAS3
    _trailing = (*_STOCK_SETTINGS, "name")
    _stock_settings = _left_to_callers = _STOCK_SETTINGS
    _in_stock_wrapper = False
    _of_stock_wrapper: list[tf.Variable]

    def __init__(
        self, learning_rate: LearningRate, *more: Any, **options: Unpack[Arguments]
    ) -> None:
        self._construct(locals())

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"tf_optim needs Keras's TensorFlow backend, but it is '{keras.backend.backend()}'."
                " Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
        is_variable = views.is_variable(learning_rate)
        initial_lr = (lambda: learning_rate) if is_variable else learning_rate
        with compat.outside_traces():
            keras.optimizers.Optimizer.__init__(self, initial_lr, name=values.get("name"))
        if is_variable:
            compat.Keras3Fields(self).learning_rate = learning_rate

    def _attach(self) -> None:
        self._store(_untracked=tuple(compat.tracked(self)), _of_stock_wrapper=[])
        super()._attach()
        for inner in self._sharing_iterations():
            inner._count_with(self.iterations)

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        if options.clipvalue and (options.clipnorm or options.global_clipnorm):
            raise ValueError(
                "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras's LossScaleOptimizer clears this, which tells an optimizer that its loss is scaled.
        if name == "loss_scale_factor" and value is None and "_resolver" in vars(self):
            self._store(_in_stock_wrapper=self.loss_scale_factor is None)
        super().__setattr__(name, value)

    def _share_learning_rate_of(self, inner: OptimizerBase) -> None:
        learning_rate = compat.Keras3Fields(inner).learning_rate
        if views.is_keras3_variable(learning_rate):
            compat.Keras3Fields(self).track(learning_rate)

    def _count_with(self, counter: keras.Variable) -> None:
        fields = compat.Keras3Fields(self)
        place = next(k for k, own in enumerate(fields.own_variables) if own is fields.counter)
        fields.own_variables[place] = fields.counter = counter
        self._create_scalars()

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        with keras.name_scope(self.name, caller=self):
            variable = keras.Variable(
                lambda shape, dtype: initial(),
                shape,
                dtype.name,
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
                name=name,
            )
        compat.Keras3Fields(self).track(variable)
        return variable.value

    def _update_counter(self) -> tf.Variable:
        return compat.Keras3Fields(self).counter.value

    def _lr_source(self) -> Any:
        if {"learning_rate", "_get_current_learning_rate"}.intersection(self._overrides):
            return lambda: self.learning_rate
        return compat.Keras3Fields(self).learning_rate

    def _lr_variable(self) -> tf.Variable | None:
        learning_rate = compat.Keras3Fields(self).learning_rate
        return views.unwrap(learning_rate) if views.is_variable(learning_rate) else None

    def _has_stock_wrapper(self) -> bool:
        return self._in_stock_wrapper and not self._in_own_wrapper

    def _is_mixed_float16(self) -> bool:
        return keras.config.dtype_policy().name == "mixed_float16"

    # Keras's interface

    @property
    def iterations(self) -> keras.Variable:
        """The number of real updates, which leaves out micro-steps and skipped steps."""
        return compat.Keras3Fields(self).counter

    @property
    def learning_rate(self) -> Any:
        """Within `update_step`, the learning rate of the variable that it was called for."""
        shown = self._arguments.learning_rate
        if shown is None or "learning_rate" in self._overrides:
            return keras.optimizers.Optimizer.learning_rate.fget(self)
        return shown

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        fields, learning_rate = (
            compat.Keras3Fields(self),
            self._checked_learning_rate(learning_rate),
        )
        before = fields.learning_rate
        if callable(before) and not callable(learning_rate):
            raise TypeError(LR_IS_COMPUTED)
        keras.optimizers.Optimizer.learning_rate.fset(self, learning_rate)
        if fields.learning_rate is not before:
            self._reconfigure(self._config)
            self._warn_if_traced("learning_rate")

    @property
    def _model_variables_moving_average(self) -> list[tf.Variable | None]:
        """What Keras's SwapEMAWeights reads."""
        if not self._resolver.averaging:
            raise AttributeError("The optimizer keeps no average.")
        return [var_state.arrays.get(AVERAGE) for var_state in self._restore.state.var_states]

    def _show_variables(self, known: Sequence[Any]) -> None:
        fields = compat.Keras3Fields(self)
        fields.trainable_variables = list(self._postponed or known)
        fields.indices = {fields.key(variable): k for k, variable in enumerate(known)}
        self.built = bool(fields.trainable_variables)

    @property
    def variables(self) -> list[Any]:
        return _Variables(self._stock_variables(), self._of_stock_wrapper)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Takes one step.

        Args:
            grads: A gradient for each variable: a tensor, `tf.IndexedSlices` or None.
            trainable_variables: The variables. None stands for those given to `build`.
        """
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            raise ValueError(
                "The optimizer is not built yet. Call `build(variables)`, or pass them."
            )
        given = compat.Keras3Fields(self).trainable_variables
        variables = given if trainable_variables is None else list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if self._has_stock_wrapper() and not replicas.first_speaks_for_all():
            if replicas.decide_apart():
                raise ValueError(
                    "Keras's LossScaleOptimizer would skip a step on one worker or GPU alone, and "
                    "leave the others waiting. Use tf_optim.LossScaleOptimizer."
                )
            warnings.warn(
                "Keras's LossScaleOptimizer adapts the scale to the first replica only. An "
                "overflow on another replica is skipped, but only tf_optim.LossScaleOptimizer also "
                "lowers the scale.",
                stacklevel=2,
            )
        self._maybe_build(variables)
        divisor = self._config.options.loss_scale_factor or 1.0
        if "_backend_apply_gradients" in self._overrides:
            self._through_subclass(gradients.unscaled(grads, variables, divisor), variables)
        else:
            self._take_step(grads, variables, divisor)

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assigns a value to each of `variables`, or raises and assigns none."""
        state = self._get_state()
        variables = [variable.value for variable in self.variables]
        positional.assign_in_order(state, variables, saving.as_arrays(weights))

    def save_own_variables(self, store: Any) -> None:
        self._exchange_local_sums()
        saving.write(store, self._manifest(), self._saved_arrays())

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        source, can_search = store, compat.can_read_beside(store)
        # The run that was saved may have had a loss-scaling wrapper, or none.
        places = ["inner_optimizer"]
        if self._in_stock_wrapper or self._in_own_wrapper:
            places.append("..")
        if can_search and saving.MANIFEST not in list(store.keys()):  # Keras 3.7's has no `in`
            entries = (compat.entry_beside(store, place) for place in places)
            source = next((entry for entry in entries if saving.MANIFEST in entry), store)
        saved = saving.read(source)
        if saved is None:
            return
        saved.weights_loaded = compat.is_keras3_file(store)
        saved.weights_beside = saving.weights_beside(saved, compat.keras3_hdf5(store))
        self._load(saved)
        if can_search and self._of_stock_wrapper:
            names = [str(k) for k in range(len(self._of_stock_wrapper))]
            entry = compat.entry_beside(store, "..")
            for name in entry.keys() & names:
                replicas.assign(self._of_stock_wrapper[int(name)], np.asarray(entry[name]))

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        children = super().checkpoint_children(exporting)
        if exporting:
            return children
        # Keras's wrapper looks for its optimizer under this name, so the state is there as well.
        if "_alias" not in vars(self):
            own = {name: child for name, child in children.items() if child is self._node}
            self.__dict__["_alias"] = trackables.Fixed(lambda: own, self._restored_inside)
        return children | {"inner_optimizer": self._alias}

    def _restored_inside(self, name: str, children: Mapping[str, Any]) -> Any:
        return self.restored_child(name, super().checkpoint_children(False))

    def _serialize_schedule(self, schedule: Any) -> Any:
        return keras.saving.serialize_keras_object(schedule)

    @classmethod
    def _deserialize_schedule(cls, config: Any, custom_objects: Any) -> Any:
        return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)

    def get_config(self) -> dict[str, Any]:
        learning_rate = compat.Keras3Fields(self).learning_rate
        is_function = callable(learning_rate) and not views.is_variable(learning_rate)
        learning_rate = (
            self._serialize_schedule(learning_rate)
            if is_function
            else config.plain(self, learning_rate)
        )
        return {
            "name": self.name,
            "learning_rate": learning_rate,
            **config.settings(self, _STOCK_SETTINGS),
        }
