"""Gradients that a step accepts but that were probably not meant. Each is warned of once."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import StateSpec
from tf_optim._state.stats import STREAK
from tf_optim._step.gradients import BucketGradients


class GradientWarnings:
    def __init__(self) -> None:
        self._missing: set[int] = set()  # positions, like the next
        self._dense: set[int] = set()
        self._calls, self._progress, self._is_stalled = 0, [-1], False

    def call_in_stock_wrapper(self, read_progress: Callable[[], list[Any]]) -> None:
        """Such a wrapper shows its optimizer no step that it skips, so only the counters tell."""
        self._calls += 1
        if self._calls % (STREAK - 1) != 1:
            return
        progress = read_progress()
        was_stalled, self._is_stalled = self._is_stalled, progress == self._progress
        self._progress = progress
        if self._is_stalled and not was_stalled:
            warnings.warn(
                f"Keras's LossScaleOptimizer has skipped {STREAK - 1} steps in a row, so some "
                "gradient is not finite at any scale. Wrap the optimizer in "
                "`tf_optim.LossScaleOptimizer`, which names the variable.",
                stacklevel=1,
            )

    def missing(self, specs: Sequence[StateSpec]) -> None:
        if _are_news(specs, self._missing):
            warnings.warn(
                f"Gradients do not exist for variables {[spec.path for spec in specs]}, so "
                "they are left as they are. Does the loss depend on them?",
                stacklevel=5,
            )

    def dense_tables(self, buckets: Sequence[Bucket], gradients: Sequence[BucketGradients]) -> None:
        specs = [
            bucket.var_states[row].spec
            for bucket, own in zip(buckets, gradients, strict=True)
            for row in bucket.lazy_tables
            if isinstance(own.values[row], tf.Tensor)
        ]
        if _are_news(specs, self._dense):
            warnings.warn(
                f"The tables {[spec.path for spec in specs]} are lazy, but their gradients "
                "are dense, so rows that the batch did not use move too. A regulariser or a tied "
                "output layer does that. In place of a regulariser, use `weight_decay`.",
                stacklevel=4,
            )


def _are_news(specs: Sequence[StateSpec], known: set[int]) -> bool:
    count = len(known)
    known.update(spec.index for spec in specs)
    return len(known) > count
