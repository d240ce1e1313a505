"""The warnings about saved state that does not fit whole."""

import collections
import warnings
from collections.abc import Sequence

from tf_optim._base import spelling

_HEADINGS = {
    "afresh": "These have no saved state, and start afresh: {}.",
    "other rule": "Saved by another optimizer, or with other slots, these start afresh: {}.",
    "ambiguous": "Saved state could belong to either of two variables, so these start afresh: {}.",
    "unclaimed": (
        "The saved state of these has no variable now: {}. It is kept in case they arrive, unless "
        "`reset_state(match)` drops it."
    ),
    "dropped": "These arrays have no place under the present settings, and are dropped: {}.",
}
_MOST_NAMES = 20


class RestoreReport:
    """Collects all that one load has to say, for one warning."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, heading: str, name: str | None) -> None:
        self.names[heading].append(name or "?")

    def warn(self) -> None:
        parts = [
            text.format(spelling.listing(self.names[h], _MOST_NAMES))
            for h, text in _HEADINGS.items()
            if self.names[h]
        ]
        if parts:
            warnings.warn(
                " ".join(["The optimizer's state is restored in part.", *parts]), stacklevel=2
            )


def skipping(reason: str) -> None:
    warnings.warn(f"Skipping the optimizer's state, because {reason}.", stacklevel=2)


def learning_rate_replaced(own: float, saved: float) -> None:
    warnings.warn(
        f"The saved learning rate, {saved:.6g}, replaces this optimizer's {own:.6g}. To keep "
        f"yours, set `optimizer.learning_rate = {own:.6g}` after loading.",
        stacklevel=2,
    )


def schedule_continued(iterations: int, learning_rate: float) -> None:
    warnings.warn(
        f"The saved run had another learning rate. This optimizer's schedule goes on from its "
        f"update {iterations}, at {learning_rate:.6g}. To start a new run from these weights, load "
        "them before `compile`, or call `optimizer.reset_state()`.",
        stacklevel=2,
    )


def unsure_of(setting: str, paths: Sequence[str | None]) -> None:
    if paths:
        warnings.warn(
            f"{setting} was saved for variables that had not trained, and whose names differ "
            f"only by their numbers from {spelling.listing(list(map(str, paths)), _MOST_NAMES)}. "
            "It does not apply to these. If it should, give it again.",
            stacklevel=2,
        )


def unrecognisable() -> None:
    warnings.warn(
        "Slots that `from_keras` took over are left out of any later load, because the optimizer "
        "has not met their variables. Call `optimizer.build(model.trainable_variables)` first.",
        stacklevel=2,
    )
