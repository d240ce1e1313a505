"""How a variable is cut into gated blocks and groups of int8 state.

cc/host/bind.cc makes the same cuts, and docs/saving.md specifies them.
"""

import math
from typing import NamedTuple

GROUP = 256  # the most elements that share an int8 range


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


class Geometry(NamedTuple):
    """A variable as a matrix whose rows are cut into runs. No group leaves its run."""

    rows: int
    cols: int
    run: int
    block_rows: int  # rows that share a gate

    @property
    def runs(self) -> int:
        return divide_up(self.cols, self.run)

    @property
    def groups_per_run(self) -> int:
        return divide_up(self.run, GROUP)

    @property
    def groups(self) -> int:
        return self.rows * self.runs * self.groups_per_run

    @property
    def gate_shape(self) -> tuple[int, int]:
        return divide_up(self.rows, self.block_rows), self.runs


def geometry_of(
    shape: tuple[int, ...], gate_block: tuple[int, int] | None, by_rows: bool
) -> Geometry:
    """`by_rows` cuts between the slices along the first axis, for lazy and packed variables."""
    size = math.prod(shape)
    cols = max(shape[-1] if gate_block else math.prod(shape[1:]) if by_rows else size, 1)
    block_rows, run = gate_block or (1, cols)
    return Geometry(size // cols, cols, min(run, cols), block_rows)
