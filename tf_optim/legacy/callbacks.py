"""Callbacks for `fit`. They see through both the stock loss-scaling wrapper and tf_optim's."""

from tf_optim._keras.callbacks import logger as _logger
from tf_optim._keras.callbacks import swap as _swap
from tf_optim.legacy._keras import keras

__all__ = ["OptimizerLogger", "SwapEMAWeights"]


class OptimizerLogger(_logger.OptimizerLogger, keras.callbacks.Callback):
    __doc__ = _logger.OptimizerLogger.__doc__


class SwapEMAWeights(_swap.SwapEMAWeights, keras.callbacks.Callback):
    __doc__ = _swap.SwapEMAWeights.__doc__
