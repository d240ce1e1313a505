"""Dynamic loss scaling for OptimizerV2."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._keras import loss_scale
from tf_optim._step.loss_scale import DynamicScale, LossScaling, Policy, usable
from tf_optim.legacy._keras import keras, register
from tf_optim.legacy._optimizer import Optimizer, OptimizerV2

# The public name is a factory, which picks this class for an OptimizerV2.
_StockWrapper: Any = next(
    cls
    for cls in keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    if issubclass(cls, OptimizerV2)
)


@register
class LossScaleOptimizer(loss_scale.Forwarding, _StockWrapper):
    __doc__ = (
        loss_scale.DOC
        + """    dynamic: False keeps the scale at `initial_scale`.

As with the stock wrapper, `apply_gradients` takes what `get_unscaled_gradients` returns. `minimize`
and `fit` leave the unscaling to the fused step.
"""
    )

    def __init__(
        self,
        inner_optimizer: Optimizer,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        *,
        growth_ratio: float = Policy.growth_ratio,
        backoff_ratio: float = Policy.backoff_ratio,
        backoff_steps: int = Policy.backoff_steps,
    ) -> None:
        loss_scale.check_inner(inner_optimizer, Optimizer)
        policy = Policy(
            Policy.initial_scale if initial_scale is None else initial_scale,
            Policy.dynamic_growth_steps if dynamic_growth_steps is None else dynamic_growth_steps,
            growth_ratio,
            backoff_ratio,
            backoff_steps,
        )
        if dynamic is False and policy != Policy(policy.initial_scale):
            raise ValueError("With `dynamic=False` the scale neither grows nor backs off.")
        super().__init__(inner_optimizer, dynamic, initial_scale, dynamic_growth_steps)
        inner_optimizer._in_own_wrapper = True
        self._policy = policy
        self._dynamic_scale = None
        if dynamic:
            stock = self._loss_scale
            bad_steps = stock._add_weight("bad_steps", 0, tf.int64)
            self._dynamic_scale = DynamicScale(
                policy, stock.current_loss_scale, stock.counter, bad_steps
            )

    def build(self, var_list: Iterable[Any]) -> None:
        self._optimizer.build(var_list)

    def _step(self, pairs: Any, name: str | None, aggregate: bool, divisor: Any) -> Any:
        record = self._dynamic_scale.record if self._dynamic_scale else None
        return self._optimizer._step(pairs, name, aggregate, LossScaling(divisor, record))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step with gradients that are already unscaled, and adapts the scale."""
        return self._step(grads_and_vars, name, experimental_aggregate_gradients, 1.0)

    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        tape: tf.GradientTape | None = None,
    ) -> Any:
        if tape is None and not callable(loss):
            raise ValueError("`tape` is required when `loss` is a tensor.")
        tape = tf.GradientTape() if tape is None else tape
        scale = usable(self.loss_scale)

        def scaled_loss() -> tf.Tensor:
            value = loss() if callable(loss) else loss
            return value * tf.cast(scale, value.dtype)

        pairs = self._optimizer._compute_gradients(scaled_loss, var_list, grad_loss, tape=tape)
        return self._step(pairs, name, True, scalars.read(scale))

    @property
    def weights(self) -> list[tf.Variable]:
        """Unlike the stock wrapper's, these include the scale, so that an .h5 file keeps it."""
        return [*self._optimizer.weights, *(self._dynamic_scale or ())[1:]]

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def get_weights(self) -> list[Any]:
        return keras.backend.batch_get_value(self.weights)

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Also takes what the stock wrapper saved, which has no scale."""
        values, inner = list(weights), self._optimizer.weights
        self._optimizer._assign_all(inner if len(values) == len(inner) else self.weights, values)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | dataclasses.asdict(self._policy) if self.dynamic else config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        inner = config["inner_optimizer"]
        if isinstance(inner, Mapping) and inner.get("registered_name"):
            # The .h5 loader goes by the class's name alone, and would take our Adam for Keras's.
            inner = {**inner, "class_name": inner["registered_name"]}
        return super().from_config({**config, "inner_optimizer": inner}, custom_objects)
