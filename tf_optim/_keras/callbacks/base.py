"""How a callback finds its optimizer, and the callbacks beside it."""

from typing import Any

from tf_optim._base import compat
from tf_optim._keras import loss_scale
from tf_optim._keras.optimizer import Optimizer
from tf_optim._step.engine import Engine


class OptimizerCallback:
    model: Any

    def __init__(self, optimizer: Any = None) -> None:
        super().__init__()
        if optimizer is not None:
            loss_scale.unwrapped(optimizer)
        self._given = optimizer
        self._before: list[Any] = []
        self._after: list[Any] = []

    def set_model(self, model: Any) -> None:
        super().set_model(model)  # type: ignore[misc]
        # Keras tells a callback nothing of the others, but their list is what calls this method.
        lists = (getattr(caller, "callbacks", ()) for _, caller in compat.callers(4))
        listed = next((list(each) for each in lists if self in each), [self])
        place = listed.index(self)
        self._before, self._after = listed[:place], listed[place + 1 :]

    @property
    def _outer(self) -> Any:
        """The optimizer, or its loss-scaling wrapper."""
        return self.model.optimizer if self._given is None else self._given

    @property
    def _optimizer(self) -> Optimizer:
        return loss_scale.unwrapped(self._outer)

    @property
    def _engine(self) -> Engine:
        return self._optimizer._engine

    def _build(self) -> None:
        """Which variables one of several optimizers has is known only from state that it loaded."""
        variables, archive = self.model.trainable_variables, self._engine.archive
        if self._given is not None:
            variables = [v for v in variables if archive.held and archive.record_of(v)]
        if variables:
            self._optimizer._maybe_build(variables)
