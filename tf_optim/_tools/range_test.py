"""The learning-rate range test of Smith (2015), with learning rates in geometric steps."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, scalars, views
from tf_optim._keras import loss_scale
from tf_optim._keras.optimizer import Optimizer
from tf_optim._tools import figures

_SMOOTHING = 0.95
_DIVERGED = 5  # times the best smoothed loss
_FIRST_IGNORED, _LAST_IGNORED = 10, 5
_LOW_START = 1e-6
_MOST_BATCHES_PER_UPDATE = 1000


@dataclasses.dataclass(frozen=True)
class RangeTest:
    """What `find_learning_rate` found.

    Attributes:
        rates: The learning rate of each update.
        losses: The loss of each update's own batches, before that update. All are finite.
    """

    rates: list[float]
    losses: list[float]

    @property
    def smoothed(self) -> list[float]:
        """The moving average of `losses`."""
        values = self.losses[:1]
        for loss in self.losses[1:]:
            values.append(_SMOOTHING * values[-1] + (1 - _SMOOTHING) * loss)
        return values

    @property
    def suggestion(self) -> float | None:
        """The LR at which the smoothed loss falls fastest, or None if too few points fall."""
        kept = slice(_FIRST_IGNORED, -_LAST_IGNORED)
        rates, losses = self.rates[kept], self.smoothed[kept]
        if len(rates) < 2:
            return None
        slopes = np.gradient(losses, np.log(rates))
        return rates[int(slopes.argmin())] if slopes.min() < 0 else None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of the loss against the LR, and saves it to any `path`."""
        figure, smoothed = figures.new(), self.smoothed
        axes = figure.subplots()
        axes.plot(self.rates, smoothed, label="smoothed")
        limits = axes.get_ylim()  # which the last losses would dwarf
        axes.plot(self.rates, self.losses, ".", alpha=0.3, label="each update")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="gray", label=f"suggestion: {self.suggestion:.2g}")
        lowest = min([limits[0], *self.losses])
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss", ylim=(lowest, limits[1]))
        axes.grid(alpha=0.3)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    @property
    def _has_diverged(self) -> bool:
        *_, last = smoothed = self.smoothed
        best = min(smoothed)
        # A ratio means nothing for a loss that can be negative, so that is measured from the first.
        floor = 0.0 if best > 0 else best - max(abs(best), smoothed[0] - best)
        return last - floor > _DIVERGED * (best - floor)


def find_learning_rate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    start: float | None = None,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    shuffle: bool = True,
    verbose: bool = True,
) -> RangeTest:
    """Trains briefly at a rising learning rate, to show which learning rates work.

    The test ends early once the loss diverges. The model and its optimizer, which may be a stock
    one, are then left as they were, also after an error. Groups keep their multipliers, and any
    learning rates of their own. There is no warm-up.

    Args:
        model: A compiled model.
        x: As for `fit`, like `y`, `batch_size`, `sample_weight`, `class_weight` and `shuffle`.
            Data that is too short is repeated, unless it is a generator.
        start: The first LR. The default is the optimizer's, or 1e-6 if that is a schedule.
        end: The last learning rate.
        steps: The number of updates from `start` to `end`, at least 17.
        verbose: Whether to show a progress bar, and the suggestion.

    Returns:
        An object with `rates`, `losses`, `suggestion` and `plot(path)`.
    """
    outer = getattr(model, "optimizer", None)
    if outer is None:
        raise ValueError("`find_learning_rate` needs a model that is compiled with an optimizer.")
    optimizer, keras = getattr(outer, "inner_optimizer", outer), front_ends.keras_of(model)
    steps = checks.integer("steps", steps, at_least=_FIRST_IGNORED + _LAST_IGNORED + 2)
    low = checks.number("start", _own_rate(optimizer) if start is None else start, above=0)
    end = checks.number("end", end, above=low)
    data = {"x": x, "y": y, "batch_size": batch_size, "sample_weight": sample_weight, "verbose": 0}
    if not model.built:  # its first weights must be known, to be put back
        model.evaluate(**data, steps=1)

    found, first = RangeTest([], []), int(optimizer.iterations.numpy())

    class Ramp(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[name-defined]
        def __call__(self, step: Any) -> tf.Tensor:
            progress = (tf.cast(step, tf.float64) - first) / (steps - 1)
            return tf.cast(low * tf.exp(math.log(end / low) * progress), tf.float32)

    rates = np.geomspace(low, end, steps).tolist()
    copy = _copy_of(outer, Ramp(), model)
    bar = keras.utils.Progbar(steps, verbose=int(bool(verbose)))
    recorder = type("Recorder", (_Recorder, keras.callbacks.Callback), {})(found, rates, copy, bar)
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    with _values_kept([*model.variables, *metrics]), _with_a_new_trace(model, copy):
        model.fit(
            **data,
            class_weight=class_weight,
            shuffle=shuffle and not isinstance(x, tf.data.Dataset | Iterator),
            epochs=1 if isinstance(x, Iterator) else sys.maxsize,
            callbacks=[recorder],
        )
    if verbose:
        rate = found.suggestion
        print(f"Suggested rate: {rate:.2g}" if rate else "No suggestion: try a lower `start`.")
    return found


def _own_rate(optimizer: Any) -> float:
    rate = compat.learning_rate_as_given(optimizer)
    own = 0.0 if rate is None or scalars.is_schedule(rate) else float(scalars.read(rate))
    return own or _LOW_START


def _copy_of(outer: Any, schedule: Any, model: Any) -> Any:
    """The optimizer, in any loss-scaling wrapper, with its state and another learning rate."""
    optimizer = getattr(outer, "inner_optimizer", outer)
    with replicas.scope_of(optimizer):
        copy = type(optimizer).from_config(optimizer.get_config())
        if isinstance(optimizer, Optimizer):
            copy.gradient_transformers = optimizer.gradient_transformers
            copy._set_setting("warmup_steps", 0)
            if optimizer._has_state_to_describe():
                copy._load(optimizer._snapshot())
        else:
            _copy_stock_state(optimizer, copy, model.trainable_variables)
        copy.learning_rate = schedule
        return copy if outer is optimizer else _wrapped_like(outer, copy)


def _copy_stock_state(optimizer: Any, copy: Any, variables: list[Any]) -> None:
    def state_of(own: Any) -> list[Any]:
        return own.variables() if callable(own.variables) else own.variables

    if int(optimizer.iterations.numpy()):
        (copy._create_all_weights if hasattr(copy, "get_slot") else copy.build)(variables)
        copy.set_weights([variable.numpy() for variable in state_of(optimizer)])


def _wrapped_like(wrapper: Any, optimizer: Any) -> Any:
    config = {k: v for k, v in wrapper.get_config().items() if k != "inner_optimizer"}
    return type(wrapper)(optimizer, **config | {"initial_scale": loss_scale.current_scale(wrapper)})


@contextlib.contextmanager
def _values_kept(variables: list[Any]) -> Iterator[None]:
    """The values wait in main memory."""
    held = [views.unwrap(variable) for variable in variables if views.is_variable(variable)]
    copies = [copy for v in held for copy in (v.values if views.is_mirrored(v) else [v])]
    values = [np.copy(copy.numpy()) for copy in copies]
    try:
        yield
    finally:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value, read_value=False)


