"""The engine as a Keras 3 optimizer."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import views
from tf_optim._keras import arguments, optimizer
from tf_optim._state.layout import AVERAGE
from tf_optim._step import replicas
from tf_optim._step.engine import Engine
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.store import Initial

register = keras.saving.register_keras_serializable("tf_optim")


class Optimizer(optimizer.Optimizer, keras.optimizers.Optimizer):
    _trailing = (
        "weight_decay",
        "clipnorm",
        "clipvalue",
        "global_clipnorm",
        "use_ema",
        "ema_momentum",
        "ema_overwrite_frequency",
        "loss_scale_factor",
        "gradient_accumulation_steps",
        "name",
    )
    _in_stock_wrapper = False

    def _initialize_front_end(self, engine: Engine, learning_rate: Any, **others: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"tf_optim needs Keras's TensorFlow backend, but it is '{keras.backend.backend()}'."
                " Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
        options = engine.options
        if options.clipvalue and (options.clipnorm or options.global_clipnorm):
            raise ValueError(
                "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set."
            )
        is_variable = views.is_variable(learning_rate)
        first_rate = (lambda: learning_rate) if is_variable else learning_rate
        keras.optimizers.Optimizer.__init__(self, first_rate, **others)
        if is_variable:
            self._learning_rate = learning_rate
        self._engine = engine
        engine.create_scalars()

    def __setattr__(self, name: str, value: Any) -> None:
        # Clearing this is the only sign that Keras's LossScaleOptimizer gives of wrapping us.
        if name == "loss_scale_factor" and value is None and "_engine" in vars(self):
            self._in_stock_wrapper = True
        if isinstance(getattr(type(self), name, None), arguments.Setting):
            object.__setattr__(self, name, value)  # Keras would wrap lists and dicts
        else:
            super().__setattr__(name, value)

    # engine.Host

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        variable = keras.Variable(
            lambda shape, dtype: initial(),
            shape,
            dtype.name,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=name,
        )
        self._track_variable(variable)
        return variable.value

    def _update_counter(self) -> tf.Variable:
        return self._iterations.value

    def _rate_source(self) -> Any:
        return self._learning_rate

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor:
        return schedule(iterations)

    def _expects_overflow(self) -> bool:
        return self._in_stock_wrapper or keras.config.dtype_policy().name == "mixed_float16"

    # Keras's interface

    @property
    def iterations(self) -> keras.Variable:
        """The number of real updates, which leaves out micro-steps and skipped steps."""
        return self._iterations

    @property
    def _model_variables_moving_average(self) -> list[tf.Variable | None]:
        """What Keras's SwapEMAWeights reads."""
        if not self._engine.options.use_ema:
            raise AttributeError("The optimizer keeps no average.")
        return [member.arrays.get(AVERAGE) for member in self._engine.members]

    def build(self, variables: Iterable[Any]) -> None:
        """Creates the state, and resolves the groups."""
        variables = list(variables)
        was_built = self._engine.built
        with keras.name_scope(self.name):
            self._engine.build(variables)
        if not was_built and variables:
            # Keras would track these as the optimizer's own variables.
            object.__setattr__(self, "_trainable_variables", variables)
            self.built = True

    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Takes one step. Without `trainable_variables`, `grads` follow those given to `build`."""
        if self._in_stock_wrapper and replicas.count() > 1:
            warnings.warn(
                "Keras's LossScaleOptimizer adapts the scale to the first replica only. An "
                "overflow on another replica is skipped, but only tf_optim.LossScaleOptimizer also "
                "lowers the scale.",
                stacklevel=2,
            )
        self._step(grads, trainable_variables, None)

    def _step(
        self, grads: Sequence[Any], variables: Iterable[Any] | None, scaling: LossScaling | None
    ) -> None:
        if len(grads) == 0:
            return
        variables = self._trainable_variables if variables is None else list(variables)
        if not self._engine.built:
            self.build(variables)
        self._engine.positions([])
        self._engine.step(grads, variables, scaling=scaling)

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assigns a value to each of `variables`, or raises and assigns none."""
        self._assign_all([variable.value for variable in self.variables], weights)

    def save_own_variables(self, store: Any) -> None:
        self._engine.store.save(store)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        self._engine.store.load(store)

    def _serialize_rate(self, rate: Any) -> Any:
        return keras.saving.serialize_keras_object(rate)

    @classmethod
    def _deserialize_rate(cls, config: Any, custom_objects: Any) -> Any:
        return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)

    def get_config(self) -> dict[str, Any]:
        rate = self._learning_rate
        is_function = callable(rate) and not views.is_variable(rate)
        rate = self._serialize_rate(rate) if is_function else self._plain(rate)
        return {"name": self.name, "learning_rate": rate, **self._settings_config()}
