"""Reads a config that any Keras saved, so that it means in each family what it meant in its own."""

import inspect
from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks, scalars

_ALWAYS_LAZY = ("ftrl", "adamax", "adadelta")
_KERAS3_FORMS = {"lazy": False, "epsilon_in_root": True, "schedule_decay": 1.0}


def v2_forms(family: str, momentum: Any) -> dict[str, Any]:
    """The arguments with which a rule is OptimizerV2's, where that is not Keras 3's."""
    has_momentum = not scalars.is_zero(momentum)
    if family in _ALWAYS_LAZY or (family in ("sgd", "rmsprop") and has_momentum):
        return {"lazy": True}
    return {"epsilon_in_root": False} if family in ("adagrad", "rmsprop") else {}


def is_from_v2(config: Mapping[str, Any]) -> bool:
    """Whether a stock OptimizerV2 saved it, which may be one of Addons or of Hugging Face."""
    return "decay" in config and config.keys().isdisjoint({"use_ema", "resolved", "optimizer"})


def arguments_for(cls: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    values, rule = dict(config), cls._rule
    values.pop("is_legacy_optimizer", None)
    if "jit_compile" not in cls._only_here:  # it chose how the stock update is fused
        values.pop("jit_compile", None)
    if cls._namespace:  # Addons' classes are alike in each family
        return values
    forms = _KERAS3_FORMS if "use_ema" in values else {}
    if is_from_v2(values):
        forms = v2_forms(rule.family, values.get("momentum", 0.0))
        if "lr" in values:
            values["learning_rate"] = values.pop("lr")
        if rule.family == "nadam" and "schedule_decay" not in values:
            values["schedule_decay"] = values.pop("decay")
    # A subclass's constructor may take only what its stock config has.
    known = inspect.signature(cls).parameters.keys() & {*checks.field_names(rule), "lazy"}
    known -= cls._defaults.keys() if rule.family == "adam" else set()
    return {name: value for name, value in forms.items() if name in known} | values
