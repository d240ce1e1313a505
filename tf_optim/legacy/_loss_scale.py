"""Dynamic loss scaling for OptimizerV2."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, scalars
from tf_optim._checkpoint import saving
from tf_optim._keras import loss_scale
from tf_optim._step.loss_scale import DynamicScale, Policy, usable
from tf_optim.legacy._keras import OptimizerV2, keras, register
from tf_optim.legacy._optimizer import Optimizer

# The public name is a factory, which picks this class for an OptimizerV2.
_StockWrapper: Any = next(
    cls
    for cls in keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    if issubclass(cls, OptimizerV2)
)


@register
class LossScaleOptimizer(loss_scale.Wrapper, _StockWrapper):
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
        loss_scale.enclose(inner_optimizer)
        super().__init__(inner_optimizer, dynamic, initial_scale, dynamic_growth_steps)
        self._scale_variables = []
        if dynamic:
            fields = compat.V2WrapperFields(self)
            self._scale_variables = [*fields.scale_and_count(), fields.add_counter("bad_steps")]
        self._policy = policy

    @property
    def _dynamic_scale(self) -> DynamicScale | None:
        variables = self._scale_variables
        return loss_scale.dynamic_scale(self._policy, variables) if variables else None

    @property
    def loss_scale(self) -> tf.Tensor:
        return self._dynamic_scale.current() if self._dynamic_scale else super().loss_scale

    def build(self, var_list: Iterable[Any]) -> None:
        self.inner_optimizer.build(var_list)

    def _step(self, pairs: Any, name: str | None, aggregate: bool, divisor: Any) -> Any:
        pairs = list(pairs)
        grads, variables = zip(*pairs, strict=True) if pairs else ((), ())
        named = {} if aggregate else {"experimental_aggregate_gradients": False}

        def apply(inner: Any, unscaled: Any) -> Any:
            given = list(zip(unscaled, variables, strict=True))
            return inner.apply_gradients(given, name=name, **named)

        return self._step_inside(grads, variables, divisor, apply, summed=not aggregate)[0]

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step with gradients that are already unscaled, and adapts the scale."""
        return self._step(grads_and_vars, name, experimental_aggregate_gradients, 1.0)

    @tf.autograph.experimental.do_not_convert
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

        pairs = self.inner_optimizer._compute_gradients(scaled_loss, var_list, grad_loss, tape=tape)
        return self._step(pairs, name, True, scalars.read(scale))

    @property
    def weights(self) -> list[tf.Variable]:
        """Unlike the stock wrapper's, these include the scale, so that an .h5 file keeps it."""
        return [*self.inner_optimizer.weights, *self._scale_variables]

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "get_slot_names"]  # as the inner one

    def get_weights(self) -> list[Any]:
        return keras.backend.batch_get_value(self.weights)

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Also takes what the stock wrapper saved, which has no scale."""
        self.inner_optimizer._set_weights_and(saving.as_arrays(weights), self._scale_variables)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | dataclasses.asdict(self._policy) if self.dynamic else config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """Also takes the config of tf_keras's wrapper, whose stock optimizer becomes ours."""
        inner = config["inner_optimizer"]
        if isinstance(inner, Mapping):
            # The .h5 loader goes by the class's name alone, and would take our Adam for Keras's.
            name = inner.get("registered_name") or inner["class_name"]
            names = name, f"tf_optim>{name}"
            found = [keras.utils.get_registered_object(each, custom_objects) for each in names]
            if any(found):
                inner = next(filter(None, found)).from_config(inner["config"], custom_objects)
        return super().from_config({**config, "inner_optimizer": inner}, custom_objects)
