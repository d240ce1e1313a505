"""Addons' AverageModelCheckpoint, without a Keras base class."""

from typing import Any

from tf_optim._base import checks
from tf_optim._keras import loss_scale
from tf_optim._step import averaging


class AverageModelCheckpoint:
    """A `ModelCheckpoint` that saves the averaged weights.

    As in Addons, the monitored score is that of the training weights. To score what is saved, use
    `ModelCheckpoint` with `callbacks.SwapEMAWeights`.

    Args:
        update_weights: True leaves the average in the model after each save, so that training goes
            on from it. False gives the training weights back.
        filepath: As for `ModelCheckpoint`.
        *args: Its other arguments, by position.
        **kwargs: Its other arguments, by name.

    Examples:
        >>> model.compile(tf_optim.addons.MovingAverage("adam"), "mse")
        >>> save = tf_optim.addons.AverageModelCheckpoint(False, "average.keras")
        >>> history = model.fit(x, y, callbacks=[save], verbose=0)
    """

    model: Any

    def __init__(self, update_weights: bool, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(filepath, *args, **kwargs)  # type: ignore[call-arg]
        self.update_weights = checks.flag("update_weights", update_weights)

    def on_train_begin(self, logs: Any = None) -> None:
        averaging.check_enabled(loss_scale.unwrapped(self.model.optimizer)._resolver)
        super().on_train_begin(logs)  # type: ignore[misc]

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        optimizer = loss_scale.unwrapped(self.model.optimizer)
        if self.update_weights:
            optimizer._finalize(self.model.trainable_variables)
        with optimizer.averaged_weights():
            super()._save_model(*args, **kwargs)  # type: ignore[misc]
