"""Keras 3's ModelCheckpoint, for several workers."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import keras

from tf_optim.distribute import _workers


class ModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's callback, with its arguments, of which only the chief's files are kept.

    Every worker needs it, since saving can involve them all. The others save into a temporary
    folder. All go on once the chief's file is whole, and all raise if any could not write.

    Args:
        filepath: Where to save. Like the others, it is as in Keras.
        monitor: The key of the logs that `save_best_only` compares.
        verbose: 1 prints a line for each save.
        save_best_only: Saves only when `monitor` has improved.
        save_weights_only: Saves the weights, and not the whole model.
        mode: Whether "min" or "max" is better. "auto" decides from `monitor`.
        save_freq: "epoch", or a number of batches.
        initial_value_threshold: The value of `monitor` that the first save must beat.

    Examples:
        >>> best = tf_optim.distribute.ModelCheckpoint("best.keras", save_best_only=True)
    """

    filepath: str
    verbose: int

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.save_freq != "epoch":
            with self._saving():
                super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._saving():
            super().on_epoch_end(epoch, logs)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        strategy, path, verbose = self.model.distribute_strategy, self.filepath, self.verbose
        with _workers.together(strategy, "save a checkpoint"), contextlib.ExitStack() as stack:
            if not _workers.is_chief(strategy):
                ending = ".weights.h5" if self.save_weights_only else os.path.splitext(path)[1]
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                self.filepath, self.verbose = os.path.join(folder, "unused" + ending), 0
            try:
                yield
            finally:
                self.filepath, self.verbose = path, verbose
