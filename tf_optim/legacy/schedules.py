"""Learning-rate schedules for tf_keras."""

from tf_optim._keras import schedules as _shared
from tf_optim.legacy._keras import keras as _keras
from tf_optim.legacy._keras import register as _register

__all__ = ["FactorSchedule"]


@_register
class FactorSchedule(_shared.FactorSchedule, _keras.optimizers.schedules.LearningRateSchedule):
    __doc__ = _shared.FactorSchedule.__doc__
