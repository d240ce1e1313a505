"""TensorFlow Addons' optimizers, schedules and callback, for Keras 3."""

from typing import Any as _Any

import keras as _keras

from tf_optim._keras.addons import checkpoint as _checkpoint
from tf_optim._keras.addons import cyclical as _cyclical
from tf_optim._keras.addons import multi as _multi
from tf_optim._keras.addons import spellings as _spellings
from tf_optim._keras.addons import wrappers as _wrappers
from tf_optim._rules.addons import adam as _adam
from tf_optim._rules.addons import decoupled as _decoupled
from tf_optim._rules.addons import lamb as _lamb
from tf_optim._rules.addons import rectified as _rectified
from tf_optim.keras3._optimizer import Optimizer as _Optimizer

__all__ = [
    "LAMB",
    "SGDW",
    "SWA",
    "AdaBelief",
    "AdamW",
    "AverageModelCheckpoint",
    "CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "LazyAdam",
    "Lookahead",
    "MovingAverage",
    "MultiOptimizer",
    "RectifiedAdam",
    "Triangular2CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
]

_Schedule: _Any = _keras.optimizers.schedules.LearningRateSchedule


class AdamW(_decoupled.AdamW, _spellings.ChosenDecay, _Optimizer): ...


class SGDW(_decoupled.SGDW, _spellings.ChosenDecay, _Optimizer): ...


class LAMB(_lamb.LAMB, _spellings.Addon, _Optimizer): ...


class RectifiedAdam(_rectified.RectifiedAdam, _spellings.Addon, _Optimizer): ...


class AdaBelief(_rectified.AdaBelief, _spellings.Addon, _Optimizer): ...


class LazyAdam(_adam.LazyAdam, _spellings.Addon, _Optimizer): ...


class MultiOptimizer(_multi.MultiOptimizer, _Optimizer): ...


class Lookahead(_wrappers.Lookahead, _Optimizer):
    __doc__ = _wrappers.Lookahead.__doc__


class SWA(_wrappers.SWA, _Optimizer):
    __doc__ = _wrappers.SWA.__doc__


class MovingAverage(_wrappers.MovingAverage, _Optimizer):
    __doc__ = _wrappers.MovingAverage.__doc__


class AverageModelCheckpoint(_checkpoint.AverageModelCheckpoint, _keras.callbacks.ModelCheckpoint):
    __doc__ = _checkpoint.AverageModelCheckpoint.__doc__


class CyclicalLearningRate(_cyclical.CyclicalLearningRate, _Schedule):
    __doc__ = _cyclical.CyclicalLearningRate.__doc__
    _revive = staticmethod(_keras.saving.deserialize_keras_object)


class TriangularCyclicalLearningRate(
    _cyclical.TriangularCyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.TriangularCyclicalLearningRate.__doc__


class Triangular2CyclicalLearningRate(
    _cyclical.Triangular2CyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.Triangular2CyclicalLearningRate.__doc__


class ExponentialCyclicalLearningRate(
    _cyclical.ExponentialCyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.ExponentialCyclicalLearningRate.__doc__


_spellings.register(_keras, [globals()[name] for name in __all__])
