"""In place of tf_keras's `optimizers.legacy`. The optimizers are OptimizerV2s."""

from typing import Any as _Any

import tensorflow as _tf

from tf_optim._base import front_ends as _front_ends
from tf_optim._base import scalars as _scalars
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
from tf_optim.legacy import addons, callbacks, constraints, layers, schedules, sparsity
from tf_optim.legacy._keras import keras as _keras
from tf_optim.legacy._keras import register as _register
from tf_optim.legacy._loss_scale import LossScaleOptimizer
from tf_optim.legacy._optimizer import Optimizer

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

_identifiers = _Identifiers("legacy")
get, serialize, deserialize = _identifiers.get, _identifiers.serialize, _identifiers.deserialize

# Where tf_keras has a class of the same name, ours is one, for subclasses that use its methods.
_StockAdam: _Any = _keras.optimizers.legacy.Adam
_StockSGD: _Any = _keras.optimizers.legacy.SGD
_StockAdagrad: _Any = _keras.optimizers.legacy.Adagrad
_StockRMSprop: _Any = _keras.optimizers.legacy.RMSprop
_StockAdamax: _Any = _keras.optimizers.legacy.Adamax
_StockAdadelta: _Any = _keras.optimizers.legacy.Adadelta
_StockFtrl: _Any = _keras.optimizers.legacy.Ftrl


class Adam(_adam.Adam, Optimizer, _StockAdam): ...


class AdamW(_adam.AdamW, Adam): ...


class LazyAdam(_adam.LazyAdam, Adam): ...


class MultistepAdam(_adam.MultistepAdam, Adam): ...


class AdamWeightDecay(_adam.AdamWeightDecay, Adam): ...


class BlocksparseAdam(_adam.BlocksparseAdam, Adam): ...


class SGD(_sgd.SGD, Optimizer, _StockSGD): ...


class Adafactor(_adafactor.Adafactor, Optimizer): ...


class Adagrad(_adagrad.Adagrad, Optimizer, _StockAdagrad): ...


class RMSprop(_rmsprop.RMSprop, Optimizer, _StockRMSprop):
    _slot_aliases = {"v": "rms", "mean": "mg"}


class Ftrl(_ftrl.Ftrl, Optimizer, _StockFtrl):
    def __init__(  # the stock class takes `name` before its last two arguments
        self,
        learning_rate: _types.LearningRate = 1e-3,
        learning_rate_power: _types.Live = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: _types.Live = 0.0,
        l2_regularization_strength: _types.Live = 0.0,
        name: str | None = None,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: _types.Live = 0.0,
        **options: _Any,
    ) -> None:
        self._construct(locals())


class Lion(_lion.Lion, Optimizer): ...


class YellowFin(_yellowfin.YellowFin, Optimizer): ...


class Adadelta(_adadelta.Adadelta, Optimizer, _StockAdadelta):
    _slot_aliases = {"v": "accum_grad", "delta": "accum_var"}


class Adamax(_adamax.Adamax, Optimizer, _StockAdamax): ...


class Lamb(_lamb.Lamb, Optimizer): ...


class Muon(_muon.Muon, Optimizer): ...


class Nadam(_nadam.V2Nadam, Optimizer):
    def _get_setting(self, name: str) -> _Any:
        """The stock class shows its `schedule_decay` as `decay`."""
        if name == "decay" and _scalars.is_zero(self._config.get(name)):
            return _tf.constant(self._config.get("schedule_decay"))
        return super()._get_setting(name)


class ScheduleFreeAdamW(_schedule_free.ScheduleFreeAdamW, Optimizer): ...


# Not by a decorator, which hides a class's arguments from editors.
for _class in _classes_in(globals()):
    _register(_class)

_front_ends.named("keras2")  # whose classes a load under this Keras must find too
