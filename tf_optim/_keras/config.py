"""An optimizer's settings as JSON, and back."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._checkpoint import saved_groups
from tf_optim._checkpoint.saved_groups import SavedGroups
from tf_optim._config import grouping
from tf_optim._config.formats import QuantizeSpec
from tf_optim._config.grouping import Group, Match
from tf_optim._rules.custom import CustomRule

if TYPE_CHECKING:
    from tf_optim._keras.base import OptimizerBase
    from tf_optim._keras.saving import SaveableOptimizer

SCHEDULES = ("learning_rate", "lr_factor")
FUNCTIONS = ("gradient_transformers", "gradient_aggregator")


def plain(optimizer: "OptimizerBase", value: Any) -> Any:
    if isinstance(value, Group):
        value = grouping.as_dict(value)
    if isinstance(value, QuantizeSpec):
        value = dataclasses.asdict(value)
    if isinstance(value, grouping.GroupOptimizer):
        # The number tells one optimizer in two groups from two that are alike.
        number = optimizer._resolver.group_optimizers.index(value) + 1
        name = optimizer._registered_name(type(value))
        return {"class": name, "number": number, "config": value.get_config()}  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return {key: plain(optimizer, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(optimizer, part) for part in value]
    if scalars.is_schedule(value):
        return optimizer._serialize_schedule(value)
    return optimizer._current(value) if checks.is_live(value) else value


def settings(optimizer: "SaveableOptimizer", always: Collection[str]) -> dict[str, Any]:
    """A Python rule's constructor may not take our options, so it gets only those in use."""
    config = optimizer._config
    names = config.names()
    if isinstance(config.rule, CustomRule) or config.rule.only_groups:
        names = [name for name in names if name in always or name in config.options.off_default()]
    # A subclass's own attribute of such a name is an argument of its own.
    own = vars(optimizer).keys() - config.options.off_default()
    values = {name: config.get(name) for name in names if name not in own}
    if tf.compat.v1.executing_eagerly_outside_functions():
        read = optimizer._read_setting
        values |= {name: functools.partial(read, name) for name in optimizer._hyper_variables}
    return plain(optimizer, values) | {"resolved": resolved(optimizer)}


def resolved(optimizer: "SaveableOptimizer") -> dict[str, Any]:
    """What the arguments alone do not say: the variables that they turned out to mean."""
    resolver, restore, saved = optimizer._resolver, optimizer._restore, optimizer._saved_groups
    exclusions, patterns = optimizer._config.exclusions, resolver.patterns
    found: dict[str, Any] = {
        "class": optimizer._namespace + type(optimizer).__name__,
        "excluded_paths": exclusions.variables.as_patterns(),
        "excluded_names": list(exclusions.names),
        "patterns": patterns,
    }
    for name in filter(optimizer._has_functions, FUNCTIONS):
        functions = tf.nest.flatten(optimizer._get_setting(name))
        found[name] = [optimizer._registered_name(function) for function in functions]
    awaited = saved_groups.awaited_by(resolver, restore.state)
    from_objects = saved_groups.object_patterns(resolver)
    containers = saved_groups.containers(resolver)
    if saved is not None and saved.patterns == patterns:
        awaited += saved_groups.as_json(saved.awaited)
        from_objects += saved.object_patterns
        containers += saved.config.get("containers", ())
        found |= {
            key: saved.config[key]
            for key in ("state", "positions", "from_model")
            if key in saved.config
        }
    if optimizer._has_state_to_describe():
        found.pop("positions", None)
        found["state"] = optimizer._state_in_config()
    lists = {
        "excluded_var_list": exclusions.var_list.as_patterns(),
        "awaited": awaited,
        "object_patterns": sorted(set(from_objects)),
        "containers": containers,
        "from_model": saved_groups.is_from_model(resolver),
    }
    return found | {key: value for key, value in lists.items() if value}


def take_up(
    optimizer: "OptimizerBase", found: Mapping[str, Any], custom_objects: Any = None
) -> None:
    """Gives an optimizer what `resolved` returned."""
    try:
        names = checks.regexes("excluded_names", found["excluded_names"])
        excluded = Match(list(found["excluded_paths"]))
        var_list = Match(list(found.get("excluded_var_list", ())))
        saved = SavedGroups.from_config(found, optimizer._resolver.patterns)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"`resolved` is not what `get_config` wrote: {error!r}") from None
    optimizer._set_exclusions(variables=excluded, var_list=var_list, names=names, keys=frozenset())
    optimizer._store(_saved_groups=saved)
    for name in FUNCTIONS:
        if name not in found or optimizer._has_functions(name):
            continue
        functions = [optimizer._registered_object(each, custom_objects) for each in found[name]]
        if all(functions):
            optimizer._set_setting(name, functions if name.endswith("s") else functions[0])
        else:
            warnings.warn(
                f"The saved optimizer had `{name}` {found[name]}, which this one goes without. "
                f"Pass them in `custom_objects`, register them with Keras, or set `{name}` again.",
                stacklevel=3,
            )


def revived(cls: Any, config: Mapping[str, Any], custom_objects: Any) -> dict[str, Any]:
    """Arguments, in which schedules and the optimizers of groups are objects again."""
    optimizers: dict[Any, Any] = {}

    def revive(key: str, value: Any) -> Any:
        if key == "groups" and isinstance(value, list | tuple):
            return [each(group) if isinstance(group, Mapping) else group for group in value]
        if not isinstance(value, Mapping):
            return value
        if key == "optimizer" and "number" in value:
            if value["number"] not in optimizers:
                found = cls._registered_object(value["class"], custom_objects)
                if found is None:
                    raise ValueError(f"A group's optimizer has the unknown class {value['class']}.")
                optimizers[value["number"]] = found.from_config(value["config"], custom_objects)
            return optimizers[value["number"]]
        is_schedule = key in SCHEDULES or (
            key != "optimizer" and {"class_name", "config"} <= set(value)
        )
        return cls._deserialize_schedule(value, custom_objects) if is_schedule else value

    def each(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: revive(key, value) for key, value in values.items()}

    return each(config)
