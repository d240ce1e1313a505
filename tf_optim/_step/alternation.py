"""Refuses to accumulate for sets of variables that take turns.

A call drops the partial sums of the variables that it leaves out, as freezing a layer requires. A
set whose turns end before any update would so never train.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_optim._base import spelling
from tf_optim._state.state import ITERATIONS, OptimizerState


def key_of(passed: Sequence[Any]) -> tuple[bytes, ...]:
    """`passed` has a mask for each bucket."""
    return tuple(np.asarray(rows).tobytes() for rows in passed)


class Alternation:
    """It reads the counter only when the set changes."""

    def __init__(self) -> None:
        self._key: tuple[bytes, ...] = ()
        self._indices: frozenset[int] = frozenset()  # of the variables in the latest call
        self._start = 0  # the updates before their turn
        self._cut_short: set[frozenset[int]] = set()  # the sets whose latest turn had no update

    def check(self, state: OptimizerState, passed: Sequence[Any], micro_steps: int) -> None:
        """Call it before each step. One such turn passes, since a layer may have been frozen."""
        if (key := key_of(passed)) == self._key:
            return
        indices = frozenset(var_state.spec.index for var_state in state.selected(passed))
        now = state.count(ITERATIONS)
        left_out = self._indices - indices
        if not (left_out and now == self._start):
            self._cut_short.discard(self._indices)
        elif self._indices in self._cut_short:
            paths = [state.var_states[index].spec.path for index in sorted(left_out)]
            raise ValueError(
                f"With `gradient_accumulation_steps={micro_steps}`, {spelling.listing(paths, 5)} "
                "are again left out before any update, which drops their gradients. Give each set "
                "of variables its own optimizer, call `flush()` before changing the set, or pass "
                "them all, with None for a missing gradient."
            )
        else:
            self._cut_short.add(self._indices)
        self._key, self._indices, self._start = key, indices, now
