"""Each variable's rate and hyperparameters, with the groups' values in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._state.layout import RULE_SETTINGS, Layout


class Overrides:
    """The groups' settings as vectors with one entry for each variable of a bucket."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._numbers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name in ("lr_scale", "learning_rate", "weight_decay", *RULE_SETTINGS):
            values = [layout.terms.settings.get(name) for layout in layouts]
            given = np.array([isinstance(value, float) for value in values])
            if given.any():
                self._numbers[name] = (
                    given,
                    np.where(given, np.array(values, object), 0).astype(float),
                )
        # Each schedule is evaluated once, however many variables follow it.
        self._live_rates: dict[int, tuple[np.ndarray, Any]] = {}
        for row, layout in enumerate(layouts):
            rate = layout.terms.settings.get("learning_rate")
            if rate is not None and not isinstance(rate, float):
                entry = self._live_rates.setdefault(id(rate), (np.zeros(len(layouts), bool), rate))
                entry[0][row] = True

    def apply(self, name: str, default: Scalar) -> Scalar:
        if name not in self._numbers:
            return default
        return scalars.select(*self._numbers[name], default)

    def base_rates(self, default: Scalar, evaluate: Callable[[Any], Scalar]) -> Scalar:
        rates = self.apply("learning_rate", default)
        for given, rate in self._live_rates.values():
            rates = scalars.select(given, evaluate(rate), rates)
        return rates


class Rates(NamedTuple):
    base: Scalar
    scale: Scalar
    rate: Scalar
