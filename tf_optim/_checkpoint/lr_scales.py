"""The calls of `set_lr_scale`, kept for variables that have yet to arrive."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from tf_optim._checkpoint.identity import VariableId
from tf_optim._config.grouping import Match


@dataclasses.dataclass(frozen=True)
class ScaleRequest:
    match: Match
    identities: tuple[VariableId, ...]  # in place of the objects that `match` held at the save
    stored: float  # see `counters.encode_scale`
    was_loaded: bool = False  # then a scale in a variable's loaded state is the newer of the two

    @property
    def target(self) -> Hashable:
        """A later request with the same target replaces this one."""
        return tuple(self.match.patterns), tuple(map(id, self.match.owners)), self.identities

    def as_json(self, has_arrived: Callable[[Any], Any]) -> dict[str, Any]:
        """A variable that has arrived has its scale in its bucket's counters."""
        unbuilt = [owner for owner in self.match.owners if not Match(owner).owned()]
        awaited = [VariableId.of(v) for v in self.match.owned() if not has_arrived(v)]
        return {
            "patterns": self.match.patterns + Match(unbuilt).as_patterns(),
            "variables": [identity.as_json() for identity in (*self.identities, *awaited)],
            "stored": self.stored,
        }
