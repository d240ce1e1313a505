"""Warns of groups and patterns that match variables, and still set nothing."""

import warnings
from collections.abc import Sequence
from typing import Any

from tf_optim._base import spelling
from tf_optim._config import grouping
from tf_optim._config.grouping import Candidates, Depth, Group, Match
from tf_optim._config.resolver import GroupResolver, VariableConfig

_NEED_TWO_AXES = ("gate_block", *grouping.ROUTING)
_SET_THE_LR = {"lr_scale", "learning_rate", "optimizer"}


def warn(
    resolver: GroupResolver,
    variables: Sequence[Any],
    configs: Sequence[VariableConfig],
    first: bool,
) -> None:
    """For variables that have just arrived. Only the `first` are taken for the whole model."""
    candidates = Candidates(variables)
    effects: dict[Group, bool] = {}
    overruled: dict[Group, list[str]] = {}
    missed = []
    for variable, path, config in zip(variables, candidates.paths, configs, strict=True):
        levels = zip(config.memberships, (resolver.groups, config.options.all_groups), strict=False)
        givers: dict[str, Group] = {}
        for membership, groups in levels:
            own = [groups[k] for k in membership.groups]
            for group in own:
                given = _applicable(group, len(variable.shape), membership.decays)
                effects[group] = effects.get(group, False) or not given <= givers.keys()
                is_mapped = (
                    group not in resolver.options[0].groups and group not in config.options.groups
                )
                if is_mapped and "lr_scale" in given and isinstance(givers.get("lr_scale"), Depth):
                    overruled.setdefault(group, []).append(path)
                givers = dict.fromkeys(given, group) | givers
            if any(isinstance(g, Depth) for g in groups) and _SET_THE_LR.isdisjoint(givers):
                missed.append(path)
    if missed:
        listed = spelling.listing(missed, 5)
        _say(f"`layerwise_decay` misses {listed}, which get the full learning rate.")
    for group, paths in overruled.items():
        _say(
            f"`lr_map`'s '{grouping.label_of(group)}' is ignored for {spelling.listing(paths, 5)}, "
            "which `layerwise_decay` scales. To overrule that, list a `Group` before its groups."
        )
    if first:
        # An earlier group may well take over one depth of a layer-wise decay.
        decays = any(acts for group, acts in effects.items() if isinstance(group, Depth))
        idle = [g for g, acts in effects.items() if not acts and g not in overruled]
        _warn_of_groups([group for group in idle if not (decays and isinstance(group, Depth))])
        _warn_of_rule_patterns(resolver, variables, configs)


def _applicable(group: Group, rank: int, decays: bool) -> set[str]:
    given = set(grouping.settings_of(group)) - set(_NEED_TWO_AXES if rank < 2 else ())
    return given - {"weight_decay"} if group.weight_decay and not decays else given


def _warn_of_groups(groups: list[Group]) -> None:
    for group in groups:
        settings = ", ".join(f"`{name}`" for name in grouping.settings_of(group))
        if settings:
            _say(
                f"The group '{grouping.label_of(group)}' sets nothing. For each variable that it "
                f"matches, an earlier group or an exclusion decides {settings}, or that does not "
                "apply."
            )
        elif not group.name:  # which would give it a norm in the logs
            _say(f"The group '{grouping.label_of(group)}' sets nothing: it has no setting.")


def _warn_of_rule_patterns(
    resolver: GroupResolver, variables: Sequence[Any], configs: Sequence[VariableConfig]
) -> None:
    for index, config in enumerate(resolver.configs):
        own = [v for v, c in zip(variables, configs, strict=True) if c.optimizer_index == index]
        for name in config.rule.pattern_settings if own else ():
            # Addons' LAMB takes its exclusions from decay for a default, and those have warned.
            patterns = set(config.get(name) or ()) - {
                *(config.options.exclude_from_weight_decay or ())
            }
            Match(sorted(patterns)).selects(Candidates(own, warn=True))


def _say(message: str) -> None:
    warnings.warn(message, stacklevel=3)
