"""The learning-rate range test of Smith (2015), with learning rates in geometric steps."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, front_ends, replicas
from tf_optim._keras.optimizer import Optimizer
from tf_optim._tools.range_test import stand_ins
from tf_optim._tools.range_test.curve import LEAST_POINTS, RangeTest

_MOST_BATCHES_PER_UPDATE = 1000
_NO_SUGGESTION = (
    "No suggestion: the loss did not clearly fall. Try more `steps`, or larger batches."
)


def find_learning_rate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    start: float | None = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    optimizer: Any = None,
    monitor: str = "loss",
    batch_size: int | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    shuffle: bool = True,
    verbose: bool = True,
) -> RangeTest:
    """Trains briefly at a rising learning rate, to show which learning rates work.

    The test ends early once the loss diverges. The model and every optimizer that it holds, ours or
    stock, are then left as they were, also after an error. Groups keep their multipliers, and any
    learning rates of their own. There is no warm-up.

    Args:
        model: A compiled model.
        x: As for `fit`. Data that is too short is repeated, unless it is a generator.
        y: As for `fit`.
        start: The first learning rate.
        end: The last learning rate.
        steps: The number of updates from `start` to `end`, at least 17.
        optimizer: The one to test, if it is not `model.optimizer`, as in a GAN. It must be an
            attribute of the model or of a layer. The others train at their own learning rates.
        monitor: The key of the loss in the logs of the model's `train_step`.
        batch_size: As for `fit`.
        sample_weight: As for `fit`.
        class_weight: As for `fit`.
        shuffle: As for `fit`.
        verbose: Whether to show a progress bar, and the suggestion.

    Returns:
        An object with the `rates` and `losses` of the updates, `plot(path)`, which needs
        Matplotlib, and `suggestion`. That is where the smoothed loss has made 80% of its first
        fall, and at most a quarter of the learning rate at the bottom. It errs low, and is None if
        the loss does not fall by more than its noise.

    Examples:
        >>> model.compile(tf_optim.AdamW(), "mse")
        >>> found = tf_optim.find_learning_rate(model, x, y, verbose=False)
        >>> model.compile(tf_optim.AdamW(found.suggestion or 1e-3), "mse")

    References:
        - Smith 2015, Cyclical Learning Rates for Training Neural Networks. arXiv:1506.01186
    """
    tested, everyone = _tested(model, optimizer)
    keras, steps = front_ends.keras_of(model), checks.integer("steps", steps, at_least=LEAST_POINTS)
    low = checks.number("start", 1e-7 if start is None else start, above=0)
    end = checks.number("end", end, above=low)
    data = {"x": x, "y": y, "batch_size": batch_size, "sample_weight": sample_weight, "verbose": 0}
    if not all(layer.built for layer in model.layers or [model]):
        model.evaluate(**data, steps=1)  # its first weights must be known, to be put back

    found, first = RangeTest([], []), int(tested.iterations.numpy())

    class Ramp(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[name-defined]
        def __call__(self, step: Any) -> tf.Tensor:
            progress = (tf.cast(step, tf.float64) - first) / (steps - 1)
            return tf.cast(low * tf.exp(math.log(end / low) * progress), tf.float32)

    rates = np.geomspace(low, end, steps).tolist()
    copies = {id(o): stand_ins.copy_of(o, Ramp() if o is tested else None, model) for o in everyone}
    bar = keras.utils.Progbar(steps, verbose=int(bool(verbose)))
    recorder_class = type("Recorder", (_Recorder, keras.callbacks.Callback), {})
    recorder = recorder_class(found, rates, copies[id(tested)], monitor, bar)
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    with (
        replicas.values_kept([*model.variables, *metrics], on_host=True),
        stand_ins.replaced(model, copies),
        stand_ins.with_a_new_trace(model),
    ):
        model.fit(
            **data,
            class_weight=class_weight,
            shuffle=shuffle and not isinstance(x, tf.data.Dataset | Iterator),
            epochs=1 if isinstance(x, Iterator) else sys.maxsize,
            callbacks=[recorder],
        )
    if verbose:
        rate = found.suggestion
        print(f"Suggested learning rate: {rate:.2g}" if rate else _NO_SUGGESTION)
    return found


def _tested(model: Any, optimizer: Any) -> tuple[Any, list[Any]]:
    """The optimizer as the model holds it, which may be in a wrapper, and all that it holds."""
    wanted = getattr(model, "optimizer", None) if optimizer is None else optimizer
    if wanted is None:
        raise ValueError("`find_learning_rate` needs a model that is compiled with an optimizer.")
    everyone = stand_ins.optimizers_of(model)
    for held in everyone:
        if wanted is held or wanted is stand_ins.inside(held):
            return held, everyone
    raise ValueError(
        "`optimizer` must be an attribute of the model or of one of its layers, so that a copy "
        f"can train in its place. Received: {optimizer!r}"
    )


def _check_ramp_acts(optimizer: Any) -> None:
    var_states = optimizer._get_state().var_states if isinstance(optimizer, Optimizer) else []
    settings = [var_state.spec.config.settings for var_state in var_states]
    if settings and all(own.keys() & {"optimizer", "learning_rate"} for own in settings):
        raise ValueError(
            "Groups give every variable a learning rate of their own, so the one under test "
            "reaches none. Compile with a group's optimizer to test that."
        )


class _Recorder:
    """A callback that adds a point for each update, and ends `fit` when the test is over."""

    model: Any

    def __init__(
        self, found: RangeTest, rates: list[float], optimizer: Any, monitor: str, bar: Any
    ) -> None:
        super().__init__()
        self._monitor = monitor
        self._found, self._rates, self._optimizer, self._bar = found, rates, optimizer, bar
        self._count = int(optimizer.iterations.numpy())
        self._losses: list[float] = []  # since the latest update
        self._had_batches = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # Keras would report the epoch's mean so far

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        found, count = self._found, int(self._optimizer.iterations.numpy())
        if self._monitor not in logs:
            raise ValueError(f"`monitor` is '{self._monitor}', but the model logs {sorted(logs)}.")
        if not found.rates:
            _check_ramp_acts(stand_ins.inside(self._optimizer))
        self._losses.append(float(logs[self._monitor]))
        self._had_batches = True
        if not math.isfinite(self._losses[-1]):
            self.model.stop_training = True
        elif count > self._count:
            found.rates.append(self._rates[len(found.rates)])
            found.losses.append(float(np.mean(self._losses)))
            self._count, self._losses = count, []
            self._bar.update(len(found.rates))
            self.model.stop_training = len(found.rates) == len(self._rates) or found.has_diverged
        elif len(self._losses) >= _MOST_BATCHES_PER_UPDATE:
            raise ValueError(
                f"The optimizer made no update in {len(self._losses)} batches. Either it skips "
                "them all, or the model's `train_step` uses another: give that as `optimizer`."
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training |= not self._had_batches
        self._had_batches = False

    def on_train_end(self, logs: Any = None) -> None:
        if not self._found.rates:
            cause = "The first loss is not finite" if self._losses else "The data has no batch"
            raise ValueError(f"{cause}, so no learning rate could be tried.")
        if len(self._found.rates) < len(self._rates):
            self._bar.update(len(self._found.rates), finalize=True)
