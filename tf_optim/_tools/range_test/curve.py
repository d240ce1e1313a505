"""What a range test found, and the learning rate that it suggests."""

import dataclasses
import os
from typing import Any

import numpy as np

from tf_optim._tools import figures

LEAST_POINTS = 17
_WIDTH = 0.25  # of the smoothing, as a standard deviation in decades of the learning rate
_SIGNIFICANT = 4  # a fall or a rise, in standard errors of the smoothed loss
_SHARE = 0.8  # of the loss's fall that is made at the suggestion
_ROUNDING = 1e-5  # a relative change of the loss that means nothing
_MARGIN = 4  # the factor that a suggestion stays below the learning rate of the least loss
_RECENT, _DIVERGED = 0.9, 4  # the decay of a running mean, and its ratio to its best


@dataclasses.dataclass(frozen=True)
class RangeTest:
    """What `find_learning_rate` found.

    Attributes:
        rates: The learning rate of each update.
        losses: The loss of each update's own batches, before that update. All are finite.
    """

    rates: list[float]
    losses: list[float]

    def _weights(self, count: int) -> np.ndarray:
        decades = np.log10(self.rates[:count])
        weights = np.exp(-0.5 * ((decades[:, None] - decades) / _WIDTH) ** 2)
        return weights / weights.sum(1, keepdims=True)

    def _stable_count(self) -> int:
        """The points before the first spike. What follows one is only the recovery from it."""
        losses = np.array(self.losses)
        for k in range(LEAST_POINTS, len(losses)):
            noise, start = _noise(losses[:k]), np.median(losses[: k // 2])
            recent = np.median(losses[k - 5 : k])
            if losses[k] > recent + max(
                2 * _SIGNIFICANT * noise, (start - recent) / 2, _ROUNDING * abs(start)
            ):
                return k
        return len(losses)

    @property
    def smoothed(self) -> list[float]:
        """The local mean of `losses` around each learning rate, up to the first spike."""
        count = self._stable_count()
        return (self._weights(count) @ self.losses[:count]).tolist() if count else []

    @property
    def suggestion(self) -> float | None:
        """Where the smoothed loss has made most of its first fall, or None if it has none."""
        smoothed = np.array(self.smoothed)
        count = len(smoothed)
        if count < LEAST_POINTS:
            return None
        typical = np.linalg.norm(self._weights(count)[count // 2])
        least = _SIGNIFICANT * _noise(np.array(self.losses[:count])) * typical
        start = np.median(smoothed[: max(count // 10, 1)])
        # Its first valley. A second fall is only the model's recovery from a rise.
        in_valley = (start - smoothed[:-1] > least) & (np.diff(smoothed) >= 0)
        best = int(in_valley.argmax() if in_valley.any() else smoothed.argmin())
        fall = start - smoothed[best]
        if fall <= max(least, _ROUNDING * abs(start)):
            return None
        mostly_fallen = int((smoothed <= start - _SHARE * fall).argmax())
        return min(self.rates[mostly_fallen], self.rates[best] / _MARGIN)

    @property
    def has_diverged(self) -> bool:
        recent = self.losses[:1]
        for loss in self.losses[1:]:
            recent.append(_RECENT * recent[-1] + (1 - _RECENT) * loss)
        # A ratio to the best would mean nothing for a loss near 0, or below it.
        return recent[-1] - recent[0] > _DIVERGED * max(abs(recent[0]), recent[0] - min(recent))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of the loss against the LR, and saves it to any `path`."""
        figure, smoothed = figures.new(), self.smoothed
        axes = figure.subplots()
        axes.plot(self.rates[: len(smoothed)], smoothed, label="smoothed")
        axes.plot(self.rates, self.losses, ".", alpha=0.4, label="each update")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="gray", label=f"suggestion: {self.suggestion:.2g}")
        # The losses after a spike would dwarf the rest.
        low, high = min(self.losses), max(self.losses[: len(smoothed)])
        room = high - low or abs(high) or 1.0
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.set_ylim(low - 0.05 * room, high + 0.3 * room)
        axes.grid(alpha=0.3)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def _noise(losses: np.ndarray) -> float:
    """The standard deviation from batch to batch, which neither a trend nor a spike upsets."""
    return float(1.05 * np.median(np.abs(np.diff(losses))))
