"""Everything in tf_optim that depends on Keras, for Keras 3."""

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
from tf_optim.keras3 import addons, callbacks, constraints, layers, schedules, sparsity
from tf_optim.keras3._loss_scale import LossScaleOptimizer
from tf_optim.keras3._optimizer import Optimizer
from tf_optim.keras3._optimizer import register as _register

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

_identifiers = _Identifiers("keras3")
get, serialize, deserialize = _identifiers.get, _identifiers.serialize, _identifiers.deserialize


@_register
class Adam(_adam.Adam, Optimizer): ...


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
class RMSprop(_rmsprop.RMSprop, Optimizer): ...


@_register
class Ftrl(_ftrl.Ftrl, Optimizer): ...


@_register
class Lion(_lion.Lion, Optimizer): ...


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
