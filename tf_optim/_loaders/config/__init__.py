"""Optimizers from YAML or JSON."""

import os
import types
from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks, front_ends
from tf_optim._keras import config
from tf_optim._keras.optimizer import Optimizer
from tf_optim._loaders.config import files, limits, scalars, schedules, sections
from tf_optim._spec.grouping import Group, layerwise_decay
from tf_optim._step.loss_scale import Policy

_VERSION = 1
_OWN_KEYS = ("optimizer", "version", "layerwise_decay", "loss_scale")
_RATE_KEYS = ("learning_rate", "lr_factor")


def load_config(
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any], *, front_end: str | None = None
) -> Any:
    """Builds an optimizer from a YAML or JSON file, or from a dict of the same form.

    `optimizer` names the class, and the other keys are its arguments:

        optimizer: AdamW
        learning_rate: {schedule: CosineDecay, initial_learning_rate: 1e-3, decay_steps: 1000}
        groups:
          - {match: 'bias$', weight_decay: 0}
        layerwise_decay: {matches: [embedding, block_0/, block_1/], rate: 0.8}
        loss_scale: dynamic

    A config is only data: it cannot import or run anything.

    Args:
        path_or_dict: A file that ends in ".json" is read as JSON, and any other as YAML.
        front_end: "keras3" or "legacy". None follows `tf.keras`.

    Returns:
        The optimizer, inside a `LossScaleOptimizer` if the config has `loss_scale`.

    Raises:
        OSError: The file cannot be read.
        ValueError: Anything else. The message names the file and the key.
    """
    package = front_ends.named(front_end)
    if isinstance(path_or_dict, Mapping):
        with sections.located("config"):
            return _build(package, path_or_dict)
    if not isinstance(path_or_dict, str | os.PathLike):
        raise ValueError(f"`load_config` takes a path or a dict. Received: {path_or_dict!r:.200}")
    path = os.fsdecode(path_or_dict)
    with sections.located(path):
        return _build(package, files.read(os.path.expanduser(path)))


def _build(package: types.ModuleType, tree: Any) -> Any:
    # What `get_config` adds is not for people to write, so none of its spellings is guessed at.
    resolved = tree.get("resolved") if isinstance(tree, Mapping) else None
    if resolved is not None:
        tree = {key: value for key, value in tree.items() if key != "resolved"}
    limits.Budget().spend(tree)
    if not tree:
        raise ValueError("It is empty. The least that a config holds is `optimizer: Adam`.")
    section = scalars.typed(sections.mapping(tree))
    version = checks.integer("version", section.pop("version", _VERSION), at_least=1)
    if version > _VERSION:
        raise ValueError(
            f"`version` is {version}, but this tf_optim reads up to {_VERSION}. Upgrade tf_optim."
        )
    loss_scale = section.pop("loss_scale", None)
    optimizer = _optimizer(package, section, resolved, _OWN_KEYS)
    with sections.located("loss_scale"):
        return _with_loss_scale(package, optimizer, loss_scale)


def _optimizer(
    package: types.ModuleType, section: dict[str, Any], resolved: Any, own_keys: Any
) -> Any:
    if resolved is not None and "class" in sections.mapping(resolved):
        section.setdefault("optimizer", resolved["class"])
    cls: Any = sections.pop_class(section, "optimizer", _optimizers(package))
    # A file cannot hold functions.
    known = [name for name in sections.parameters(cls) if name not in config.FUNCTIONS]
    sections.check_keys(section, [*known, *own_keys])
    if not isinstance(section.get("name"), str | None):
        raise ValueError(f"`name` must be text. Received: {section['name']!r}")
    section["groups"] = _groups(package, section.get("groups")) + _layers(section)
    return cls(**_with_schedules(package, section), resolved=resolved)


def _lender(package: types.ModuleType, value: Any, made: dict[Any, Any]) -> Any:
    """A group's optimizer: a name, or a config of its own."""
    if not isinstance(value, Mapping):
        return (
            _optimizer(package, {"optimizer": value}, None, ()) if isinstance(value, str) else value
        )
    if "number" not in value:
        return _optimizer(package, dict(value), None, ("optimizer", "layerwise_decay"))
    if value["number"] not in made:  # from `get_config`
        section = dict(value["config"])
        made[value["number"]] = _optimizer(package, section, section.pop("resolved", None), ())
    return made[value["number"]]


def _optimizers(package: types.ModuleType) -> dict[str, type]:
    public = {name: getattr(package, name) for name in package.__all__}
    del public["Optimizer"]  # which has no rule
    return {n: c for n, c in public.items() if isinstance(c, type) and issubclass(c, Optimizer)}


def _with_schedules(package: types.ModuleType, section: dict[str, Any]) -> dict[str, Any]:
    for key in _RATE_KEYS:
        if isinstance(section.get(key), Mapping):
            with sections.located(key):
                section[key] = schedules.build(package, section[key])
    return section


def _groups(package: types.ModuleType, entries: Any) -> list[Group]:
    if not isinstance(entries, list | None):
        raise ValueError(f"`groups` must be a list: start each with `- `. Got: {entries!r:.200}")
    groups, lenders = [], dict[Any, Any]()
    for index, entry in enumerate(entries or []):
        with sections.located(f"groups[{index}]"):
            if not isinstance(entry, Group):
                arguments = _with_schedules(package, sections.arguments_for(Group, entry))
                with sections.located("optimizer"):
                    arguments["optimizer"] = _lender(package, arguments.get("optimizer"), lenders)
                entry = Group(**arguments)
            groups.append(entry)
    return groups


def _layers(section: dict[str, Any]) -> list[Group]:
    value = section.pop("layerwise_decay", None)
    if value is None:
        return []
    with sections.located("layerwise_decay"):
        arguments = sections.arguments_for(layerwise_decay, value)
        if not isinstance(arguments["matches"], list):
            raise ValueError(f"`matches` must be a list. Received: {arguments['matches']!r:.200}")
        return layerwise_decay(**arguments)


def _with_loss_scale(package: types.ModuleType, optimizer: Any, value: Any) -> Any:
    if value is None or value is False:
        return optimizer
    if value is True or (isinstance(value, str) and value.lower() == "dynamic"):
        value = {}
    if not isinstance(value, Mapping):
        raise ValueError(
            "Expected `dynamic`, `false` or the scaler's settings. A fixed scale is "
            f"`loss_scale_factor`. Received: {value!r:.200}"
        )
    if optimizer.loss_scale_factor is not None:
        raise ValueError("The wrapper's scale replaces `loss_scale_factor`. Give only one.")
    arguments = sections.arguments_for(Policy, value)
    Policy(**arguments)  # tf_keras's wrapper would take None for a default
    return package.LossScaleOptimizer(optimizer, **arguments)
