"""Dynamic loss scaling for Keras 3."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from tf_optim._base import scalars
from tf_optim._keras import loss_scale
from tf_optim._step.loss_scale import DynamicScale, LossScaling, Policy, usable
from tf_optim.keras3._optimizer import Optimizer, register


@register
class LossScaleOptimizer(loss_scale.Forwarding, keras.optimizers.LossScaleOptimizer):
    __doc__ = loss_scale.DOC
    inner_optimizer: Optimizer

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = Policy.initial_scale,
        dynamic_growth_steps: int = Policy.dynamic_growth_steps,
        name: str | None = None,
        *,
        growth_ratio: float = Policy.growth_ratio,
        backoff_ratio: float = Policy.backoff_ratio,
        backoff_steps: int = Policy.backoff_steps,
        **kwargs: Any,
    ) -> None:
        loss_scale.check_inner(inner_optimizer, Optimizer)
        policy = Policy(
            initial_scale, dynamic_growth_steps, growth_ratio, backoff_ratio, backoff_steps
        )
        super().__init__(
            inner_optimizer, policy.initial_scale, dynamic_growth_steps, name=name, **kwargs
        )
        self._policy = policy
        self.dynamic_scale = self._add_state("dynamic_scale", policy.initial_scale, "float32")
        self.step_counter = self._add_state("step_counter", 0, "int64")
        self.bad_step_counter = self._add_state("bad_step_counter", 0, "int64")

    def _add_state(self, name: str, value: float, dtype: str) -> keras.Variable:
        """The optimizer inside saves it with its own, so that all of it loads or none does."""
        inner = self.inner_optimizer
        with inner._variable_scope():
            variable = self.add_variable((), keras.initializers.Constant(value), dtype, name=name)
        inner._engine.store.add(name, variable.value)
        inner._engine.store.optional.add(name)
        return variable

    @property
    def _dynamic_scale(self) -> DynamicScale:
        variables = self.dynamic_scale, self.step_counter, self.bad_step_counter
        return DynamicScale(self._policy, *(variable.value for variable in variables))

    def build(self, var_list: Iterable[Any]) -> None:
        self.inner_optimizer.build(var_list)
        self.built = self.inner_optimizer.built

    def scale_loss(self, loss: Any) -> Any:
        return keras.ops.multiply(loss, usable(self.dynamic_scale.value))

    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Takes one step with gradients of the scaled loss, and adapts the scale."""
        state = self._dynamic_scale
        scaling = LossScaling(scalars.read(usable(state.scale)), state.record)
        self.inner_optimizer._step(grads, trainable_variables, scaling)
        self.built = self.inner_optimizer.built

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> keras.Variable:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def set_weights(self, weights: Iterable[Any]) -> None:
        self.inner_optimizer._assign_all([variable.value for variable in self.variables], weights)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {"inner_optimizer": self.inner_optimizer}

    def save_own_variables(self, store: Any) -> None:
        """Keras saves the optimizer inside by itself, and that holds the scale."""

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        if len(store.keys()):
            message = (
                "Skipping the loss scale, because tf_optim.LossScaleOptimizer did not save it."
            )
            warnings.warn(message, stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dataclasses.asdict(self._policy)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        return super().from_config(dict(config), custom_objects)
