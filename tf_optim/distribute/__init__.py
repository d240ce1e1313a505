"""Training on several machines with `fit`. The callbacks follow `tf.keras`."""

from typing import TYPE_CHECKING

from tf_optim._base import front_ends as _front_ends
from tf_optim.distribute._strategy import MultiWorkerMirroredStrategy

if TYPE_CHECKING or _front_ends.current().__name__ == "tf_optim.keras3":
    from tf_optim.distribute._backup import BackupAndRestore
    from tf_optim.distribute._checkpoint import ModelCheckpoint
else:  # Keras 2's own know about workers
    from tf_optim.legacy._keras import keras as _keras

    BackupAndRestore = _keras.callbacks.BackupAndRestore
    ModelCheckpoint = _keras.callbacks.ModelCheckpoint

__all__ = ["BackupAndRestore", "ModelCheckpoint", "MultiWorkerMirroredStrategy"]
