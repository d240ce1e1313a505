"""In place of `optimizers` in tf_keras, and in the Keras of TensorFlow 2.11 to 2.15."""

import inspect as _inspect
from typing import Any as _Any

from tf_optim._config import arguments as _types
from tf_optim._keras.identifiers import Identifiers as _Identifiers
from tf_optim._keras.identifiers import classes_in as _classes_in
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


class AdamW(_adam.AdamW, Adam): ...


class LazyAdam(_adam.LazyAdam, Adam): ...


class MultistepAdam(_adam.MultistepAdam, Adam): ...


class AdamWeightDecay(_adam.AdamWeightDecay, Adam): ...


class BlocksparseAdam(_adam.BlocksparseAdam, Adam): ...


class SGD(_sgd.SGD, Optimizer): ...


class Adafactor(_adafactor.Adafactor, Optimizer): ...


class Adagrad(_adagrad.Adagrad, Optimizer): ...


class RMSprop(_rmsprop.RMSprop, Optimizer):
    _defaults = {"ema_overwrite_frequency": 100}


class Ftrl(_ftrl.Ftrl, Optimizer): ...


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


class YellowFin(_yellowfin.YellowFin, Optimizer): ...


class Adadelta(_adadelta.Adadelta, Optimizer): ...


class Adamax(_adamax.Adamax, Optimizer): ...


class Lamb(_lamb.Lamb, Optimizer): ...


class Muon(_muon.Muon, Optimizer): ...


class Nadam(_nadam.Nadam, Optimizer): ...


class ScheduleFreeAdamW(_schedule_free.ScheduleFreeAdamW, Optimizer): ...


# Not by a decorator, which hides a class's arguments from editors.
for _class in _classes_in(globals()):
    _register(_class)
