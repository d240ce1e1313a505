"""Dynamic loss scaling for OptimizerV2."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_optim.legacy import _scaling
from tf_optim.legacy._keras import OptimizerV2, keras, register

_StockWrapper: Any = _scaling.stock_wrapper(OptimizerV2)


@register
class LossScaleOptimizer(_scaling.TfKerasWrapper, _StockWrapper):
    __doc__ = _scaling.DOC
    _front_end = "legacy"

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
        def gradients_of(scaled_loss: Any, tape: tf.GradientTape) -> Any:
            return self.inner_optimizer._compute_gradients(scaled_loss, var_list, grad_loss, tape)

        return self._minimize(loss, tape, name, gradients_of)

    @property
    def weights(self) -> list[tf.Variable]:
        return self._weight_list()

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "get_slot_names"]  # as the inner one

    def get_weights(self) -> list[Any]:
        return keras.backend.batch_get_value(self.weights)
