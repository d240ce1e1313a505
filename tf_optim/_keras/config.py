"""An optimizer's settings as JSON, and back."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._config import grouping
from tf_optim._config.formats import QuantizeSpec
from tf_optim._config.grouping import Group, Match
from tf_optim._config.selection import Exclusions
from tf_optim._rules.custom import CustomRule
from tf_optim._step import saved_groups
from tf_optim._step.engine import Engine
from tf_optim._step.saved_groups import SavedGroups

_RATES = ("learning_rate", "lr_factor")
FUNCTIONS = ("gradient_transformers", "gradient_aggregator")


def plain(optimizer: Any, value: Any) -> Any:
    if isinstance(value, Group):
        value = grouping.as_dict(value)
    if isinstance(value, QuantizeSpec):
        value = dataclasses.asdict(value)
    if isinstance(value, grouping.GroupOptimizer):
        # The number tells one optimizer in two groups from two that are alike.
        number = optimizer._engine.resolver.recipes.index(value._recipe)  # type: ignore[attr-defined]
        name = optimizer._registered_name(type(value))
        return {"class": name, "number": number, "config": value.get_config()}  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return {key: plain(optimizer, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(optimizer, part) for part in value]
    if scalars.is_schedule(value):
        return optimizer._serialize_schedule(value)
    return optimizer._current(value) if checks.is_live(value) else value


def settings(optimizer: Any, always: Collection[str]) -> dict[str, Any]:
    """A Python rule's constructor may not take our options, so it gets only those in use."""
    recipe = optimizer._recipe
    names = recipe.names()
    if isinstance(recipe.rule, CustomRule) or recipe.rule.only_groups:
        names = [name for name in names if name in always or name in recipe.options.off_default()]
    values = {name: recipe.get(name) for name in names}
    if tf.compat.v1.executing_eagerly_outside_functions():
        values |= {name: (lambda name=name: recipe.read(name)) for name in recipe.variables}
    return plain(optimizer, values) | {"resolved": resolved(optimizer)}


def resolved(optimizer: Any) -> dict[str, Any]:
    """What the arguments alone do not say: the variables that they turned out to mean."""
    engine: Engine = optimizer._engine
    exclusions, patterns = engine.recipe.exclusions, engine.resolver.patterns
    found = {
        "class": optimizer._namespace + type(optimizer).__name__,
        "excluded_paths": exclusions.variables.as_patterns(),
        "excluded_names": list(exclusions.names),
        "patterns": patterns,
    }
    for name in filter(optimizer._has_own, FUNCTIONS):
        functions = tf.nest.flatten(getattr(optimizer, name))
        found[name] = [optimizer._registered_name(function) for function in functions]
    awaited = saved_groups.awaited_by(engine.resolver, engine.unknown)
    if engine.remembered is not None and engine.remembered.patterns == patterns:
        earlier = engine.remembered.config
        awaited += earlier.get("awaited", [])
        found |= {key: earlier[key] for key in ("state", "positions") if key in earlier}
    if engine.built or engine.archive.held or engine.archive.requests:
        engine.settled()
        found = {key: value for key, value in found.items() if key != "positions"}
        found["state"] = optimizer._state_in_config(engine.manifest())
    return found | ({"awaited": awaited} if awaited else {})


def take_up(optimizer: Any, found: Mapping[str, Any], custom_objects: Any = None) -> None:
    """Gives an optimizer what `resolved` returned."""
    engine: Engine = optimizer._engine
    try:
        names = checks.regexes("excluded_names", found["excluded_names"])
        exclusions = Exclusions(Match(list(found["excluded_paths"])), names)
        recalled = SavedGroups.from_config(found, engine.resolver.patterns)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"`resolved` is not what `get_config` wrote: {error!r}") from None
    decays = engine.recipe.exclusions.decays
    engine.recipe.replace("exclusions", dataclasses.replace(exclusions, decays=decays))
    engine.remembered = recalled
    for name in FUNCTIONS:
        if name not in found or optimizer._has_own(name):
            continue
        functions = [optimizer._registered_object(each, custom_objects) for each in found[name]]
        if all(functions):
            setattr(optimizer, name, functions if name.endswith("s") else functions[0])
        else:
            warnings.warn(
                f"The saved optimizer had `{name}` {found[name]}, which this one goes without. "
                f"Pass them in `custom_objects`, register them with Keras, or set `{name}` again.",
                stacklevel=3,
            )


def revived(cls: Any, config: Mapping[str, Any], custom_objects: Any) -> dict[str, Any]:
    """Arguments, in which schedules and the optimizers of groups are objects again."""
    lenders: dict[Any, Any] = {}

    def revive(key: str, value: Any) -> Any:
        if key == "groups" and isinstance(value, list | tuple):
            return [each(group) if isinstance(group, Mapping) else group for group in value]
        if not isinstance(value, Mapping):
            return value
        if key == "optimizer" and "number" in value:
            if value["number"] not in lenders:
                lender = cls._registered_object(value["class"], custom_objects)
                if lender is None:
                    raise ValueError(f"A group's optimizer has the unknown class {value['class']}.")
                lenders[value["number"]] = lender.from_config(value["config"], custom_objects)
            return lenders[value["number"]]
        is_schedule = key in _RATES or (
            key != "optimizer" and {"class_name", "config"} <= set(value)
        )
        return cls._deserialize_schedule(value, custom_objects) if is_schedule else value

    def each(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: revive(key, value) for key, value in values.items()}

    return each(config)
