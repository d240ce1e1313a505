"""Everything in tf_optim that depends on Keras, for Keras 3."""

from tf_optim._keras import presets as _presets
from tf_optim.keras3 import callbacks, constraints, layers, schedules, sparsity
from tf_optim.keras3._loss_scale import LossScaleOptimizer
from tf_optim.keras3._optimizer import Optimizer as _Optimizer
from tf_optim.keras3._optimizer import register as _register

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWeightDecay",
    "BlocksparseAdam",
    "Ftrl",
    "LazyAdam",
    "Lion",
    "LossScaleOptimizer",
    "MultistepAdam",
    "RMSprop",
    "YellowFin",
    "callbacks",
    "constraints",
    "layers",
    "schedules",
    "sparsity",
]


@_register
class Adam(_presets.Adam, _Optimizer): ...


@_register
class AdamW(_presets.AdamW, Adam): ...


@_register
class LazyAdam(_presets.LazyAdam, Adam): ...


@_register
class MultistepAdam(_presets.MultistepAdam, Adam): ...


@_register
class AdamWeightDecay(_presets.AdamWeightDecay, Adam): ...


@_register
class BlocksparseAdam(_presets.BlocksparseAdam, Adam): ...


@_register
class SGD(_presets.SGD, _Optimizer): ...


@_register
class Adafactor(_presets.Adafactor, _Optimizer): ...


@_register
class Adagrad(_presets.Adagrad, _Optimizer): ...


@_register
class RMSprop(_presets.RMSprop, _Optimizer): ...


@_register
class Ftrl(_presets.Ftrl, _Optimizer): ...


@_register
class Lion(_presets.Lion, _Optimizer): ...


@_register
class YellowFin(_presets.YellowFin, _Optimizer): ...
