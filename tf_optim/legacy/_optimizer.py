"""The engine as an OptimizerV2."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, scalars, views
from tf_optim._keras import optimizer
from tf_optim._step import replicas
from tf_optim._step.engine import Engine
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.store import LEARNING_RATE, Initial
from tf_optim.legacy._keras import keras

OptimizerV2: Any = keras.optimizers.legacy.Optimizer


class Optimizer(optimizer.Optimizer, OptimizerV2):
    _HAS_AGGREGATE_GRAD = True
    _trailing = ("name",)
    _front_end_defaults = {"gradient_aggregator": None, "gradient_transformers": None}
    _is_wrapped_by_loss_scale_optimizer = False
    _in_own_wrapper = False
    _shown_iterations: tf.Variable | None = None

    def _rename(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        epsilon = kwargs.get("epsilon", True)
        if epsilon is None or (scalars.is_zero(epsilon) and self._rule.family == "adam"):
            kwargs = kwargs | {"epsilon": keras.backend.epsilon()}
        if "lr" not in kwargs or "learning_rate" in kwargs:
            return kwargs
        warnings.warn("The `lr` argument is deprecated; use `learning_rate`.", stacklevel=3)
        return {"learning_rate" if name == "lr" else name: value for name, value in kwargs.items()}

    def _initialize_front_end(self, engine: Engine, learning_rate: Any, **others: Any) -> None:
        options = engine.options
        clips = options.clipnorm or options.global_clipnorm or options.clipvalue
        if clips and others.get("gradient_transformers"):
            raise ValueError("Clipping and `gradient_transformers` cannot both be set.")
        OptimizerV2.__init__(self, others.pop("name", None) or type(self).__name__, **others)
        self._set_hyper("learning_rate", learning_rate)
        self._custom_aggregator = others.get("gradient_aggregator") is not None
        self._engine = engine

    # Callbacks change some hyperparameters of an OptimizerV2 while it trains, as variables.

    def _get_setting(self, name: str) -> Any:
        if name in self._rule.adjustable:
            self._engine.create_scalars()
        return super()._get_setting(name)

    def _set_setting(self, name: str, value: Any) -> None:
        current = self._get_setting(name)
        if isinstance(current, tf.Variable) and checks.is_number(value):
            dataclasses.replace(self._holder(name), **{name: value})  # validates
            current.assign(value)
        else:
            super()._set_setting(name, value)

    def _make_hyperparameters_variables(self) -> None:
        rule = self._engine.rule
        for name in rule.adjustable:
            value = getattr(rule, name)
            if checks.is_number(value) and value != 0:  # 0 decides which slots there are
                setattr(rule, name, _plain_variable(name, value, tf.float64))

    # engine.Host

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        # `add_slot` would make a SavedModel unloadable where a slot's shape or dtype differs.
        return _plain_variable(f"{self._name}/{name}", initial, dtype)

    def _update_counter(self) -> tf.Variable:
        self._make_hyperparameters_variables()
        return OptimizerV2.iterations.fget(self)

    def _rate_source(self) -> Any:
        self._create_hypers()
        return self._hyper["learning_rate"]

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor:
        return schedule(tf.cast(iterations, tf.float32))

    def _expects_overflow(self) -> bool:
        mixed = keras.mixed_precision.global_policy().name == "mixed_float16"
        return mixed or self._is_wrapped_by_loss_scale_optimizer

    # OptimizerV2's interface

    @property
    def iterations(self) -> tf.Variable:
        """The number of real updates, which leaves out micro-steps and skipped steps."""
        counter = self._engine.scalars["iterations"]
        if not self._is_wrapped_by_loss_scale_optimizer or self._in_own_wrapper:
            return counter
        # The stock wrapper adds 1 to this variable whenever it skips a step, which would upset
        # the bias correction and the start of the average. It gets a copy, which each step resets.
        if self._shown_iterations is None:
            with tf.init_scope(), self._variable_scope():
                self._shown_iterations = _plain_variable("iter", counter.numpy(), tf.int64)
        return self._shown_iterations

    @iterations.setter
    def iterations(self, variable: tf.Variable) -> None:
        OptimizerV2.iterations.fset(self, variable)

    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the state, and resolves the groups."""
        self._engine.build(list(var_list))

    def _create_all_weights(self, var_list: Iterable[Any]) -> None:
        self.build(var_list)

    def _create_slots(self, var_list: Iterable[Any]) -> None:
        self.build(var_list)

    def _transform_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.scale_loss(loss)

    def get_gradients(self, loss: tf.Tensor, params: Any) -> list[tf.Tensor]:
        return super().get_gradients(self.scale_loss(loss), params)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step, and returns `iterations`."""
        return self._step(grads_and_vars, name, experimental_aggregate_gradients, None)

    def _step(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None,
        aggregate: bool,
        scaling: LossScaling | None,
    ) -> Any:
        pairs = list(grads_and_vars)
        if not pairs:
            return tf.no_op()
        if not self._engine.built:
            self.build(variable for _, variable in pairs)
        with tf.name_scope(name or self._name):
            if aggregate and (self._custom_aggregator or self.gradient_transformers):
                pairs, aggregate = self._aggregate_gradients(pairs), False
            for transform in self.gradient_transformers:
                pairs = transform([pair for pair in pairs if pair[0] is not None])
            grads, variables = zip(*pairs, strict=True)
            self._engine.step(grads, variables, summed=not aggregate, scaling=scaling)
            counter = self._engine.scalars["iterations"]
            if self.iterations is not counter:
                views.local(self.iterations).assign(views.local(counter))
        if self.iterations is not counter and not tf.executing_eagerly():
            return replicas.shared_op()  # like the other branch of the stock wrapper's `cond`
        return self.iterations

    def __dir__(self) -> list[str]:
        # A checkpoint saves the slots of whatever lists this name, and refuses any that it has
        # already met as a child, as it has ours.
        return [name for name in super().__dir__() if name != "get_slot_names"]

    def get_slot_names(self) -> list[str]:
        if self._is_wrapped_by_loss_scale_optimizer:  # the wrapper would offer them to a checkpoint
            return []
        names = (name for member in self._engine.members for name in member.arrays)
        return list(dict.fromkeys(names))

    def get_slot(self, var: tf.Variable, slot_name: str) -> tf.Variable:
        """A slot as it is stored. `read_state` decodes it."""
        return self._engine.member(var).arrays[slot_name]

    @property
    def weights(self) -> list[tf.Variable]:
        self._engine.create_scalars()
        self._engine.store.warn_if_incomplete()
        return [v for name, v in self._engine.store.variables.items() if name != LEARNING_RATE]

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assigns a value to each of `weights`, or raises and assigns none."""
        self._assign_all(self.weights, weights)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        # A loss-scaling wrapper tracks its own state through the optimizer inside it.
        scale = OptimizerV2._lookup_dependency(self, "loss_scale")
        if scale is not None:
            children["loss_scale"] = scale
        return children

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> None:
        """A stock optimizer's checkpoint offers slots, which are not ours."""

    def _serialize_rate(self, rate: Any) -> Any:
        return keras.optimizers.schedules.serialize(rate)

    @classmethod
    def _deserialize_rate(cls, config: Any, custom_objects: Any) -> Any:
        return keras.optimizers.schedules.deserialize(config, custom_objects=custom_objects)

    def get_config(self) -> dict[str, Any]:
        rate = self._plain(self._hyper["learning_rate"])
        return {"name": self._name, "learning_rate": rate, **self._settings_config()}


def _plain_variable(name: str, initial: Any, dtype: tf.DType) -> tf.Variable:
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(initial, trainable=False, name=name, dtype=dtype, aggregation=aggregation)
