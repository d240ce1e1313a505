"""The memberships in a config, which stand in for objects and for paths that change."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_optim._base import views
from tf_optim._checkpoint import matching, snapshot
from tf_optim._checkpoint.matching import Evidence, VariableId
from tf_optim._config.grouping import Match
from tf_optim._config.selection import Membership
from tf_optim._step.resolver import GroupResolver, Memberships

_Entries = list[tuple[VariableId, Memberships]]


@dataclasses.dataclass(frozen=True)
class SavedGroups:
    config: Mapping[str, Any]  # as it was given
    patterns: Any  # from which they were resolved
    known: _Entries  # the variables that the optimizer had
    awaited: _Entries  # others that its groups held as objects

    @classmethod
    def from_config(cls, resolved: Mapping[str, Any], patterns: Any) -> "SavedGroups":
        def listed(entries: Any) -> _Entries:
            pairs = ((VariableId.from_json(e), snapshot.memberships_from(e)) for e in entries)
            return [(identity, own) for identity, own in pairs if own]

        patterns, old = resolved.get("patterns", patterns), resolved.get("positions")
        if old is None:
            known = listed(resolved["state"]["variables"] if "state" in resolved else ())
            return cls(resolved, patterns, known, listed(resolved.get("awaited", ())))
        # Beside state of format 1, a config has positions and shapes only.
        groups, no_decay = [set(positions) for positions in old["groups"]], set(old["no_decay"])
        known = []
        for k, shape in enumerate(old["shapes"]):
            own = tuple(number for number, positions in enumerate(groups) if k in positions)
            known.append((VariableId(None, tuple(shape)), (Membership(own, k not in no_decay),)))
        return cls(resolved, patterns, known, [])

    def recall(self, variables: Sequence[Any], is_first: bool) -> dict[int, Memberships]:
        """Those of the variables that it recognises, by their positions."""
        if self.known and self.known[0][0].path is None:
            same = [i.shape for i, _ in self.known] == [tuple(v.shape) for v in variables]
            return dict(enumerate(own for _, own in self.known)) if same and is_first else {}
        current = [matching.identify(variable) for variable in variables]
        found: dict[int, Memberships] = {}
        # A first list that is the saved one may have been renumbered as a whole.
        for entries, whole in ((self.known + self.awaited, False), (self.known, is_first)):
            evidence = Evidence(renumbered=is_first, same_list=whole)
            pairs = matching.pair([i for i, _ in entries], current, evidence).pairs
            if not found or (whole and len(pairs) == len(current) == len(entries)):
                found = {k: entries[j][1] for k, j in pairs.items()}
        return found


def awaited_by(
    resolver: GroupResolver, unknown: Callable[[list[Any]], list[Any]]
) -> list[dict[str, Any]]:
    """For a config: the variables that groups hold as objects, and that have not arrived."""
    owned = (v for o in resolver.options for g in o.groups for v in Match(g.match).owned())
    variables = unknown(list({views.key_of(variable): variable for variable in owned}.values()))
    return [
        matching.identify(variable).as_json() | {"memberships": snapshot.memberships_as_json(own)}
        for variable, own in zip(variables, resolver.resolve(variables, False), strict=True)
    ]