@contextlib.contextmanager
def _with_a_new_trace(model: Any, optimizer: Any) -> Iterator[None]:
    """Of one step per call. The model's own optimizer, trace and history come back afterwards."""
    names = ("optimizer", "train_function", "train_tf_function", "history", "stop_training")
    own = vars(model)
    kept, per_call = {name: own[name] for name in names if name in own}, model.steps_per_execution
    per_call = int(scalars.read(per_call or 1))
    own.update(train_function=None, optimizer=optimizer)
    try:
        if per_call > 1:
            model.steps_per_execution = 1
        yield
    finally:
        if per_call > 1:
            model.steps_per_execution = per_call
        for name in names:
            own.pop(name, None)
        own.update(kept)


class _Recorder:
    """A callback that adds a point for each update, and ends `fit` when the test is over."""

    model: Any

    def __init__(self, found: RangeTest, rates: list[float], optimizer: Any, bar: Any) -> None:
        super().__init__()
        self._found, self._rates, self._optimizer, self._bar = found, rates, optimizer, bar
        self._count = int(optimizer.iterations.numpy())
        self._losses: list[float] = []  # since the latest update
        self._had_batches = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # Keras would report the epoch's mean so far

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        found, count = self._found, int(self._optimizer.iterations.numpy())
        if "loss" not in logs:
            raise ValueError(f'The model must report a "loss". It reports {sorted(logs)}.')
        self._losses.append(float(logs["loss"]))
        self._had_batches = True
        if not math.isfinite(self._losses[-1]):
            self.model.stop_training = True
        elif count > self._count:
            found.rates.append(self._rates[len(found.rates)])
            found.losses.append(float(np.mean(self._losses)))
            self._count, self._losses = count, []
            self._bar.update(len(found.rates))
            self.model.stop_training = len(found.rates) == len(self._rates) or found._has_diverged
        elif len(self._losses) >= _MOST_BATCHES_PER_UPDATE:
            raise ValueError(
                f"`model.optimizer` made no update in {len(self._losses)} batches. Either it "
                "skips them all, or the model's `train_step` does not use it."
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training |= not self._had_batches
        self._had_batches = False

    def on_train_end(self, logs: Any = None) -> None:
        if not self._found.rates:
            cause = "The first loss is not finite" if self._losses else "The data has no batch"
            raise ValueError(f"{cause}, so no rate could be tried.")
        if len(self._found.rates) < len(self._rates):
            self._bar.update(len(self._found.rates), finalize=True)
