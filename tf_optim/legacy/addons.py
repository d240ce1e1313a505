"""TensorFlow Addons' optimizers, schedules and callback, for tf_keras."""

from typing import Any as _Any

from tf_optim._keras.addons import checkpoint as _checkpoint
from tf_optim._keras.addons import cyclical as _cyclical
from tf_optim._keras.addons import multi as _multi
from tf_optim._keras.addons import spellings as _spellings
from tf_optim._keras.addons import wrappers as _wrappers
from tf_optim._rules.addons import adam as _adam
from tf_optim._rules.addons import decoupled as _decoupled
from tf_optim._rules.addons import lamb as _lamb
from tf_optim._rules.addons import rectified as _rectified
from tf_optim.legacy._keras import keras as _keras
from tf_optim.legacy._optimizer import Optimizer as _Optimizer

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

_Schedule: _Any = _keras.optimizers.schedules.LearningRateSchedule
_StockAdam: _Any = _keras.optimizers.legacy.Adam
_StockSGD: _Any = _keras.optimizers.legacy.SGD


class _ChosenDecay(_spellings.ChosenDecay):
    def minimize(
        self,
        loss: _Any,
        var_list: _Any,
        grad_loss: _Any = None,
        name: str | None = None,
        decay_var_list: _Any = None,
        tape: _Any = None,
    ) -> _Any:
        """Takes one step. If `decay_var_list` has variables, they decay and no others."""
        bound = self._decaying(decay_var_list)
        return super(_ChosenDecay, bound).minimize(loss, var_list, grad_loss, name, tape)  # type: ignore[misc]


def _revive_function(saved: _Any) -> _Any:
    if isinstance(saved, str):
        return _keras.utils.get_registered_object(saved) or saved
    return _keras.utils.deserialize_keras_object(saved)


class AdamW(_decoupled.AdamW, _ChosenDecay, _Optimizer, _StockAdam): ...


class SGDW(_decoupled.SGDW, _ChosenDecay, _Optimizer, _StockSGD): ...


class LAMB(_lamb.LAMB, _spellings.Addon, _Optimizer): ...


class RectifiedAdam(_rectified.RectifiedAdam, _spellings.Addon, _Optimizer): ...


class AdaBelief(_rectified.AdaBelief, _spellings.Addon, _Optimizer): ...


class LazyAdam(_adam.LazyAdam, _spellings.Addon, _Optimizer, _StockAdam): ...


class MultiOptimizer(_multi.MultiOptimizer, _Optimizer): ...


class Lookahead(_wrappers.Lookahead, _Optimizer):
    __doc__ = _wrappers.Lookahead.__doc__

    @property
    def _slot_aliases(self) -> dict[str, str]:  # type: ignore[override]
        inner: _Any = self._optimizer
        return inner._slot_aliases | {"average": "slow"}


class SWA(_wrappers.SWA, _Optimizer):
    __doc__ = _wrappers.SWA.__doc__


class MovingAverage(_wrappers.MovingAverage, _Optimizer):
    __doc__ = _wrappers.MovingAverage.__doc__


class AverageModelCheckpoint(_checkpoint.AverageModelCheckpoint, _keras.callbacks.ModelCheckpoint):
    __doc__ = _checkpoint.AverageModelCheckpoint.__doc__


class CyclicalLearningRate(_cyclical.CyclicalLearningRate, _Schedule):
    __doc__ = _cyclical.CyclicalLearningRate.__doc__
    _revive = staticmethod(_revive_function)


class TriangularCyclicalLearningRate(
    _cyclical.TriangularCyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.TriangularCyclicalLearningRate.__doc__


class Triangular2CyclicalLearningRate(
    _cyclical.Triangular2CyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.Triangular2CyclicalLearningRate.__doc__


class ExponentialCyclicalLearningRate(
    _cyclical.ExponentialCyclicalLearningRate, CyclicalLearningRate
):
    __doc__ = _cyclical.ExponentialCyclicalLearningRate.__doc__


_spellings.register(_keras, [globals()[name] for name in __all__])
