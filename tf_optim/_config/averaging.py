"""How the weights are averaged: an EMA, or one of the forms of Addons' wrappers."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar, both, equal, minimum, select
from tf_optim._config.formats import as_spec
from tf_optim._config.options import EMA_DTYPES, Options

Read = Callable[[str], Scalar]  # the value of a field in this step


class AverageUpdate(NamedTuple):
    weight: Scalar  # average += weight * (weights - average)
    overwrite: Scalar = 0.0  # not 0 if the weights then take the average's value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Averaging(checks.Record):
    # An EMA follows variables whose gradient is None, and is what `fit` ends with.
    is_ema: ClassVar[bool] = False
    # Otherwise it starts as the weights after the first update.
    starts_from_weights: ClassVar[bool] = True

    ema_dtype: str | None = None
    ema_qspec: Any = None

    def __post_init__(self) -> None:
        self._check_if_given("ema_dtype", checks.choice, allowed=EMA_DTYPES)
        self._check_if_given("ema_qspec", as_spec)

    def update(self, iterations: Scalar, t: Scalar, read: Read) -> AverageUpdate:
        """`iterations` counts the updates so far, and `t` each average's own, from 1."""
        raise NotImplementedError

    def is_ready(self, iterations: Scalar) -> Any:
        """Whether the average holds anything but the first weights."""
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ema(Averaging):
    is_ema = True
    starts_from_weights = False

    ema_momentum: float
    ema_warmup: bool
    ema_overwrite_frequency: int | None

    @classmethod
    def of(cls, options: Options) -> "Ema | None":
        if not options.use_ema:
            return None
        return cls(**{name: getattr(options, name) for name in checks.field_names(cls)})

    def update(self, iterations: Scalar, t: Scalar, read: Read) -> AverageUpdate:
        momentum, period = self.ema_momentum, self.ema_overwrite_frequency
        if self.ema_warmup:
            momentum = minimum((1 + t) / (10 + t), momentum)
        overwrite = _once_in(period, iterations) if period else 0.0
        is_copy = not self.starts_from_weights and equal(t, 1)
        return AverageUpdate(select(is_copy, 1.0, 1 - momentum), overwrite)


class Keras2Ema(Ema):
    starts_from_weights = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookahead(Averaging):
    sync_period: int
    slow_step_size: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("sync_period", checks.integer, at_least=1)
        self._check("slow_step_size", checks.hyperparameter, at_least=0)

    def update(self, iterations: Scalar, t: Scalar, read: Read) -> AverageUpdate:
        due = _once_in(self.sync_period, iterations)
        return AverageUpdate(due * read("slow_step_size"), due)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Swa(Averaging):
    start_averaging: int
    average_period: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("start_averaging", checks.integer, at_least=0)
        self._check("average_period", checks.integer, at_least=1)

    def update(self, iterations: Scalar, t: Scalar, read: Read) -> AverageUpdate:
        since, period = iterations - self.start_averaging, self.average_period
        due = both(since >= 0, equal(since % period, 0))
        return AverageUpdate(select(due, period / (since + period), 0.0))

    def is_ready(self, iterations: Scalar) -> Any:
        return iterations > self.start_averaging


@dataclasses.dataclass(frozen=True, kw_only=True)
class MovingAverage(Averaging):
    average_decay: Any
    num_updates: Any
    start_step: int
    dynamic_decay: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("average_decay", checks.hyperparameter, at_least=0, at_most=1)
        self._check_if_given("num_updates", checks.hyperparameter, at_least=0)
        self._check("start_step", checks.integer, at_least=0)
        self._check("dynamic_decay", checks.flag)

    def update(self, iterations: Scalar, t: Scalar, read: Read) -> AverageUpdate:
        since, decay = iterations - self.start_step, read("average_decay")
        counts = [since] if self.dynamic_decay else []
        if self.num_updates is not None:
            counts.append(read("num_updates"))
        for count in counts:
            decay = minimum(decay, (1 + count) / (10 + count))
        return AverageUpdate(select(since < 0, 1.0, 1 - decay))


def _once_in(period: int, iterations: Scalar) -> Scalar:
    return select(equal((iterations + 1) % period, 0), 1.0, 0.0)
