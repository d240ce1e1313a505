"""In place of `optimizers` in tf_keras, and in the Keras of TensorFlow 2.11 to 2.15."""

import inspect as _inspect
from typing import Any as _Any

from tf_optim._config import arguments as _types
from tf_optim._keras.identifiers import Identifiers as _Identifiers
from tf_optim._rules import adadelta as _adadelta
from tf_optim._rules import adafactor as _adafactor
from tf_optim._rules import adagrad as _adagrad
from tf_optim._rules import adam as _adam
from tf_optim._rules import adamax as _adamax
from tf_optim._rules import ftrl as _ftrl
from tf_optim._rules import lamb as _lamb
from tf_optim._rules import lion as _lion
from tf_optim._rules import muon as _muon
from tf_optim._rules import nadam as _nadam
from tf_optim._rules import rmsprop as _rmsprop
from tf_optim._rules import schedule_free as _schedule_free
from tf_optim._rules import sgd as _sgd
from tf_optim._rules import yellowfin as _yellowfin
from tf_optim.keras2 import addons, callbacks, constraints, layers, schedules, sparsity
from tf_optim.keras2._loss_scale import LossScaleOptimizer
from tf_optim.keras2._optimizer import Optimizer
from tf_optim.keras2._optimizer import register as _register
from tf_optim.legacy._keras import keras as _keras

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWeightDecay",
    "Adamax",
    "BlocksparseAdam",
    "Ftrl",
    "Lamb",
    "LazyAdam",
    "Lion",
    "LossScaleOptimizer",
    "MultistepAdam",
    "Muon",
    "Nadam",
    "Optimizer",
    "RMSprop",
    "ScheduleFreeAdamW",
    "YellowFin",
    "addons",
    "callbacks",
    "constraints",
    "deserialize",
    "get",
    "layers",
    "schedules",
    "serialize",
    "sparsity",
]

_identifiers = _Identifiers("keras2")
get, serialize, deserialize = _identifiers.get, _identifiers.serialize, _identifiers.deserialize


@_register
class Adam(_adam.Adam, Optimizer):
    if "adaptive_epsilon" in _inspect.signature(_keras.optimizers.Adam).parameters:

        def __init__(  # a later tf_keras takes it before `amsgrad`
            self,
            learning_rate: _types.LearningRate = 1e-3,
            beta_1: _types.Live = 0.9,
            beta_2: _types.Live = 0.999,
            epsilon: _types.Live = 1e-7,
            adaptive_epsilon: bool = False,
            amsgrad: bool = False,
            *more: _Any,
            clip_sigma: _types.Live = 0.0,
            bias_correction: bool = True,
            **options: _Any,
        ) -> None:
            self._construct(locals())


@_register
class AdamW(_adam.AdamW, Adam): ...


@_register
class LazyAdam(_adam.LazyAdam, Adam): ...


@_register
class MultistepAdam(_adam.MultistepAdam, Adam): ...


@_register
class AdamWeightDecay(_adam.AdamWeightDecay, Adam): ...


@_register
class BlocksparseAdam(_adam.BlocksparseAdam, Adam): ...


@_register
class SGD(_sgd.SGD, Optimizer): ...


@_register
class Adafactor(_adafactor.Adafactor, Optimizer): ...


@_register
class Adagrad(_adagrad.Adagrad, Optimizer): ...


@_register
class RMSprop(_rmsprop.RMSprop, Optimizer):
    _defaults = {"ema_overwrite_frequency": 100}


@_register
class Ftrl(_ftrl.Ftrl, Optimizer): ...


@_register
class Lion(_lion.Lion, Optimizer):
    def __init__(  # with a tenth of Keras 3's learning rate
        self,
        learning_rate: _types.LearningRate = 1e-4,
        beta_1: _types.Live = 0.9,
        beta_2: _types.Live = 0.99,
        *more: _Any,
        **options: _Any,
    ) -> None:
        self._construct(locals())


@_register
class YellowFin(_yellowfin.YellowFin, Optimizer): ...


@_register
class Adadelta(_adadelta.Adadelta, Optimizer): ...


@_register
class Adamax(_adamax.Adamax, Optimizer): ...


@_register
class Lamb(_lamb.Lamb, Optimizer): ...


@_register
class Muon(_muon.Muon, Optimizer): ...


@_register
class Nadam(_nadam.Nadam, Optimizer): ...


@_register
class ScheduleFreeAdamW(_schedule_free.ScheduleFreeAdamW, Optimizer): ...
