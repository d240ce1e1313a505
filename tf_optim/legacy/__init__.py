"""Everything in tf_optim that depends on Keras, for tf_keras. The optimizers are OptimizerV2s."""

from tf_optim._keras import presets as _presets
from tf_optim.legacy import callbacks, constraints, layers, schedules, sparsity
from tf_optim.legacy._keras import register as _register
from tf_optim.legacy._loss_scale import LossScaleOptimizer
from tf_optim.legacy._optimizer import Optimizer as _Optimizer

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
class Ftrl(_presets.Ftrl, _Optimizer):
    _leading = (  # the stock class takes `name` before its last two arguments
        "learning_rate_power",
        "initial_accumulator_value",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "name",
    )


@_register
class Lion(_presets.Lion, _Optimizer): ...


@_register
class YellowFin(_presets.YellowFin, _Optimizer): ...
