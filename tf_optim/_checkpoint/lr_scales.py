"""The calls of `set_lr_scale`, kept for variables that have yet to arrive."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tf_optim._checkpoint import matching
from tf_optim._checkpoint.matching import Evidence, VariableId
from tf_optim._config.grouping import Match


@dataclasses.dataclass(frozen=True)
class Request:
    match: Match
    identities: list[VariableId]  # in place of the objects that `match` held when it was saved
    stored: float  # see `ledger.encode_scale`
    yields: bool = False  # to a scale in loaded state, which is the newer of the two

    @property
    def target(self) -> Any:
        """A later request with the same target replaces this one."""
        return self.match.patterns, [id(owner) for owner in self.match.owners], self.identities

    def selects(self, variables: Sequence[Any], warn: bool) -> set[int]:
        chosen = self.match.selects(variables, warn and not self.yields)
        if self.identities:
            current = [matching.identify(variable) for variable in variables]
            chosen |= matching.pair(self.identities, current, Evidence()).pairs.keys()
        return chosen

    def as_json(self, has_arrived: Callable[[Any], Any]) -> dict[str, Any]:
        """A variable that has arrived has its scale in the ledger."""
        unbuilt = [owner for owner in self.match.owners if not Match(owner).owned()]
        awaited = [matching.identify(v) for v in self.match.owned() if not has_arrived(v)]
        return {
            "patterns": self.match.patterns + Match(unbuilt).as_patterns(),
            "variables": [identity.as_json() for identity in self.identities + awaited],
            "stored": self.stored,
        }


def added(requests: Sequence[Request], *later: Request) -> list[Request]:
    targets = [request.target for request in later]
    return [*(request for request in requests if request.target not in targets), *later]
