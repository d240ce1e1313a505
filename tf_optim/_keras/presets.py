"""The public optimizers: each is a rule with defaults."""

from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks
from tf_optim._keras.optimizer import Optimizer
from tf_optim._rules import adafactor, adagrad, adam, ftrl, lion, rmsprop, sgd, yellowfin


class Adam(Optimizer):
    """Adam, in place of `keras.optimizers.Adam`."""

    _rule = adam.Adam
    _defaults = {"learning_rate": 1e-3}


class AdamW(Adam):
    """Adam with decoupled weight decay, in place of `keras.optimizers.AdamW`."""

    _defaults = Adam._defaults | {"weight_decay": 0.004}
    _leading = ("weight_decay",)

    def _translate(self, values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if values["weight_decay"] is None:
            raise ValueError("AdamW's `weight_decay` must be a number. Received: None")
        return values


class LazyAdam(Adam):
    """Adam that updates only the rows that a sparse gradient lists."""

    _defaults = Adam._defaults | {"epsilon": 1e-8, "lazy": True}


class MultistepAdam(Adam):
    """tensor2tensor's Adam over accumulated gradients. Its `n` is `gradient_accumulation_steps`."""

    _defaults = Adam._defaults | {"epsilon": 1e-8, "gradient_accumulation_steps": 1}


class AdamWeightDecay(Adam):
    """The Adam of BERT and Mesh TensorFlow: decoupled decay, and no bias correction."""

    _defaults = Adam._defaults | {"epsilon": 1e-6, "weight_decay": 0.0, "bias_correction": False}
    _leading = ("weight_decay",)


class BlocksparseAdam(Adam):
    """The Adam of OpenAI's blocksparse. `fp16=True` is `state_dtype="bfloat16"`."""

    _defaults = Adam._defaults | {"epsilon": 1e-8, "fp16": False}

    def _translate(self, values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        fp16 = checks.flag("fp16", values.pop("fp16"))
        if fp16 and values.setdefault("state_dtype", "bfloat16") != "bfloat16":
            raise ValueError(f"`fp16=True` conflicts with state_dtype={values['state_dtype']!r}.")
        return values


class SGD(Optimizer):
    """Gradient descent with momentum, in place of `keras.optimizers.SGD`."""

    _rule = sgd.SGD
    _defaults = {"learning_rate": 0.01}


class Adafactor(Optimizer):
    """Adafactor, in place of `keras.optimizers.Adafactor`."""

    _rule = adafactor.Adafactor
    _defaults = {"learning_rate": 1e-3}


class Adagrad(Optimizer):
    """Adagrad, in place of `keras.optimizers.Adagrad`."""

    _rule = adagrad.Adagrad
    _defaults = {"learning_rate": 1e-3}


class RMSprop(Optimizer):
    """RMSprop, in place of `keras.optimizers.RMSprop`."""

    _rule = rmsprop.RMSprop
    _defaults = {"learning_rate": 1e-3}


class Ftrl(Optimizer):
    """FTRL-Proximal, in place of `keras.optimizers.Ftrl`."""

    _rule = ftrl.Ftrl
    _defaults = {"learning_rate": 1e-3}


class Lion(Optimizer):
    """Lion, in place of `keras.optimizers.Lion`."""

    _rule = lion.Lion
    _defaults = {"learning_rate": 1e-3}


_YELLOWFIN_PRESETS: dict[str, dict[str, Any]] = {
    "original": {},
    "tensor2tensor": {
        "learning_rate": 1.0,
        "sparsity_debias": True,
        "use_unsmoothed_lr_mu": False,
        "use_adapt_grad_clip": False,
        "rate_warmup": False,
        "tune_first": False,
    },
}


class YellowFin(Optimizer):
    """Momentum SGD that tunes its own rate and momentum.

    `preset="tensor2tensor"` changes the defaults to that library's: the rate starts at 1, is
    smoothed and takes effect one update later, with `sparsity_debias` and no adaptive clipping.
    """

    _rule = yellowfin.YellowFin
    _defaults = {"learning_rate": 1e-4, "preset": "original"}

    def _translate(self, values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        preset = _YELLOWFIN_PRESETS[
            checks.choice("preset", values.pop("preset"), _YELLOWFIN_PRESETS)
        ]
        return values | {name: value for name, value in preset.items() if name not in given}
