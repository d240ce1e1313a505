"""The schedules that a config may name. The list is fixed, so that a config can import nothing."""

import importlib
import types
from typing import Any

from tf_optim._base import checks, front_ends
from tf_optim._keras import schedules
from tf_optim._loaders.config import sections

_STOCK = (
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
)
_CYCLICAL = [f"{kind}CyclicalLearningRate" for kind in ("Triangular", "Triangular2", "Exponential")]
# Keras checks few arguments, and computes in the type of the first LR, even if that is `int`.
# An argument that is not listed is a float of at least 0.
_STOCK_CHECKS: dict[str, Any] = {
    "boundaries": schedules.check_each(schedules.check_step),
    "cycle": checks.flag,
    "decay_steps": schedules.check_length,
    "first_decay_steps": schedules.check_length,
    "name": lambda name, value: str(value),
    "staircase": checks.flag,
    "t_mul": lambda name, value: checks.number(name, value, at_least=1),
    "values": schedules.check_each(schedules.check_amount),
    "warmup_steps": schedules.check_step,
}


def build(package: types.ModuleType, value: Any) -> Any:
    is_legacy = package.__name__.endswith("legacy")
    keras = importlib.import_module(front_ends.legacy_package() if is_legacy else "keras")
    classes = {name: getattr(keras.optimizers.schedules, name) for name in _STOCK}
    classes["FactorSchedule"] = package.schedules.FactorSchedule
    classes |= {name: getattr(package.addons, name) for name in _CYCLICAL}
    section = sections.mapping(value)
    if "class_name" in section and "config" in section:  # as Keras serializes one
        name = str(section["class_name"]).removeprefix("tf_optim>").removeprefix("addons.")
        section = {"schedule": name, **sections.mapping(section.get("config"))}
    cls = sections.pop_class(section, "schedule", classes)
    arguments = sections.arguments_for(cls, section)
    return cls(**(_checked(arguments) if cls.__name__ in _STOCK else arguments))


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    checked = {
        name: _STOCK_CHECKS.get(name, schedules.check_amount)(name, value)
        for name, value in arguments.items()
        if value is not None
    }
    if checked.get("warmup_steps") and "warmup_target" not in checked:
        raise ValueError("`warmup_steps` needs `warmup_target`, or Keras does not warm up.")
    if "warmup_target" in checked and not checked.get("warmup_steps"):
        raise ValueError("`warmup_target` needs `warmup_steps` of at least 1.")
    if "boundaries" in checked:
        schedules.check_boundaries(checked["boundaries"])
        if not 0 < len(checked["boundaries"]) == len(checked["values"]) - 1:
            raise ValueError("`boundaries` needs at least one entry, and `values` one more.")
    return {name: list(x) if isinstance(x, tuple) else x for name, x in checked.items()}
