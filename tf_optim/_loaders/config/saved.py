"""Turns what Keras, Addons or Hugging Face saved of an optimizer into a config of ours."""

import re
from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks
from tf_optim._keras import identifiers, stock_configs
from tf_optim._loaders.config import sections
from tf_optim._step.loss_scale import Policy

_OF_ADDONS = {"adamw": "addons.AdamW", "lamb": "addons.LAMB", "lazyadam": "addons.LazyAdam"}


def as_written(value: Mapping[str, Any], classes: Mapping[str, Any]) -> dict[str, Any]:
    """A config that people wrote, which has the key `optimizer`, is returned as it is."""
    tree, name = dict(value), None
    if {"class_name", "config"} <= tree.keys():
        name = str(tree.get("registered_name") or tree["class_name"])
        with sections.located("config"):
            tree = sections.mapping(tree["config"])
    if "inner_optimizer" in tree and "optimizer" not in tree:
        return _with_loss_scale(tree, classes)
    if "resolved" in tree:
        return tree
    if name is None and ("optimizer" in tree or not isinstance(tree.get("name"), str)):
        return tree
    name = _class_name(name, tree)
    if isinstance(tree.get("optimizer"), Mapping):  # one of Addons' wrappers
        tree["inner_optimizer"] = as_written(tree.pop("optimizer"), classes)
    with sections.located("name"):
        cls = sections.pop_class({"optimizer": name}, "optimizer", classes)
    return stock_configs.arguments_for(cls, tree) | {"optimizer": name}


def _class_name(saved: str | None, tree: dict[str, Any]) -> str:
    """Without a class, the optimizer's own name tells. Keras 3 numbers those."""
    name = identifiers.plain_name(saved or re.sub(r"_\d+$", "", tree.pop("name")))
    if "weight_decay_rate" in tree:  # also an older name in Addons' LAMB
        tree["weight_decay"] = tree.pop("weight_decay_rate")
        if not name.lower().endswith("lamb"):
            return "AdamW"  # Hugging Face's AdamWeightDecay corrects the bias, unlike ours
    return _OF_ADDONS.get(name.lower(), name) if stock_configs.is_from_v2(tree) else name


def _with_loss_scale(tree: dict[str, Any], classes: Mapping[str, Any]) -> dict[str, Any]:
    with sections.located("inner_optimizer"):
        inner = as_written(sections.mapping(tree["inner_optimizer"]), classes)
    if tree.get("dynamic") is False:
        return inner | {"loss_scale_factor": tree.get("initial_scale")}
    names = checks.field_names(Policy)
    return inner | {"loss_scale": {key: tree[key] for key in names if key in tree} or True}
