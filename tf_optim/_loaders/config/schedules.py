"""The schedules that a config may name. The list is fixed, so that a config can import nothing."""

import types
from typing import Any

from tf_optim._base import checks
from tf_optim._config import schedule_checks
from tf_optim._keras import identifiers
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
    "boundaries": schedule_checks.check_each(schedule_checks.check_step),
    "cycle": checks.flag,
    "decay_steps": schedule_checks.check_length,
    "first_decay_steps": schedule_checks.check_length,
    "name": lambda name, value: str(value),
    "staircase": checks.flag,
    "t_mul": lambda name, value: checks.number(name, value, at_least=1),
    "values": schedule_checks.check_each(schedule_checks.check_amount),
    "warmup_steps": schedule_checks.check_step,
}


def build(package: types.ModuleType, value: Any) -> Any:
    classes = {n: getattr(package.schedules, n) for n in (*_STOCK, "FactorSchedule", "WarmUp")}
    classes |= {name: getattr(package.addons, name) for name in _CYCLICAL}
    section = sections.mapping(value)
    if "class_name" in section and "config" in section:  # as Keras serializes one
        name = identifiers.plain_name(str(section["class_name"])).removeprefix("addons.")
        section = {"schedule": name, **sections.mapping(section.get("config"))}
    cls = sections.pop_class(section, "schedule", classes)
    arguments = sections.arguments_for(cls, section)
    if "decay_schedule_fn" in arguments:
        with sections.located("decay_schedule_fn"):
            arguments["decay_schedule_fn"] = build(package, arguments["decay_schedule_fn"])
    return cls(**(_checked(arguments) if cls.__name__ in _STOCK else arguments))


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    checked = {
        name: _STOCK_CHECKS.get(name, schedule_checks.check_amount)(name, value)
        for name, value in arguments.items()
        if value is not None
    }
    if checked.get("warmup_steps") and "warmup_target" not in checked:
        raise ValueError("`warmup_steps` needs `warmup_target`, or Keras does not warm up.")
    if "warmup_target" in checked and not checked.get("warmup_steps"):
        raise ValueError("`warmup_target` needs `warmup_steps` of at least 1.")
    if "boundaries" in checked:
        schedule_checks.check_boundaries(checked["boundaries"])
        if not 0 < len(checked["boundaries"]) == len(checked["values"]) - 1:
            raise ValueError("`boundaries` needs at least one entry, and `values` one more.")
    return {name: list(x) if isinstance(x, tuple) else x for name, x in checked.items()}
