"""Keras optimizers whose step is fused into one or two C++ or CUDA ops."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

try:
    import tensorflow as _tensorflow  # noqa: F401
except ModuleNotFoundError as _error:
    raise ImportError(
        f"tf_optim needs TensorFlow ({_error}). Run `pip install tensorflow`, or `tensorflow-cpu`."
    ) from _error

from tf_optim._backends.native import library as _library
from tf_optim._base import front_ends as _front_ends
from tf_optim._config.grouping import Group
from tf_optim._config.recipes import layerwise_decay, muon_groups, norms_and_biases

if TYPE_CHECKING:
    from tf_optim import distribute
    from tf_optim import keras2 as keras2
    from tf_optim import keras3 as keras3
    from tf_optim import legacy as legacy
    from tf_optim._config.formats import QuantizeSpec
    from tf_optim._keras.batch_norm import update_bn
    from tf_optim._loaders.config import load_config
    from tf_optim._loaders.from_keras import from_keras
    from tf_optim._loaders.hparams import from_hparams
    from tf_optim._quantization.quantizer import Quantizer, quantize
    from tf_optim._tools.range_test import find_learning_rate
    from tf_optim.keras3 import (
        SGD,
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        AdamWeightDecay,
        BlocksparseAdam,
        Ftrl,
        Lamb,
        LazyAdam,
        Lion,
        LossScaleOptimizer,
        MultistepAdam,
        Muon,
        Nadam,
        Optimizer,
        RMSprop,
        ScheduleFreeAdamW,
        YellowFin,
        addons,
        callbacks,
        constraints,
        deserialize,
        get,
        layers,
        schedules,
        serialize,
        sparsity,
    )

__version__ = "0.3.0"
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
    "Group",
    "Lamb",
    "LazyAdam",
    "Lion",
    "LossScaleOptimizer",
    "MultistepAdam",
    "Muon",
    "Nadam",
    "Optimizer",
    "QuantizeSpec",
    "Quantizer",
    "RMSprop",
    "ScheduleFreeAdamW",
    "YellowFin",
    "addons",
    "callbacks",
    "constraints",
    "deserialize",
    "distribute",
    "find_learning_rate",
    "from_hparams",
    "from_keras",
    "get",
    "layers",
    "layerwise_decay",
    "load_config",
    "muon_groups",
    "norms_and_biases",
    "quantize",
    "schedules",
    "serialize",
    "sparsity",
    "update_bn",
]

_DEFINED_IN = {
    "QuantizeSpec": "_config.formats",
    "Quantizer": "_quantization.quantizer",
    "find_learning_rate": "_tools.range_test",
    "from_hparams": "_loaders.hparams",
    "from_keras": "_loaders.from_keras",
    "load_config": "_loaders.config",
    "quantize": "_quantization.quantizer",
    "update_bn": "_keras.batch_norm",
}


def _find(name: str) -> Any:
    """Imports a front end when it is first asked for. Other names follow `tf.keras`."""
    if name == "keras3" and not _front_ends.has_keras3():
        raise AttributeError("`tf_optim.keras3` needs Keras 3. Here, use `tf_optim.keras2`.")
    if name in ("distribute", *_front_ends.NAMES):
        return importlib.import_module(f"tf_optim.{name}")
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(f"tf_optim.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return getattr(_front_ends.current(), name)
    if name == "experimental" and _front_ends.current().__name__ == "tf_optim.keras2":
        return _front_ends.current()  # where TensorFlow 2.11 first had these classes
    raise AttributeError(f"module 'tf_optim' has no attribute '{name}'")


if not TYPE_CHECKING:  # a type checker would take it for a promise that any name exists
    __getattr__ = _find


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_front_ends.NAMES})


def _register_with(package: str, front_end: str) -> None:
    """`load_model` finds only registered classes, so register ours once their Keras is imported."""
    wrapt.register_post_import_hook(lambda _: _find(front_end), package)


# A worker or parameter server must know the ops before its server starts.
_library.load()
if _front_ends.has_keras3():
    _register_with("keras", "keras3")
_register_with(_front_ends.legacy_package(), "legacy")  # which ends by importing `keras2`
