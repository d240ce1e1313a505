"""Gradients that a step accepts but that were probably not meant. Each is warned of once."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._state.spec import StateSpec
from tf_optim._step.buckets import Bucket


class GradientWarnings:
    def __init__(self) -> None:
        self._missing: set[int] = set()  # positions, like the next
        self._dense: set[int] = set()

    def missing(self, specs: Sequence[StateSpec]) -> None:
        if _are_news(specs, self._missing):
            warnings.warn(
                f"Gradients do not exist for variables {[spec.path for spec in specs]}, so "
                "they are left as they are. Does the loss depend on them?",
                stacklevel=5,
            )

    def dense_tables(self, buckets: Sequence[Bucket], gradients: Sequence[Sequence[Any]]) -> None:
        specs = [
            bucket.var_states[row].spec
            for bucket, own in zip(buckets, gradients, strict=True)
            for row in bucket.lazy_tables
            if isinstance(own[row], tf.Tensor)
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
