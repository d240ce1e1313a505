"""The class and the arguments that each of tensor2tensor's optimizer names stands for."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._config.hparams import HParams

DEFAULTS: dict[str, Any] = {
    "optimizer_adam_beta1": 0.85,
    "optimizer_adam_beta2": 0.997,
    "optimizer_adam_epsilon": 1e-6,
    "optimizer_momentum_momentum": 0.9,
    "optimizer_momentum_nesterov": False,
    "optimizer_adafactor_beta1": 0.0,
    "optimizer_adafactor_beta2": 0.999,
    "optimizer_adafactor_factored": True,
    "optimizer_adafactor_decay_type": "pow",
    "optimizer_adafactor_memory_exponent": 0.8,
    "optimizer_adafactor_clipping_threshold": 1.0,
    "optimizer_adafactor_multiply_by_parameter_scale": True,
    "optimizer_multistep_accumulate_steps": 0,
    "optimizer_zero_grads": False,
}


def read(hparams: HParams, name: str) -> Any:
    return hparams.get(name, DEFAULTS[name])


class Recipe(NamedTuple):
    class_name: str
    hparam_of: dict[str, str]  # the arguments that are an hparam as it stands
    fixed: dict[str, Any]
    derive: Callable[[HParams, Any], dict[str, Any]] = lambda *_: {}


def _accumulation(hparams: HParams, learning_rate: Any) -> dict[str, Any]:
    name = "optimizer_multistep_accumulate_steps"
    steps = checks.integer(name, read(hparams, name) or 1, at_least=0)
    return {"gradient_accumulation_steps": steps}


def _decoupled_decay(hparams: HParams, learning_rate: Any) -> dict[str, Any]:
    """tensor2tensor shrinks the weights by `weight_decay`, and we by that times the LR."""
    if hparams.get("weight_decay") is None:
        return {"weight_decay": 0.01}  # of the releases that do not read the hparam
    shrink = checks.number("weight_decay", hparams.get("weight_decay"), at_least=0)
    if shrink == 0:
        return {"weight_decay": 0.0}
    is_schedule = scalars.is_schedule(learning_rate)
    steps = {0, *(round(1.2**k) for k in range(80))} if is_schedule else {0}
    peak = max(_lr_at(learning_rate, step) for step in steps)
    if not peak > 0:
        raise ValueError(f"AdamW with `weight_decay={shrink}` needs a `learning_rate` above 0.")
    if not checks.is_number(learning_rate):
        warnings.warn(
            f"tensor2tensor's AdamW shrinks the weights by `weight_decay={shrink}` whatever the "
            f"learning rate. Here that holds at a learning rate of {peak:.3g}, and the decay "
            "follows the learning rate.",
            stacklevel=4,
        )
    return {"weight_decay": shrink / peak}


def _adafactor_decay(hparams: HParams, learning_rate: Any) -> dict[str, Any]:
    if hparams.get("simulated_parameter_quantize_bits"):
        raise ValueError(
            "The hparam `simulated_parameter_quantize_bits` is not supported. Set it to 0; "
            "`param_qspec` simulates low-precision floats."
        )
    prefix = "optimizer_adafactor_"
    kind = str(read(hparams, prefix + "decay_type")).lower()
    if checks.choice(prefix + "decay_type", kind, ("pow", "adam")) == "adam":
        name = prefix + "beta2"
        return {"beta_2": checks.number(name, read(hparams, name), at_least=0, below=1)}
    name = prefix + "memory_exponent"
    return {"beta_2_decay": -checks.number(name, read(hparams, name), at_least=0)}


def _initial_lr(hparams: HParams, learning_rate: Any) -> dict[str, Any]:
    if checks.is_number(learning_rate):
        return {}
    first = _lr_at(learning_rate, 0)
    if not first > 0:
        raise ValueError(
            f"YellowFin starts its tuning from the first `learning_rate`, which is {first}. "
            "Give a positive number."
        )
    warnings.warn(
        f"YellowFin tunes the learning rate, so only the first one, {first:.3g}, is used. "
        "`lr_factor` takes a schedule.",
        stacklevel=4,
    )
    return {"learning_rate": first}


def _lr_at(learning_rate: Any, step: int) -> float:
    with tf.init_scope():
        if scalars.is_schedule(learning_rate):
            learning_rate = learning_rate(tf.constant(step, tf.float32))
        return float(scalars.read(learning_rate))


_ADAM = {
    "beta_1": "optimizer_adam_beta1",
    "beta_2": "optimizer_adam_beta2",
    "epsilon": "optimizer_adam_epsilon",
}
_MOMENTUM = {"momentum": "optimizer_momentum_momentum"}
_ADAFACTOR = {
    "beta_1": "optimizer_adafactor_beta1",
    "factored": "optimizer_adafactor_factored",
    "clip_threshold": "optimizer_adafactor_clipping_threshold",
    "multiply_by_parameter_scale": "optimizer_adafactor_multiply_by_parameter_scale",
}
_LAZY = {"lazy": True}  # TensorFlow 1's sparse kernels touch only the listed rows

RECIPES = {
    "adam": Recipe("LazyAdam", _ADAM, {}),
    "true_adam": Recipe("Adam", _ADAM, {}),
    "multistep_adam": Recipe("MultistepAdam", _ADAM, {}, _accumulation),
    "adam_w": Recipe("AdamW", _ADAM, {}, _decoupled_decay),
    "momentum": Recipe(
        "SGD",
        _MOMENTUM | {"nesterov": "optimizer_momentum_nesterov"},
        _LAZY | {"rate_in_velocity": False},
    ),
    "yellow_fin": Recipe("YellowFin", _MOMENTUM, {"preset": "tensor2tensor"}, _initial_lr),
    "adafactor": Recipe("Adafactor", _ADAFACTOR, {"relative_step": False}, _adafactor_decay),
    "sgd": Recipe("SGD", {}, _LAZY),
    "adagrad": Recipe("Adagrad", {}, _LAZY | {"epsilon": 0.0, "epsilon_in_root": True}),
    "rms_prop": Recipe(
        "RMSprop",
        {},
        _LAZY | {"epsilon": 1e-10, "initial_mean_square": 1.0, "epsilon_in_root": True},
    ),
    "ftrl": Recipe("Ftrl", {}, _LAZY),
}
