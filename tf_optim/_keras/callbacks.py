"""Callbacks for `fit`, without a Keras base class."""

import inspect
import warnings
from typing import Any, ClassVar

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._keras import loss_scale
from tf_optim._keras.optimizer import Optimizer
from tf_optim._state import state
from tf_optim._step import averaging, report

Logs = dict[str, Any] | None


def _build(optimizer: Optimizer, model: Any) -> None:
    if not optimizer._engine.built:
        optimizer.build(model.trainable_variables)


class OptimizerLogger:
    """Adds the optimizer's state to the logs of `fit` at the end of each epoch.

    List it before `TensorBoard` and `CSVLogger`, which only see what earlier callbacks add.

    | key | value |
    |---|---|
    | `grad_norm` | of the latest update, unscaled and before clipping |
    | `skipped_steps` | so far; the stock loss-scaling wrappers do not report those they skip |
    | `learning_rate` | the optimizer's own, before any group's setting |
    | `learning_rate/<group>` | the largest rate in that group, for the next update |
    | `loss_scale` | if the loss is scaled |
    | `tuned_rate`, `tuned_momentum` | under YellowFin |
    """

    _writers: ClassVar[tuple[type, ...]]
    model: Any

    def set_model(self, model: Any) -> None:
        super().set_model(model)  # type: ignore[misc]
        # Keras tells a callback nothing of the others, but their list is what calls this method.
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        listed = getattr(caller, "callbacks", ())
        for callback in listed[: listed.index(self)] if self in listed else ():
            if isinstance(callback, self._writers):
                warnings.warn(
                    f"{type(callback).__name__} will not show the optimizer's values: "
                    "put OptimizerLogger before it in `callbacks`.",
                    stacklevel=2,
                )

    def on_train_begin(self, logs: Logs = None) -> None:
        loss_scale.unwrapped(self.model.optimizer)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None:
            return
        optimizer = loss_scale.unwrapped(self.model.optimizer)
        # CSVLogger fixes its columns after the first epoch, even if every step in it was skipped.
        _build(optimizer, self.model)
        logs.update(report.logs(optimizer._engine), learning_rate=_own_rate(optimizer))
        scale = loss_scale.current_scale(self.model.optimizer)
        if scale is not None:
            logs["loss_scale"] = scale


def _own_rate(optimizer: Any) -> float:
    rate = optimizer._rate_source()
    if scalars.is_schedule(rate):
        iterations = tf.convert_to_tensor(optimizer._engine.state.shared[state.ITERATIONS])
        rate = optimizer._call_schedule(rate, iterations)
    return float(scalars.read(rate))


class SwapEMAWeights:
    """Validates, evaluates and predicts with the moving average of the weights.

    The optimizer needs `use_ema=True`, or is schedule-free or a wrapper from `addons`. Unlike
    Keras's callback of this name, it gives the weights
    their own bits back, at the cost of a copy while they are swapped, and takes any `ema_dtype`.
    `fit` ends with the average in the model, under tf_keras too.

    List it before `EarlyStopping`, so that the weights which that restores are the ones that stay.

    Args:
        swap_on_epoch: Also holds the average from the end of each epoch to the start of the next,
            so that later callbacks such as `ModelCheckpoint` see it. Earlier ones see the
            training weights, which are what a run needs to resume.
    """

    _fit_finalizes: ClassVar[bool]
    model: Any

    def __init__(self, swap_on_epoch: bool = False) -> None:
        super().__init__()
        self.swap_on_epoch = checks.flag("swap_on_epoch", swap_on_epoch)
        self._swap: averaging.Swap | None = None
        self._between_epochs = False

    def _swap_in(self) -> None:
        if self._swap is None:
            optimizer = loss_scale.unwrapped(self.model.optimizer)
            if averaging.is_waiting(optimizer._engine):
                _build(optimizer, self.model)
            self._swap = averaging.Swap(optimizer._engine)

    def _swap_out(self) -> None:
        if self._swap is not None and not self._between_epochs:
            self._swap.undo()
            self._swap = None

    def on_train_begin(self, logs: Logs = None) -> None:
        averaging.check_enabled(loss_scale.unwrapped(self.model.optimizer)._engine)
        self.on_epoch_begin(0)  # an earlier call may have been interrupted while swapped

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._between_epochs = False
        self._swap_out()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.swap_on_epoch:
            self._swap_in()
            self._between_epochs = True

    def on_train_end(self, logs: Logs = None) -> None:
        engine = loss_scale.unwrapped(self.model.optimizer)._engine
        if self._swap is None and not (self._fit_finalizes and averaging.ends_training(engine)):
            averaging.overwrite(engine, engine.state.members)
        self._swap, self._between_epochs = None, False

    def on_test_begin(self, logs: Logs = None) -> None:
        self._swap_in()

    def on_test_end(self, logs: Logs = None) -> None:
        self._swap_out()

    def on_predict_begin(self, logs: Logs = None) -> None:
        self._swap_in()

    def on_predict_end(self, logs: Logs = None) -> None:
        self._swap_out()
