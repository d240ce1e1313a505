"""Learning-rate schedules for Keras 3: Keras's own, and two more."""

from typing import Any as _Any

import keras

from tf_optim._keras import schedules as _shared
from tf_optim._keras import warmup as _warmup
from tf_optim.keras3._optimizer import register as _register

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "FactorSchedule",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "WarmUp",
    "deserialize",
    "serialize",
]

_stock = keras.optimizers.schedules
CosineDecay = _stock.CosineDecay
CosineDecayRestarts = _stock.CosineDecayRestarts
ExponentialDecay = _stock.ExponentialDecay
InverseTimeDecay = _stock.InverseTimeDecay
LearningRateSchedule = _stock.LearningRateSchedule
PiecewiseConstantDecay = _stock.PiecewiseConstantDecay
PolynomialDecay = _stock.PolynomialDecay
deserialize = _stock.deserialize
serialize = _stock.serialize
_Schedule: _Any = LearningRateSchedule


@_register
class FactorSchedule(_shared.FactorSchedule, _Schedule):
    __doc__ = _shared.FactorSchedule.__doc__


@_register
class WarmUp(_warmup.WarmUp, _Schedule):
    __doc__ = _warmup.WarmUp.__doc__
    _stock = _stock
