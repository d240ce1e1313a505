"""Resumes Keras 3's `fit` at the batch at which it was interrupted."""

import contextlib
import itertools
import os
import tempfile
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_optim._base import checks, compat
from tf_optim.distribute import _progress, _workers

_FILE, _GROUP = "backup.weights.h5", "tf_optim_backup"


class BackupAndRestore(keras.callbacks.Callback):
    """Saves the state of `fit`, and goes on from it when the program is started again.

    It stands in for Keras's callback on any number of workers, which all need it. The chief
    replaces one file in a single move, so a kill at any moment leaves a whole backup. That holds
    the weights, the optimizer, the metrics, the layers' random state, the epoch and batch, and what
    `EarlyStopping`, `ModelCheckpoint` and `ReduceLROnPlateau` have seen.

    Args:
        backup_dir: A folder that every worker can read.
        save_freq: "epoch", or a number of batches. There is a backup between epochs either way.
        delete_checkpoint: Removes the backup once `fit` has finished.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(backup_dir, str | os.PathLike) or not os.fspath(backup_dir):
            raise ValueError(f"`backup_dir` must name a folder. Received: {backup_dir!r}")
        if save_freq != "epoch":
            save_freq = checks.integer("save_freq", save_freq, at_least=1)
        self.backup_dir, self.save_freq = os.fspath(backup_dir), save_freq
        self.delete_checkpoint = checks.flag("delete_checkpoint", delete_checkpoint)
        self._fit: compat.Keras3Fit
        self._epoch, self._is_resuming = 0, False
        self._saved_at = 0, 0  # the epoch, and the batches of it that were done

    @property
    def _path(self) -> str:
        return tf.io.gfile.join(self.backup_dir, _FILE)

    def _together(self, work: str) -> contextlib.AbstractContextManager[None]:
        return _workers.together(self.model.distribute_strategy, f"{work} the backup")

    def on_train_begin(self, logs: Any = None) -> None:
        self._fit = compat.Keras3Fit(self.model)
        position = self._load()
        self._is_resuming = position is not None
        self._saved_at = epoch, batches = position or (self._fit.initial_epoch, 0)
        if self._is_resuming:
            self._pass_epochs(epoch)
            self._fit.start_at(epoch)
        if batches:
            self._pass_batches(batches)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._fit.start_at(None)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Here every other callback is done with what came before, wherever it is in the list."""
        epoch, batches = self._saved_at
        if self._is_resuming:  # they have been started afresh since, as have the metrics
            self._load()
            self._is_resuming = False
        elif self._epoch > epoch or (
            isinstance(self.save_freq, int) and batch >= batches + self.save_freq
        ):
            self._saved_at = self._epoch, batch
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.start_at(None)
        with self._together("remove"), contextlib.suppress(tf.errors.NotFoundError):
            if self.delete_checkpoint and _workers.is_chief(self.model.distribute_strategy):
                tf.io.gfile.remove(self._path)
        del self._fit  # which holds the data

    # The file

    def _save(self) -> None:
        values = _progress.read(self.model, self._fit.callbacks) | {"position": self._saved_at}
        with self._together("save"), tempfile.TemporaryDirectory() as own:
            path = os.path.join(own, _FILE)
            self.model.save_weights(path)
            if _workers.is_chief(self.model.distribute_strategy):
                with h5py.File(path, "a") as file:
                    file.create_group(_GROUP).update(values)
                tf.io.gfile.makedirs(self.backup_dir)
                tf.io.gfile.copy(path, self._path + ".partial", overwrite=True)
                tf.io.gfile.rename(self._path + ".partial", self._path, overwrite=True)

    def _load(self) -> tuple[int, int] | None:
        """Returns the epoch and the batch, if there is a backup."""
        with tempfile.TemporaryDirectory() as own:
            path = os.path.join(own, _FILE)
            with self._together("read"):
                values = self._fetch(path)
            epoch, batches = map(int, values.get("position", (-1, -1)))
            strategy = self.model.distribute_strategy
            if not all(_workers.all_equal(strategy, number) for number in (epoch, batches)):
                raise ValueError(
                    f"The workers do not find the same backup in '{self.backup_dir}'. It must be "
                    "a folder that they share."
                )
            if not values:
                return None
            self._fit.build()
            if not _progress.fits(values, self.model):
                raise self._unusable("of a model with other metrics or random layers")
            with self._together("load"):
                self.model.load_weights(path)
            _progress.write(values, self.model, self._fit.callbacks)
        return epoch, batches

    def _fetch(self, path: str) -> dict[str, Any]:
        """Copies the backup, if there is one, and returns all but its weights."""
        if not tf.io.gfile.exists(self._path):
            return {}
        tf.io.gfile.copy(self._path, path)
        try:
            with h5py.File(path) as file:
                return {name: file[_GROUP][name][()] for name in ("position", *file[_GROUP])}
        except (OSError, KeyError) as error:
            raise self._unusable(f"damaged ({error})") from None

    def _unusable(self, why: str) -> ValueError:
        return ValueError(f"The backup '{self._path}' is {why}. Remove it to start afresh.")

    # The input

    def _pass_epochs(self, epoch: int) -> None:
        """Takes the input to where it was. An epoch that is one whole pass need not be read."""
        for _ in range(self._fit.initial_epoch, epoch):
            with self._fit.next_epoch() as iterators:
                for iterator in iterators:
                    if not self._fit.epochs_are_whole_passes:
                        self._pass_execution(iterator)

    def _pass_execution(self, iterator: Any) -> None:
        next(iterator)  # which ends the epoch if there is no more
        for _ in itertools.islice(iterator, self.model.steps_per_execution - 1):
            pass

    def _pass_batches(self, batches: int) -> None:
        """`fit` starts an epoch at its first batch, so the first calls of its step only read."""
        model, train = self.model, self.model.train_function

        def read(iterator: Any) -> dict[str, Any]:
            nonlocal batches
            model.train_function = train
            self._pass_execution(iterator)
            batches -= model.steps_per_execution
            if batches > 0:
                model.train_function = read
            return model.get_metrics_result()

        model.train_function = read
