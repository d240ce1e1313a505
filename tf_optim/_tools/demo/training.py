"""Trains the demo model with `compile` and `fit`."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tf_optim
from tf_optim._tools.demo.data import Corpus

_PEAK_RATE = 4e-3
_EVALUATIONS = 15
_MIN_EVALUATION_GAP = 20  # an evaluation costs about as much as five steps

Callback: Any = tf.keras.callbacks.Callback


@dataclasses.dataclass
class Curves:
    """Losses in nats per byte. A training loss is the mean since the entry before it.

    Args:
        steps: The step of each entry.
        training: The training losses.
        held_out: The held-out losses.
    """

    steps: list[int] = dataclasses.field(default_factory=list)
    training: list[float] = dataclasses.field(default_factory=list)
    held_out: list[float] = dataclasses.field(default_factory=list)


def default_optimizer(steps: int, groups: Sequence[tf_optim.Group] = (), **options: Any) -> Any:
    """AdamW with a warm-up and a cosine decay over `steps`, and an `lr_map`.

    Args:
        steps: The length of the run.
        groups: Further groups.
        **options: Further arguments of `AdamW`.
    """
    warmup = steps // 20
    rate = tf.keras.optimizers.schedules.CosineDecay(
        _PEAK_RATE / 10, steps - warmup, alpha=0.05, warmup_target=_PEAK_RATE, warmup_steps=warmup
    )
    return tf_optim.AdamW(
        learning_rate=rate,
        weight_decay=0.1,
        beta_2=0.99,
        global_clipnorm=1.0,
        groups=[*groups, tf_optim.Group(r"bias$|norm/", weight_decay=0.0, name="no decay")],
        lr_map={r"^embeddings/": 2.0, r"^head/": 0.5},
        **options,
    )


def _held_out_loss(model: Any, corpus: Corpus) -> Callable[[], float]:
    # `model.evaluate` would disturb the metrics of the `fit` that is running.
    inputs, targets = corpus.held_out_batch()
    loss = tf.function(lambda: model.loss(tf.constant(targets), model(tf.constant(inputs))))
    return lambda: float(loss())


class _Monitor(Callback):
    """Records the curves, shows progress, and ends a run that has diverged."""

    def __init__(self, steps: int, held_out_loss: Callable[[], float], progress: bool) -> None:
        super().__init__()
        self.curves = Curves()
        self._steps, self._held_out_loss = steps, held_out_loss
        self._gap = max(steps // _EVALUATIONS, _MIN_EVALUATION_GAP)
        self._bar = tf.keras.utils.Progbar(
            steps,
            width=20,
            verbose=int(progress),
            interval=0.2 if sys.stdout.isatty() else 10,
            stateful_metrics=["loss", "held-out"],
        )

    def on_train_batch_end(self, batch: int, logs: dict[str, Any]) -> None:
        step, curves = batch + 1, self.curves
        loss = _finite(float(logs["loss"]), step)
        if step % self._gap == 0 or step == self._steps:
            if step == self._steps:  # the last entry describes the weights that are kept
                self.model.optimizer.finalize_variable_values(self.model.trainable_variables)
            curves.steps.append(step)
            curves.training.append(loss)
            curves.held_out.append(_finite(self._held_out_loss(), step))
            self.model.reset_metrics()
        self._bar.update(step, [("loss", loss), *(("held-out", x) for x in curves.held_out[-1:])])


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"The loss is {loss} at step {step}. Try a lower learning rate.")
    return loss


def train(
    model: Any,
    optimizer: Any,
    corpus: Corpus,
    steps: int,
    seed: int = 0,
    *,
    callbacks: Sequence[Any] = (),
    progress: bool = True,
) -> Curves:
    """Runs `steps` batches. Raises ValueError if the loss stops being finite.

    Args:
        model: From `build_model`.
        optimizer: The one to compile it with.
        corpus: From `load_corpus`.
        steps: The number of batches.
        seed: Chooses the batches.
        callbacks: Further callbacks for `fit`.
        progress: Whether to show the progress.
    """
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss)
    monitor = _Monitor(steps, _held_out_loss(model, corpus), progress)
    model.fit(
        corpus.training_batches(steps, seed),
        steps_per_epoch=steps,
        callbacks=[*callbacks, monitor],
        shuffle=False,
        verbose=0,
    )
    return monitor.curves
