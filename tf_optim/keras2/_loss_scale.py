"""Dynamic loss scaling for tf_keras's default family."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_optim.keras2._optimizer import Variables, register
from tf_optim.legacy import _scaling
from tf_optim.legacy._keras import keras

_StockWrapper: Any = _scaling.stock_wrapper(keras.optimizers.Optimizer)


@register
class LossScaleOptimizer(_scaling.TfKerasWrapper, _StockWrapper):
    __doc__ = _scaling.DOC
    _front_end = "keras2"

    @property
    def name(self) -> str:
        return self.inner_optimizer.name

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        skip_gradients_aggregation: bool = False,
        *,
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step with gradients that are already unscaled, and adapts the scale."""
        aggregate = experimental_aggregate_gradients and not skip_gradients_aggregation
        return self._step(grads_and_vars, name, aggregate, 1.0)

    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        return self.inner_optimizer.aggregate_gradients(grads_and_vars)

    @tf.autograph.experimental.do_not_convert
    def minimize(self, loss: Any, var_list: Any, tape: tf.GradientTape | None = None) -> None:
        def gradients_of(scaled_loss: Any, tape: tf.GradientTape) -> Any:
            return self.inner_optimizer.compute_gradients(scaled_loss, var_list, tape)

        self._minimize(loss, tape, None, gradients_of)

    @property
    def variables(self) -> list[tf.Variable]:
        return Variables(self._weight_list())

    # A file has the state where it would be without this wrapper.

    def __dir__(self) -> list[str]:
        hidden = "inner_optimizer", "_optimizer", "_trackable", "variables"
        return [name for name in super().__dir__() if name not in hidden]

    def save_own_variables(self, store: Any) -> None:
        self.inner_optimizer.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self.inner_optimizer.load_own_variables(store)
