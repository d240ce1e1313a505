"""Bounds that let a broken or hostile config be refused before it costs time or memory."""

from collections.abc import Mapping
from typing import Any

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
_MAX_VALUES = 100_000
TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep."


class Budget:
    """Counts values as if every alias were written out, and stops as soon as there are too many."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, value: Any, depth: int = 0) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if self._values > _MAX_VALUES or self._characters > MAX_BYTES:
            raise ValueError(
                f"It is too large: with any aliases written out, it holds over {_MAX_VALUES:,} "
                "values or over 1 MB."
            )
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            for part in value:
                self.spend(part, depth + 1)
