"""The options of Addons' wrappers. Each is a way to pace the step's one average."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar, both, equal, minimum, select
from tf_optim._config.options import Options

_Read = Callable[[str], Scalar]
REPLACED = ("use_ema", "ema_momentum", "ema_overwrite_frequency", "ema_warmup")


@dataclasses.dataclass(frozen=True)
class Averaged(Options):
    """The average starts from the weights before the first update, and `fit` does not adopt it."""

    use_ema: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.off_default():
            if name in REPLACED:
                raise ValueError(
                    f"`{name}` cannot be set here: the wrapper's own arguments pace the average."
                )

    def pace(self, done: Scalar, read: _Read) -> dict[str, Scalar]:
        """The step's settings for the average, after `done` updates."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Slow(Averaged):
    """Lookahead's slow weights."""

    sync_period: int = 6
    slow_step_size: Any = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("sync_period", checks.integer, at_least=1)
        self._check("slow_step_size", checks.hyperparameter, at_least=0)

    def pace(self, done: Scalar, read: _Read) -> dict[str, Scalar]:
        due = select(equal((done + 1) % self.sync_period, 0), 1.0, 0.0)
        return {"average_weight": due * read("slow_step_size"), "overwrite": due}


@dataclasses.dataclass(frozen=True)
class Snapshots(Averaged):
    """SWA's plain mean."""

    start_averaging: int = 0
    average_period: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("start_averaging", checks.integer, at_least=0)
        self._check("average_period", checks.integer, at_least=1)

    def pace(self, done: Scalar, read: _Read) -> dict[str, Scalar]:
        since, period = done - self.start_averaging, self.average_period
        due = both(since >= 0, equal(since % period, 0))
        return {"average_weight": select(due, period / (since + period), 0.0)}


@dataclasses.dataclass(frozen=True)
class Moving(Averaged):
    """MovingAverage's exponential mean."""

    average_decay: Any = 0.99
    num_updates: Any = None
    start_step: int = 0
    dynamic_decay: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("average_decay", checks.hyperparameter, at_least=0, at_most=1)
        self._check_if_given("num_updates", checks.hyperparameter, at_least=0)
        self._check("start_step", checks.integer, at_least=0)
        self._check("dynamic_decay", checks.flag)

    def pace(self, done: Scalar, read: _Read) -> dict[str, Scalar]:
        since, decay = done - self.start_step, read("average_decay")
        counts = [since] * self.dynamic_decay
        for count in counts if self.num_updates is None else [*counts, read("num_updates")]:
            decay = minimum(decay, (1 + count) / (10 + count))
        return {"average_weight": select(since < 0, 1.0, 1 - decay)}
