"""Which variables each group and each exclusion selects."""

import dataclasses
import difflib
import re
import warnings
from collections.abc import Sequence
from typing import Any

from tf_optim._base import views
from tf_optim._spec.grouping import Match
from tf_optim._spec.options import Options


def select(match: Match, variables: Sequence[Any]) -> list[int]:
    """The positions of the matching variables. Warns about each part that matches none."""
    paths = [views.path_of(variable) for variable in variables]
    chosen: set[int] = set()
    for pattern in match.patterns:
        found = {index for index, path in enumerate(paths) if re.search(pattern, path)}
        if not found:
            words = re.sub(r"[^\w/]", "", pattern)
            nearest = difflib.get_close_matches(words, paths, n=3, cutoff=0)
            warnings.warn(
                f"The pattern '{pattern}' matches none of the optimizer's variables. "
                f"The nearest paths are {nearest}.",
                stacklevel=2,
            )
        chosen |= found
    keys = [views.key_of(variable) for variable in variables] if match.owners else []
    for owner in match.owners:
        owned = match.owned_keys(owner)
        found = {index for index, key in enumerate(keys) if key in owned}
        if not found:
            warnings.warn(f"'{owner.name}' holds none of the optimizer's variables.", stacklevel=2)
        chosen |= found
    return sorted(chosen)


@dataclasses.dataclass
class Exclusions:
    """What the `exclude_from_weight_decay` method was given."""

    variables: Match = dataclasses.field(default_factory=lambda: Match([]))
    names: list[str] = dataclasses.field(default_factory=list)  # searched in `name`, as in Keras
    keys: set[str] = dataclasses.field(default_factory=set)  # all that a stock optimizer records


@dataclasses.dataclass
class Selection:
    """Positions in the list of variables. The config holds them, since paths change on reload."""

    shapes: list[list[int]]
    groups: list[list[int]]
    no_decay: list[int]

    def fits(self, variables: Sequence[Any], options: Options) -> bool:
        same_shapes = self.shapes == [list(variable.shape) for variable in variables]
        return same_shapes and len(self.groups) == len(options.all_groups)


def patterns_of(options: Options) -> list[list[str]]:
    """What a config's positions were resolved from, so that an edited config does not use them."""
    groups = [Match(group.match).as_patterns() for group in options.all_groups]
    decay = options.include_in_weight_decay, options.exclude_from_weight_decay
    return groups + [list(patterns or []) for patterns in decay]


def resolve(variables: Sequence[Any], options: Options, exclusions: Exclusions) -> Selection:
    excluded = {
        *select(exclusions.variables, variables),
        *(index for index, v in enumerate(variables) if views.key_of(v) in exclusions.keys),
        *select(Match(options.exclude_from_weight_decay or []), variables),
    }
    for pattern in exclusions.names:
        found = {index for index, v in enumerate(variables) if re.search(pattern, v.name)}
        if not found:
            warnings.warn(
                f"`exclude_from_weight_decay`: the pattern '{pattern}' matches no variable's "
                f"name, such as '{variables[0].name}'. To match whole paths, use "
                "`Group(pattern, weight_decay=0)`.",
                stacklevel=2,
            )
        excluded |= found
    included = select(Match(options.include_in_weight_decay or []), variables)
    return Selection(
        shapes=[list(variable.shape) for variable in variables],
        groups=[select(Match(group.match), variables) for group in options.all_groups],
        no_decay=sorted(excluded.difference(included)),
    )
