"""Writes a scalar program, as cc/host/scalars.h describes it.

A value is an array of cell numbers, in the value's own shape. So NumPy can slice, join and
broadcast values, and none of that costs the program a line.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

Cells: TypeAlias = np.ndarray

MAX_COUNT, MAX_CELLS = 0xFFFF, 1 << 24
_ORDERS: tuple[Literal["C", "F"], ...] = "C", "F"


class Program:
    """Its first input is `constants`, which holds the bits of all the given values."""

    def __init__(self, values: Sequence[np.ndarray]) -> None:
        self._lines: list[str] = []
        self._known: dict[bytes, int] = {}
        self.filled = 0
        for value in values:
            bits = _bits(value)
            if bits not in self._known:
                self._known[bits] = self.filled
                self.filled += value.size
        self.constants = np.frombuffer(b"".join(self._known), np.int64)
        self._lines.append(f"load int64 {self.filled}")

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def constant(self, value: np.ndarray) -> Cells:
        """One of the values that it was made with."""
        return self._known[_bits(value)] + np.arange(value.size).reshape(value.shape)

    def load(self, dtype: str, shape: Sequence[int]) -> Cells:
        return self._append("load", dtype, int(np.prod(shape)), []).reshape(shape)

    def store(self, dtype: str, value: Cells) -> None:
        value = value.ravel()
        if len(list(_runs([value]))) > 1:
            value = self.each("copy", dtype, value)
        ((count, numbers),) = _runs([value])
        self._lines.append(" ".join(map(str, ["store", dtype, count, *numbers])))

    def each(self, operation: str, dtype: str, *operands: Cells) -> Cells:
        """An elementwise operation, with NumPy's broadcasting."""
        if not any(operand.shape for operand in operands):
            numbers = [x for operand in operands for x in (int(operand), 0)]
            return self._append(operation, dtype, 1, numbers).reshape(())
        wide = np.broadcast_arrays(*operands)
        runs = {order: list(_runs([x.ravel(order) for x in wide])) for order in _ORDERS}
        order = min(runs, key=lambda order: len(runs[order]))
        parts = [self._append(operation, dtype, *run) for run in runs[order]]
        return np.concatenate(parts).reshape(wide[0].shape, order=order)

    def fold(self, operation: str, dtype: str, rows: Cells) -> Cells:
        """Reduces each row of a matrix."""
        count, length = rows.shape
        first = int(rows[0, 0])
        stride, step = rows[min(1, count - 1), 0] - first, rows[0, min(1, length - 1)] - first
        if (rows != first + stride * np.arange(count)[:, None] + step * np.arange(length)).any():
            return self.fold(operation, dtype, self.each("copy", dtype, rows))
        return self._append(operation, dtype, count, [first, stride, length, step])

    def _append(self, operation: str, dtype: str, count: int, numbers: Sequence[int]) -> Cells:
        self._lines.append(" ".join(map(str, [operation, dtype, count, *numbers])))
        self.filled += count
        return np.arange(self.filled - count, self.filled)


def _bits(value: np.ndarray) -> bytes:
    return value.astype(np.float64 if value.dtype.kind == "f" else np.int64).tobytes()


def _runs(operands: Sequence[Cells]) -> Iterator[tuple[int, list[int]]]:
    """Cuts vectors of one length where any changes its stride. Yields a count and the operands."""
    cells = np.stack(operands)
    while cells.shape[1] > 1:
        strides = np.diff(cells)
        changes = (strides != strides[:, :1]).any(0)
        count = 1 + (int(changes.argmax()) if changes.any() else len(changes))
        yield count, np.stack([cells[:, 0], strides[:, 0]], 1).ravel().tolist()
        cells = cells[:, count:]
    if cells.size:
        yield 1, [x for cell in cells.ravel().tolist() for x in (cell, 0)]
