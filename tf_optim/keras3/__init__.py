"""Everything in tf_optim that depends on Keras, for Keras 3."""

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


# Editors show these docstrings. `help` adds the equations and the arguments.


class Adam(_adam.Adam, Optimizer):
    """Adam, in place of `keras.optimizers.Adam`."""


class AdamW(_adam.AdamW, Adam):
    """Adam with decoupled weight decay, in place of `keras.optimizers.AdamW`."""


class LazyAdam(_adam.LazyAdam, Adam):
    """Adam that updates only the rows in a sparse gradient, for large embeddings."""


class MultistepAdam(_adam.MultistepAdam, Adam):
    """tensor2tensor's Adam over accumulated gradients. Its `n` is `gradient_accumulation_steps`."""


class AdamWeightDecay(_adam.AdamWeightDecay, Adam):
    """The Adam of BERT and Mesh TensorFlow: decoupled decay, and no bias correction."""


class BlocksparseAdam(_adam.BlocksparseAdam, Adam):
    """The Adam of OpenAI's blocksparse. `fp16=True` is `state_dtype="bfloat16"`."""


class SGD(_sgd.SGD, Optimizer):
    """Gradient descent with momentum, in place of `keras.optimizers.SGD`."""


class Adafactor(_adafactor.Adafactor, Optimizer):
    """Adafactor, in place of `keras.optimizers.Adafactor`."""


class Adagrad(_adagrad.Adagrad, Optimizer):
    """Adagrad, in place of `keras.optimizers.Adagrad`."""


class RMSprop(_rmsprop.RMSprop, Optimizer):
    """RMSprop, in place of `keras.optimizers.RMSprop`."""


class Ftrl(_ftrl.Ftrl, Optimizer):
    """FTRL-Proximal, in place of `keras.optimizers.Ftrl`."""


class Lion(_lion.Lion, Optimizer):
    """Lion, in place of `keras.optimizers.Lion`."""


class YellowFin(_yellowfin.YellowFin, Optimizer):
    """Momentum SGD that tunes its own learning rate and momentum."""


class Adadelta(_adadelta.Adadelta, Optimizer):
    """Adadelta, in place of `keras.optimizers.Adadelta`."""


class Adamax(_adamax.Adamax, Optimizer):
    """Adamax, in place of `keras.optimizers.Adamax`."""


class Lamb(_lamb.Lamb, Optimizer):
    """LAMB, in place of `keras.optimizers.Lamb`."""


class Muon(_muon.Muon, Optimizer):
    """Muon, in place of `keras.optimizers.Muon`."""


class Nadam(_nadam.Nadam, Optimizer):
    """Nadam, in place of `keras.optimizers.Nadam`."""


class ScheduleFreeAdamW(_schedule_free.ScheduleFreeAdamW, Optimizer):
    """Schedule-free AdamW, in place of `keras.optimizers.ScheduleFreeAdamW`."""


# Not by a decorator, which hides a class's arguments from editors.
for _class in _classes_in(globals()):
    _register(_class)
