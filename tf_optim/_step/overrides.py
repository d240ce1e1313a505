"""Each variable's rate and hyperparameters, with the groups' values in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._state.spec import RULE_SETTINGS, StateSpec


class Overrides:
    """The groups' settings as vectors with one entry for each variable of a bucket."""

    def __init__(self, specs: Sequence[StateSpec]) -> None:
        self._numbers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name in ("lr_scale", "learning_rate", "weight_decay", *RULE_SETTINGS):
            values = [spec.config.settings.get(name) for spec in specs]
            given = np.array([isinstance(value, float) for value in values])
            if given.any():
                self._numbers[name] = (
                    given,
                    np.where(given, np.array(values, object), 0).astype(float),
                )
        # Each schedule is evaluated once, however many variables follow it.
        self._live_rates: dict[int, tuple[np.ndarray, Any]] = {}
        for row, spec in enumerate(specs):
            learning_rate = spec.config.settings.get("learning_rate")
            if learning_rate is not None and not isinstance(learning_rate, float):
                entry = self._live_rates.setdefault(
                    id(learning_rate), (np.zeros(len(specs), bool), learning_rate)
                )
                entry[0][row] = True

    def apply(self, name: str, default: Scalar) -> Scalar:
        if name not in self._numbers:
            return default
        return scalars.select(*self._numbers[name], default)

    def base_lrs(self, default: Scalar, evaluate: Callable[[Any], Scalar]) -> Scalar:
        rates = self.apply("learning_rate", default)
        for given, learning_rate in self._live_rates.values():
            rates = scalars.select(given, evaluate(learning_rate), rates)
        return rates


class LearningRates(NamedTuple):
    base: Scalar
    scale: Scalar
    learning_rate: Scalar
