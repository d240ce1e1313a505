"""TensorFlow Addons' optimizers, in tf_keras's default family, whose `.keras` files hold state."""

from typing import Any as _Any

from tf_optim._keras.addons import multi as _multi
from tf_optim._keras.addons import spellings as _spellings
from tf_optim._keras.addons import wrappers as _wrappers
from tf_optim._keras.identifiers import classes_in as _classes_in
from tf_optim._rules.addons import adam as _adam
from tf_optim._rules.addons import decoupled as _decoupled
from tf_optim._rules.addons import lamb as _lamb
from tf_optim._rules.addons import rectified as _rectified
from tf_optim.keras2._optimizer import Optimizer as _Optimizer
from tf_optim.keras2._optimizer import register as _register
from tf_optim.legacy.addons import (
    AverageModelCheckpoint,
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)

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


class _ChosenDecay(_spellings.ChosenDecay):
    def minimize(
        self, loss: _Any, var_list: _Any, tape: _Any = None, *, decay_var_list: _Any = None
    ) -> None:
        """Takes one step. If `decay_var_list` has variables, they decay and no others."""
        super(_ChosenDecay, self._decaying(decay_var_list)).minimize(loss, var_list, tape)  # type: ignore[misc]


class AdamW(_decoupled.AdamW, _ChosenDecay, _Optimizer): ...


class SGDW(_decoupled.SGDW, _ChosenDecay, _Optimizer): ...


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


for _class in _classes_in(globals()):
    if _class is not _ChosenDecay:
        _register(_class)
