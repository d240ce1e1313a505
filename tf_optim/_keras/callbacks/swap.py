"""Puts the averaged weights in the model whenever it is judged."""

import functools
from typing import Any, ClassVar

from tf_optim._base import checks
from tf_optim._keras.callbacks.base import OptimizerCallback
from tf_optim._step import averaging

Logs = dict[str, Any] | None


class SwapEMAWeights(OptimizerCallback):
    """Validates, evaluates and predicts with the moving average of the weights.

    The optimizer needs `use_ema=True`, or is schedule-free or a wrapper from `addons`. Unlike
    Keras's callback of this name, it gives the weights their own bits back, at the cost of a copy
    while they are swapped, and takes any `ema_dtype`.

    `fit` ends with the average in the model, under tf_keras too. Beside
    `EarlyStopping(restore_best_weights=True)`, that is the average which validated best. One that
    monitors a training metric restores the training weights, if it is listed after this callback.

    Args:
        swap_on_epoch: Also holds the average from the end of each epoch to the start of the next,
            so that later callbacks such as `ModelCheckpoint` see it. Earlier ones see the
            training weights, which are what a run needs to resume.
        optimizer: The one with the average, if it is not `model.optimizer`.
    """

    _fit_finalizes: ClassVar[bool]
    _stopper: ClassVar[Any]

    def __init__(self, swap_on_epoch: bool = False, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.swap_on_epoch = checks.flag("swap_on_epoch", swap_on_epoch)
        self._swap: averaging.Swap | None = None
        self._between_epochs = False

    def _swap_in(self) -> None:
        if self._swap is None:
            if averaging.is_waiting(self._engine):
                self._build()
            self._swap = averaging.Swap(self._engine)

    def _swap_out(self) -> None:
        if self._swap is not None and not self._between_epochs:
            self._swap.undo()
            self._swap = None

    def on_train_begin(self, logs: Logs = None) -> None:
        averaging.check_enabled(self._engine)
        self.on_epoch_begin(0)  # an earlier call may have been interrupted while swapped
        for stopper in self._stoppers():
            stopper.on_epoch_end = functools.partial(self._with_averages, stopper.on_epoch_end)

    def _stoppers(self) -> list[Any]:
        stoppers = (each for each in self._before + self._after if isinstance(each, self._stopper))
        return [
            stopper
            for stopper in stoppers
            if stopper.restore_best_weights and stopper.monitor[:4] == "val_"
        ]

    def _with_averages(self, on_epoch_end: Any, epoch: int, logs: Logs = None) -> None:
        """The weights that are kept must be those that were validated."""
        self._swap_in()
        try:
            on_epoch_end(epoch, logs)
        finally:
            self._swap_out()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._between_epochs = False
        self._swap_out()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.swap_on_epoch:
            self._swap_in()
            self._between_epochs = True

    def on_train_end(self, logs: Logs = None) -> None:
        engine = self._engine
        is_done = self._fit_finalizes and self._given is None and averaging.ends_training(engine)
        if self._swap is None and not is_done:
            averaging.overwrite(engine, engine.state.var_states)
        self._swap, self._between_epochs = None, False
        for stopper in self._stoppers():
            vars(stopper).pop("on_epoch_end", None)
            if stopper.best_weights is not None:
                self.model.set_weights(stopper.best_weights)
                averaging.restart(engine)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._swap_in()

    def on_test_end(self, logs: Logs = None) -> None:
        self._swap_out()

    def on_predict_begin(self, logs: Logs = None) -> None:
        self._swap_in()

    def on_predict_end(self, logs: Logs = None) -> None:
        self._swap_out()
