"""Optimizers from tensor2tensor's names and hyperparameters."""

import types
import warnings
from typing import Any

from tf_optim._base import checks, front_ends, spelling
from tf_optim._config import grouping
from tf_optim._config.hparams import HParams
from tf_optim._loaders.hparams import mlperf, recipes

_SCALER = "mixed_precision_optimizer_loss_scaler"
_FIRST_SCALE = "mixed_precision_optimizer_init_loss_scale"


def from_hparams(
    name: str,
    learning_rate: Any,
    hparams: Any = None,
    *,
    front_end: str | None = None,
    **options: Any,
) -> Any:
    """Builds the optimizer that tensor2tensor would.

    An hparam that changes tensor2tensor's update and cannot be honoured warns or raises.

    Args:
        name: "adam", "true_adam", "multistep_adam", "adam_w", "momentum", "yellow_fin",
            "adafactor", "sgd", "adagrad", "rms_prop" or "ftrl", or the same in CamelCase.
        learning_rate: A number or a schedule. None is the schedule that `hparams` describes.
        hparams: A mapping, or an object with attributes. Missing `optimizer_*` hparams have
            tensor2tensor's defaults, and without `clip_grad_norm` nothing is clipped.
        front_end: "keras3", "keras2" or "legacy". None follows `tf.keras`.
        **options: Arguments of the optimizer's class, which take precedence over `hparams`.

    Returns:
        The optimizer, inside a `LossScaleOptimizer` if `activation_dtype` is float16 and
        `weight_dtype` float32.

    Examples:
        >>> optimizer = tf_optim.from_hparams("true_adam", 1e-3, {"clip_grad_norm": 2.0})
        >>> optimizer.epsilon, optimizer.global_clipnorm
        (1e-06, 2.0)
    """
    package = front_ends.named(front_end)
    key = spelling.find("optimizer", name, recipes.RECIPES)
    values = HParams(hparams, optimizer=key)
    values.warn_of_unknown("optimizer_", recipes.DEFAULTS)
    values.warn_of_unknown("mixed_precision_optimizer_", (_SCALER, _FIRST_SCALE))
    for reason in _not_honoured(key, values):
        warnings.warn(reason, stacklevel=2)
    if learning_rate is None:
        learning_rate = package.schedules.FactorSchedule.from_hparams(values)
    optimizer = _build(package, recipes.RECIPES[key], learning_rate, values, options)
    optimizer = _with_loss_scaler(package, optimizer, values)
    if checks.flag("mlperf_mode", values.get("mlperf_mode") or False):
        adam = {
            f"opt_hp_Adam_{part}": recipes.read(values, f"optimizer_adam_{part}")
            for part in ("beta1", "beta2", "epsilon")
        }
        mlperf.log({"opt_name": name, **adam})
    return optimizer


def _build(
    package: types.ModuleType,
    recipe: recipes.Recipe,
    learning_rate: Any,
    values: HParams,
    options: dict[str, Any],
) -> Any:
    learning_rate = grouping.check_learning_rate("learning_rate", learning_rate)
    hparam_of = recipe.hparam_of | {"zero_grads": "optimizer_zero_grads"}
    hparam_of = {name: hparam for name, hparam in hparam_of.items() if name not in options}
    arguments = {name: recipes.read(values, hparam) for name, hparam in hparam_of.items()}
    clip = checks.number("clip_grad_norm", values.get("clip_grad_norm") or 0, at_least=0)
    arguments |= {"learning_rate": learning_rate, "global_clipnorm": clip or None, **recipe.fixed}
    arguments |= recipe.derive(values, learning_rate)
    with values.blamed(hparam_of):
        return getattr(package, recipe.class_name)(**(arguments | options))


def _dtype(values: HParams, name: str) -> str:
    allowed = ("float16", "bfloat16", "float32", "float64")
    return checks.choice(name, values.get(name) or "float32", allowed)


def _with_loss_scaler(package: types.ModuleType, optimizer: Any, values: HParams) -> Any:
    if (_dtype(values, "activation_dtype"), _dtype(values, "weight_dtype")) != (
        "float16",
        "float32",
    ):
        return optimizer
    scaler = values.get(_SCALER, "exponential")
    if not scaler:
        warnings.warn(
            f"`{_SCALER}` is empty, so small float16 gradients may underflow.", stacklevel=3
        )
        return optimizer
    checks.choice(_SCALER, scaler, ("exponential",))
    with values.blamed({"initial_scale": _FIRST_SCALE}):
        return package.LossScaleOptimizer(
            optimizer, initial_scale=values.get(_FIRST_SCALE, 2.0**15), backoff_steps=2
        )


def _not_honoured(key: str, values: HParams) -> list[str]:
    """A sentence for each hparam that is on, and that would change tensor2tensor's training."""
    reasons = {
        "weight_noise": "the optimizer adds no noise to the weights",
        "grad_noise_scale": "the optimizer adds no noise to the gradients",
    }
    if key != "adam_w":
        reasons["weight_decay"] = (
            "it is a term of the loss. Give the kernels `keras.regularizers.L2(weight_decay / 2)`"
        )
    if key != "multistep_adam" and values.get("optimizer_multistep_accumulate_steps") != 1:
        reasons["optimizer_multistep_accumulate_steps"] = (
            'only "multistep_adam" reads it. The others take `gradient_accumulation_steps`'
        )
    if key == "adafactor" and _dtype(values, "weight_dtype") == "bfloat16":
        reasons["weight_dtype"] = "bfloat16 weights do not get the eighth-power encoding"
    return [
        f"The hparam `{name}={values.get(name)!r}` has no effect on the optimizer: {reason}."
        for name, reason in reasons.items()
        if values.get(name)
    ]
