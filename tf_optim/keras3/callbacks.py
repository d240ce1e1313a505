"""Callbacks for `fit`. They see through both the stock loss-scaling wrapper and tf_optim's."""

import keras

from tf_optim._keras import callbacks as _shared

__all__ = ["OptimizerLogger", "SwapEMAWeights"]


class OptimizerLogger(_shared.OptimizerLogger, keras.callbacks.Callback):
    __doc__ = _shared.OptimizerLogger.__doc__
    _writers = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


class SwapEMAWeights(_shared.SwapEMAWeights, keras.callbacks.Callback):
    __doc__ = _shared.SwapEMAWeights.__doc__
    _fit_finalizes = True
