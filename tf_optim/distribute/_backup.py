"""Resumes Keras 3's `fit` at the batch at which it was interrupted."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_optim._base import checks
from tf_optim.distribute import _progress, _resume, _workers

_FILE, _GROUP = "backup.weights.h5", "tf_optim_backup"
_NOT_BEGUN = -1  # in place of an epoch's batches, before the callbacks have heard of it
_STATELESS = (keras.callbacks.History, keras.callbacks.ProgbarLogger)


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

    Examples:
        >>> model.compile(tf_optim.AdamW(), "mse")
        >>> backup = tf_optim.distribute.BackupAndRestore("backup", save_freq=500)
        >>> history = model.fit(x, y, callbacks=[backup], verbose=0)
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
        self._callbacks: list[Any] = []
        self._skip: _resume.Skip | None = None
        self._position = self._saved_at = 0, 0  # the epoch, and the batches of it that are done
        self._is_starting = False

    @property
    def _path(self) -> str:
        return tf.io.gfile.join(self.backup_dir, _FILE)

    def _together(self, work: str) -> contextlib.AbstractContextManager[None]:
        return _workers.together(self.model.distribute_strategy, f"{work} the backup")

    def on_train_begin(self, logs: Any = None) -> None:
        if self._skip is not None:  # an earlier `fit` was interrupted on its way to the backup
            self._skip.end()
        everyone = _resume.callback_list_of(self)
        self._callbacks, self._skip, self._is_starting = everyone.callbacks, None, True
        with self._fetched() as (_, values):
            if values:
                self._saved_at, self._is_starting = _position_in(values), False
                self._skip = _resume.Skip(self, everyone, self._has_arrived, self._resume)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._position = epoch, 0
        if self._is_starting:
            self._saved_at, self._is_starting = self._position, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Here every other callback is done with what came before, wherever it is in the list."""
        self._position, batches = (self._position[0], batch), self._saved_at[1]
        is_due = isinstance(self.save_freq, int) and batch >= max(batches, 0) + self.save_freq
        later = self._callbacks[self._callbacks.index(self) + 1 :]
        is_stale = batches == _NOT_BEGUN and not all(isinstance(c, _STATELESS) for c in later)
        if self._skip is None and (is_stale or is_due):
            self._saved_at = self._position
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._skip is None:
            self._saved_at = epoch + 1, _NOT_BEGUN
            self._save()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._skip is not None:
            self.model.stop_evaluating = True

    def on_train_end(self, logs: Any = None) -> None:
        if self._skip is not None:  # the backup is from a later epoch than this `fit` reaches
            self._skip.end()
            self._skip = None
            self._load()
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
            for callback in self._callbacks:
                if callback is not self:
                    callback.on_train_end(logs)
        with self._together("remove"), contextlib.suppress(tf.errors.NotFoundError):
            if self.delete_checkpoint and _workers.is_chief(self.model.distribute_strategy):
                tf.io.gfile.remove(self._path)

    def _has_arrived(self) -> bool:
        return self._position >= self._saved_at

    def _resume(self) -> None:
        """Tells the others of this epoch and batch. What they did before the backup is in it."""
        (epoch, batch), place = self._position, self._callbacks.index(self)
        earlier, later = self._callbacks[:place], self._callbacks[place + 1 :]
        has_begun = self._saved_at[1] != _NOT_BEGUN
        self._skip, self._saved_at = None, self._position
        self._load()
        if not has_begun:
            self.model.reset_metrics()
        for callback in earlier + later:
            callback.on_epoch_begin(epoch, {})
        for callback in earlier:
            callback.on_train_batch_begin(batch, {})
        with warnings.catch_warnings():  # of a learning rate that they have set, and the rest again
            warnings.simplefilter("ignore")
            if has_begun:
                self._load()
        for callback in later:
            callback.on_train_batch_begin(batch, {})

    # The file

    def _save(self) -> None:
        values = _progress.read(self.model, self._callbacks) | {"position": self._saved_at}
        with self._together("save"), tempfile.TemporaryDirectory() as own:
            path = os.path.join(own, _FILE)
            self.model.save_weights(path)
            if _workers.is_chief(self.model.distribute_strategy):
                with h5py.File(path, "a") as file:
                    file.create_group(_GROUP).update(values)
                tf.io.gfile.makedirs(self.backup_dir)
                tf.io.gfile.copy(path, self._path + ".partial", overwrite=True)
                tf.io.gfile.rename(self._path + ".partial", self._path, overwrite=True)

    @contextlib.contextmanager
    def _fetched(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Gives a local copy of the backup, and all but its weights. Without one that is empty."""
        with tempfile.TemporaryDirectory() as own:
            path, strategy = os.path.join(own, _FILE), self.model.distribute_strategy
            with self._together("read"):
                values = self._fetch(path)
            if not all(_workers.all_equal(strategy, number) for number in _position_in(values)):
                raise ValueError(
                    f"The workers do not find the same backup in '{self.backup_dir}'. It must be "
                    "a folder that they share."
                )
            yield path, values

    def _load(self) -> None:
        with self._fetched() as (path, values):
            if not _progress.fits(values, self.model):
                raise self._unusable("of a model with other metrics or random layers")
            with self._together("load"):
                self.model.load_weights(path)
            _progress.write(values, self.model, self._callbacks)

    def _fetch(self, path: str) -> dict[str, Any]:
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


def _position_in(values: dict[str, Any]) -> tuple[int, int]:
    epoch, batches = map(int, values.get("position", (-1, -1)))
    return epoch, batches
