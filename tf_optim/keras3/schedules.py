"""Learning-rate schedules for Keras 3."""

import keras

from tf_optim._keras import schedules as _shared
from tf_optim.keras3._optimizer import register as _register

__all__ = ["FactorSchedule"]


@_register
class FactorSchedule(_shared.FactorSchedule, keras.optimizers.schedules.LearningRateSchedule):
    __doc__ = _shared.FactorSchedule.__doc__
