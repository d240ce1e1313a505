"""Gradients that a step accepts but that were probably not meant. Each is warned of once."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._state.layout import Layout
from tf_optim._step.buckets import Bucket


class Oddities:
    def __init__(self) -> None:
        self._missing: set[int] = set()  # positions, like the next
        self._dense: set[int] = set()

    def missing(self, layouts: Sequence[Layout]) -> None:
        if _are_news(layouts, self._missing):
            warnings.warn(
                f"Gradients do not exist for variables {[layout.path for layout in layouts]}, so "
                "they are left as they are. Does the loss depend on them?",
                stacklevel=5,
            )

    def dense_tables(self, buckets: Sequence[Bucket], gradients: Sequence[Sequence[Any]]) -> None:
        layouts = [
            bucket.members[row].layout
            for bucket, own in zip(buckets, gradients, strict=True)
            for row in bucket.lazy_tables
            if isinstance(own[row], tf.Tensor)
        ]
        if _are_news(layouts, self._dense):
            warnings.warn(
                f"The tables {[layout.path for layout in layouts]} are lazy, but their gradients "
                "are dense, so rows that the batch did not use move too. A regulariser or a tied "
                "output layer does that. In place of a regulariser, use `weight_decay`.",
                stacklevel=4,
            )


def _are_news(layouts: Sequence[Layout], known: set[int]) -> bool:
    count = len(known)
    known.update(layout.index for layout in layouts)
    return len(known) > count
