"""Callbacks for `fit`. They see through both the stock loss-scaling wrapper and tf_optim's."""

from tf_optim._keras import callbacks as _shared
from tf_optim.legacy._keras import keras

__all__ = ["OptimizerLogger", "SwapEMAWeights"]


class OptimizerLogger(_shared.OptimizerLogger, keras.callbacks.Callback):
    __doc__ = _shared.OptimizerLogger.__doc__
    _writers = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


class SwapEMAWeights(_shared.SwapEMAWeights, keras.callbacks.Callback):
    __doc__ = _shared.SwapEMAWeights.__doc__
    _fit_finalizes = False
