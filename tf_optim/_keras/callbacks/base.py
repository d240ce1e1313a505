"""How a callback finds its optimizer."""

from typing import Any

from tf_optim._base import front_ends
from tf_optim._keras import loss_scale
from tf_optim._keras.optimizer import Optimizer

Logs = dict[str, Any] | None


class OptimizerCallback:
    model: Any

    def __init__(self, optimizer: Any = None) -> None:
        super().__init__()
        if optimizer is not None:
            loss_scale.unwrapped(optimizer)
        self._given = optimizer

    def set_model(self, model: Any) -> None:
        if (front_ends.keras_of(model).__name__, front_ends.keras_of(self).__name__) == (
            "tf_keras",
            "keras",
        ):
            raise ValueError(
                f"This {type(self).__name__} is for Keras 3, but the model is of tf_keras. Take it "
                "from `tf_optim.keras2.callbacks`."
            )
        super().set_model(model)  # type: ignore[misc]

    @property
    def _outer(self) -> Any:
        """The optimizer, or its loss-scaling wrapper."""
        return self.model.optimizer if self._given is None else self._given

    @property
    def _optimizer(self) -> Optimizer:
        return loss_scale.unwrapped(self._outer)

    def _build(self) -> None:
        """Which variables one of several optimizers has is known only from state that it loaded."""
        optimizer, variables = self._optimizer, self.model.trainable_variables
        if self._given is not None:
            unknown = optimizer._get_state().unknown(variables)
            records = optimizer._restore.match(unknown, is_whole_list=False).records
            variables = [v for v, record in zip(unknown, records, strict=True) if record]
        if variables:
            optimizer._maybe_build(variables)
