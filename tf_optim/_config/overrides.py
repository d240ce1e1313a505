"""The settings that groups give, as vectors with one entry for each variable of a bucket."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.grouping import RULE_SETTINGS


class Overrides:
    def __init__(self, settings: Sequence[Mapping[str, Any]]) -> None:
        self._numbers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name in ("lr_scale", "learning_rate", "weight_decay", *RULE_SETTINGS):
            values = [own.get(name) for own in settings]
            given = np.array([isinstance(value, float) for value in values])
            if given.any():
                numbers = [value if isinstance(value, float) else 0.0 for value in values]
                self._numbers[name] = given, np.array(numbers)
        # The rows that follow each schedule or variable, by its id.
        self._dynamic_lrs: dict[int, np.ndarray] = {}
        for row, own in enumerate(settings):
            source = own.get("learning_rate")
            if source is not None and not isinstance(source, float):
                self._dynamic_lrs.setdefault(id(source), np.zeros(len(settings), bool))[row] = True

    def apply(self, name: str, default: Scalar) -> Scalar:
        if name not in self._numbers:
            return default
        return scalars.select(*self._numbers[name], default)

    def learning_rates(self, default: Scalar, read: Callable[[int], Scalar]) -> Scalar:
        """`read` takes the id of a schedule or a variable."""
        values = self.apply("learning_rate", default)
        for key, rows in self._dynamic_lrs.items():
            values = scalars.select(rows, read(key), values)
        return values
