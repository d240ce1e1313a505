"""The group memberships in a config, which stand in for objects and for paths that change."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._base import views
from tf_optim._checkpoint import matching, snapshot
from tf_optim._checkpoint.identity import VariableId
from tf_optim._checkpoint.matching import Evidence, Renumbering
from tf_optim._config.grouping import Match
from tf_optim._config.resolver import GroupResolver, Memberships
from tf_optim._config.selection import Membership
from tf_optim._state.state import OptimizerState

_Entries = list[tuple[VariableId, Memberships]]


class Recalled(NamedTuple):
    memberships: dict[int, Memberships]  # by position among the given variables
    has_ties: bool  # which the names leave open, and the saved state may break once it is loaded
    unsure: list[int]  # of variables that an awaited one may be, with other numbers
    remaining: "SavedGroups"  # for variables that arrive later


class SavedGroups(NamedTuple):
    config: Mapping[str, Any]  # "resolved", as it was given
    patterns: Any  # from which they were resolved
    known: _Entries  # the variables that the optimizer had
    awaited: _Entries  # others that it held as objects
    renumbering: Renumbering = Renumbering()

    @classmethod
    def from_config(cls, resolved: Mapping[str, Any], patterns: Any) -> "SavedGroups":
        def listed(entries: Any) -> _Entries:
            pairs = ((VariableId.from_json(e), snapshot.memberships_from(e)) for e in entries)
            return [(identity, own) for identity, own in pairs if own]

        patterns, old = resolved.get("patterns", patterns), resolved.get("positions")
        if old is None:
            known = listed(resolved["state"]["variables"] if "state" in resolved else ())
            # A variable whose state was pending at the save is in both lists.
            awaited, names = listed(resolved.get("awaited", ())), {each[:3] for each, _ in known}
            return cls(resolved, patterns, known, [e for e in awaited if e[0][:3] not in names])
        # Beside state of format 1, a config has positions and shapes only.
        groups, no_decay = [set(positions) for positions in old["groups"]], set(old["no_decay"])
        known = []
        for k, shape in enumerate(old["shapes"]):
            own = tuple(number for number, positions in enumerate(groups) if k in positions)
            known.append((VariableId(None, tuple(shape)), (Membership(own, k not in no_decay),)))
        return cls(resolved, patterns, known, [])

    @property
    def object_patterns(self) -> frozenset[str]:
        """Those that only stand for the listed variables, and must match no other."""
        return frozenset(self.config.get("object_patterns", ()))

    def after_load(self, renumbering: Renumbering) -> "SavedGroups":
        """The saved state has the memberships of the known, and shows how numbers have moved."""
        return self._replace(known=[], renumbering=self.renumbering | renumbering)

    def recall(self, variables: Sequence[Any], is_first: bool) -> Recalled:
        if self.known and self.known[0][0].path is None:
            fits = [i.shape for i, _ in self.known] == [tuple(v.shape) for v in variables]
            found = dict(enumerate(own for _, own in self.known)) if fits and is_first else {}
            return Recalled(found, False, [], self._replace(known=[]))
        entries = self.known + self.awaited
        saved, current = [identity for identity, _ in entries], list(map(VariableId.of, variables))
        # The order of `known` is the model's. That of `awaited` is only the groups'.
        is_same_list = is_first and [i.shape for i, _ in self.known] == [i.shape for i in current]
        if is_same_list:
            saved = saved[: len(self.known)]
        has_all_alike = is_first and not self.known and bool(self.config.get("from_model"))
        evidence = Evidence(whole_list=is_same_list or has_all_alike, same_order=is_same_list)
        pairing = matching.pair(saved, current, evidence, self.renumbering)
        used, paths = set(pairing.pairs.values()), {identity.path for identity in saved}
        left = [entry for j, entry in enumerate(entries) if j not in used]
        found = {k: entries[j][1] for k, j in pairing.pairs.items()}
        found |= {k: own for k in pairing.ambiguous if (own := self._by_layer(current[k], left))}
        has_ties = any(current[k].path in paths for k in pairing.ambiguous)
        is_renamed = not is_same_list and not paths.issuperset(each.path for each in current)
        memberships = (membership for _, own in self.known for membership in own)
        has_ties |= is_renamed and any(each.groups or not each.decays for each in memberships)
        remaining = self._replace(known=[], awaited=left, renumbering=pairing.renumbering)
        return Recalled(found, has_ties, sorted(pairing.ambiguous - found.keys()), remaining)

    def _by_layer(self, variable: VariableId, entries: _Entries) -> Memberships | None:
        """A group holds a whole layer, whatever numbers the layers inside have now."""
        path, stem = variable.path or "", matching.unnumbered(variable.path)
        layers = tuple(filter(path.startswith, self.config.get("containers", ())))
        alike = {
            own
            for saved, own in entries
            if (saved.path or "").startswith(layers) and matching.unnumbered(saved.path) == stem
        }
        return alike.pop() if len(alike) == 1 else None


def _matches(resolver: GroupResolver) -> list[Match]:
    matches = [Match(group.match) for options in resolver.options for group in options.groups]
    exclusions = resolver.configs[0].exclusions
    return [*matches, exclusions.variables, exclusions.var_list]


def _owners(resolver: GroupResolver) -> list[Any]:
    """The layers and variables that groups and exclusions were given as objects."""
    return [owner for match in _matches(resolver) for owner in match.owners]


def is_from_model(resolver: GroupResolver) -> bool:
    """For a config: whether a recipe has read the model."""
    return any(match.is_from_model for match in _matches(resolver))


def object_patterns(resolver: GroupResolver) -> list[str]:
    """For a config: the patterns that were written in place of layers and variables."""
    return Match([owner for owner in _owners(resolver) if Match(owner).owned()]).as_patterns()


def containers(resolver: GroupResolver) -> list[str]:
    """For a config: the paths of the layers that were given as objects, and that hold layers."""
    found = set()
    for owner in _owners(resolver):
        for variable in Match(owner).owned():
            before, name, rest = f"/{views.path_of(variable)}".partition(f"/{owner.name}/")
            if "/" in rest:
                found.add((before + name)[1:])
    return sorted(found)


def awaited_by(resolver: GroupResolver, state: OptimizerState) -> list[dict[str, Any]]:
    """For a config: the variables that were given as objects, and that have not arrived."""
    owned = {views.key_of(v): v for owner in _owners(resolver) for v in Match(owner).owned()}
    variables = state.unknown(list(owned.values()))
    entries = zip(
        map(VariableId.of, variables), resolver.memberships(variables, False), strict=True
    )
    return as_json(list(entries))


def as_json(entries: _Entries) -> list[dict[str, Any]]:
    return [i.as_json() | {"memberships": snapshot.memberships_as_json(own)} for i, own in entries]
