"""Optimizers from YAML or JSON."""

import inspect
import os
import types
from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks, front_ends
from tf_optim._config.grouping import Group
from tf_optim._config.recipes import layerwise_decay
from tf_optim._keras import config, identifiers
from tf_optim._loaders.config import files, limits, saved, scalars, schedules, sections
from tf_optim._step.loss_scale import Policy

_VERSION = 1
_OWN_KEYS = ("optimizer", "version", "layerwise_decay", "loss_scale")
_INNER = "inner_optimizer"  # for a wrapper's argument `optimizer`, since that key names the class


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    front_end: str | None = None,
    **overrides: Any,
) -> Any:
    """Builds an optimizer from a YAML or JSON file, or from a dict of the same form.

    `optimizer` names the class, and the other keys are its arguments:

        optimizer: AdamW
        learning_rate: {schedule: CosineDecay, initial_learning_rate: 1e-3, decay_steps: 1000}
        groups:
          - {match: 'bias$', weight_decay: 0}
        layerwise_decay: {matches: [embedding, block_0/, block_1/], rate: 0.8}
        loss_scale: dynamic

    It also takes what Keras, Addons or Hugging Face saved of an optimizer: its `get_config()`, or
    that with its `class_name`. A config is only data: it cannot import or run anything.

    Args:
        source: A path or a dict. A ".json" file is read as JSON, and any other as YAML.
        front_end: "keras3", "keras2" or "legacy". None follows `tf.keras`.
        **overrides: Each adds a top-level key, or replaces it whole: `learning_rate=3e-4`.

    Returns:
        The optimizer, inside a `LossScaleOptimizer` if the config has `loss_scale`.

    Raises:
        OSError: The file cannot be read.
        ValueError: Anything else. The message names the file and the key.

    Examples:
        >>> optimizer = tf_optim.load_config({"optimizer": "AdamW", "weight_decay": 0.01})
        >>> model.compile(optimizer, "mse")
    """
    package = front_ends.named(front_end)
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ValueError(f"`load_config` takes a path or a dict. Received: {source!r:.200}")
    place = "config" if isinstance(source, Mapping) else os.fsdecode(source)
    with sections.located(place + " with its overrides" * bool(overrides)):
        tree = source if isinstance(source, Mapping) else files.read(os.path.expanduser(place))
        if isinstance(tree, Mapping):
            limits.Budget().spend(_without_resolved(tree))
            tree = saved.as_written(scalars.typed(tree), identifiers.classes(package))
        return _build(package, sections.mapping(tree or {}) | overrides if overrides else tree)


def _without_resolved(tree: Any) -> Any:
    """That part is not for people to write, and may be long."""
    if not isinstance(tree, Mapping):
        return tree
    nested = ("config", "inner_optimizer")
    own = {key: value for key, value in tree.items() if key != "resolved"}
    return own | {key: _without_resolved(own[key]) for key in nested if key in own}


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
        if isinstance(section.get("optimizer"), Mapping):  # a wrapper's `get_config`
            section[_INNER] = section.pop("optimizer")
        section.setdefault("optimizer", resolved["class"])
    cls: Any = sections.pop_class(section, "optimizer", identifiers.classes(package))
    parameters = sections.parameters(cls)
    if resolved is not None:  # tf_keras's default family writes these into each config
        for key in {"is_legacy_optimizer", "jit_compile"} - parameters.keys():
            section.pop(key, None)
    wraps = "optimizer" in parameters
    # A file cannot hold functions, or layers.
    known = [n for n in parameters if n not in (*config.FUNCTIONS, "optimizers_and_layers")]
    if "weight_decay_rate" in section and "weight_decay_rate" not in known:
        raise ValueError(
            "`weight_decay_rate` is `weight_decay` here. Hugging Face's AdamWeightDecay is our "
            "AdamW, and that of BERT and Mesh, with no bias correction, our AdamWeightDecay."
        )
    sections.check_keys(section, [*known, *own_keys, *[_INNER] * wraps])
    if not isinstance(section.get("name"), str | None):
        raise ValueError(f"`name` must be text. Received: {section['name']!r}")
    required = [
        n for n in known if n != "self" and parameters[n].default is inspect.Parameter.empty
    ]
    required += ["optimizer_specs"] * ("optimizer_specs" in known)
    sections.require(section, [_INNER if name == "optimizer" else name for name in required])
    if groups := _groups(package, section.pop("groups", None)) + _layers(section):
        section["groups"] = groups
    if wraps:
        with sections.located(_INNER):
            section["optimizer"] = _inner(package, section.pop(_INNER), {})
    if "optimizer_specs" in section:
        section["optimizer_specs"] = _specs(package, section["optimizer_specs"])
    return cls(**_with_schedules(package, section), resolved=resolved)


def _inner(package: types.ModuleType, value: Any, made: dict[Any, Any], number: Any = None) -> Any:
    """The optimizer of a group or a wrapper: a name, or a config of its own."""
    if isinstance(value, str):
        value = {"optimizer": value}
    if not isinstance(value, Mapping):
        return value
    if "config" not in value:
        return _optimizer(package, dict(value), None, ("optimizer", "layerwise_decay"))
    number = value.get("number", number)  # from `get_config`
    if number is None or number not in made:
        section = sections.mapping(value["config"])
        made[number] = _optimizer(package, section, section.pop("resolved", None), ())
    return made[number]


def _specs(package: types.ModuleType, entries: Any) -> list[dict[str, Any]]:
    if not isinstance(entries, list):
        raise ValueError(f"`optimizer_specs` must be a list. Received: {entries!r:.200}")
    specs, made = [], dict[Any, Any]()
    for index, entry in enumerate(entries):
        with sections.located(f"optimizer_specs[{index}]"):
            spec = sections.mapping(entry)
            sections.check_keys(spec, ("optimizer", "match", "weights", "number"))
            sections.require(spec, ["optimizer"])
            spec["optimizer"] = _inner(package, spec["optimizer"], made, spec.get("number"))
            specs.append(spec)
    return specs


def _with_schedules(package: types.ModuleType, section: dict[str, Any]) -> dict[str, Any]:
    for key, value in section.items():
        if not isinstance(value, Mapping) or key in ("optimizer", "lr_map"):
            continue
        if key in config.SCHEDULES or value.keys() & {"schedule", "class_name"}:
            with sections.located(key):
                section[key] = schedules.build(package, value)
    return section


def _groups(package: types.ModuleType, entries: Any) -> list[Group]:
    if not isinstance(entries, list | None):
        raise ValueError(f"`groups` must be a list: start each with `- `. Got: {entries!r:.200}")
    groups, made = [], dict[Any, Any]()
    for index, entry in enumerate(entries or []):
        with sections.located(f"groups[{index}]"):
            if not isinstance(entry, Group):
                arguments = _with_schedules(package, sections.arguments_for(Group, entry))
                with sections.located("optimizer"):
                    arguments["optimizer"] = _inner(package, arguments.get("optimizer"), made)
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
