"""Which groups, and which exclusions from weight decay, apply to each variable."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tf_optim._base import views
from tf_optim._config.grouping import Candidates, Match
from tf_optim._config.options import Options


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """The variables that do not decay, apart from those that `Options` names."""

    # The objects in the argument `exclude_from_weight_decay`, and those given to that method.
    variables: Match = dataclasses.field(default_factory=lambda: Match([]))
    var_list: Match = dataclasses.field(default_factory=lambda: Match([]))
    names: Sequence[str] = ()  # searched in `name`, as in Keras
    keys: frozenset[str] = frozenset()  # all that a stock optimizer records
    decays: Callable[[Any], bool] | None = None  # a subclass's own test


class Membership(NamedTuple):
    """One variable's place in one optimizer's groups."""

    groups: tuple[int, ...]  # positions in `Options.all_groups`
    decays: bool


def patterns_of(options: Options) -> list[list[str]]:
    """What memberships were resolved from, so that an edited config does not use them."""
    groups = [Match(group.match).as_patterns() for group in options.all_groups]
    decay = options.include_in_weight_decay, options.exclude_from_weight_decay
    return groups + [list(patterns or []) for patterns in decay]


def resolve(candidates: Candidates, options: Options, exclusions: Exclusions) -> list[Membership]:
    variables, warn = candidates.variables, candidates.warn
    excluded = exclusions.variables.selects(candidates) | exclusions.var_list.selects(candidates)
    excluded |= Match(options.exclude_from_weight_decay or []).selects(candidates)
    if exclusions.keys:
        excluded |= {k for k, v in enumerate(variables) if views.key_of(v) in exclusions.keys}
    if exclusions.decays:
        excluded |= {k for k, v in enumerate(variables) if not exclusions.decays(v)}
    for pattern in exclusions.names:
        found = {k for k, v in enumerate(variables) if re.search(pattern, v.name)}
        if warn and not found:
            warnings.warn(
                f"`exclude_from_weight_decay`: the pattern '{pattern}' matches no variable's "
                f"name, such as '{variables[0].name}'. To match whole paths, use "
                "`Group(pattern, weight_decay=0)`.",
                stacklevel=2,
            )
        excluded |= found
    included = [Match(p).selects(candidates) for p in options.include_in_weight_decay or ()]
    for pattern, found in zip(options.include_in_weight_decay or (), included, strict=True):
        if warn and found and not found & excluded:
            warnings.warn(
                f"`include_in_weight_decay`: the pattern '{pattern}' sets nothing, since no "
                "variable that it matches is excluded.",
                stacklevel=2,
            )
    excluded = excluded.difference(*included)
    groups: list[list[int]] = [[] for _ in variables]
    for index, group in enumerate(options.all_groups):
        for k in Match(group.match).selects(candidates):
            groups[k].append(index)
    return [Membership(tuple(own), k not in excluded) for k, own in enumerate(groups)]
