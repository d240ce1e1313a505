"""How Keras 3 reads a distributed dataset.

To build a model it reads a batch for the shapes alone. That would cost a generator its first
batches and a shuffled dataset its first order, and a replica's part of it may be empty.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_optim._base import compat


class Input:
    """A distributed dataset that is not started for a build, if its spec has all the shapes."""

    def __init__(self, distributed: Any, spec: Any, replicas: int, steps: int) -> None:
        self._distributed, self._spec, self._replicas = distributed, spec, replicas
        self._steps = steps  # per execution

    def __iter__(self) -> Iterator[Any]:
        if compat.keras3_is_building() and all(map(_is_known, tf.nest.flatten(self._spec))):
            return iter([tf.nest.map_structure(self._of_one_replica, self._spec)])
        batches = iter(self._distributed)
        return batches if self._steps == 1 else _Executions(batches, self._steps)

    def _of_one_replica(self, spec: tf.TensorSpec) -> tf.TensorSpec:
        size, rest = divmod(spec.shape[0] or 0, self._replicas)
        return _with_size(spec, 0 if rest else size)


class _Executions(Iterator[Any]):
    """Keras's traced loop over several steps fails. With a plain iterator it loops in Python."""

    def __init__(self, batches: Iterator[Any], steps: int) -> None:
        self._batches, self._steps, self._taken = batches, steps, 0

    def __next__(self) -> Any:
        batch = next(self._batches, None)
        if batch is not None:
            self._taken += 1
            return batch
        if self._taken % self._steps:
            self._taken = 0
            raise StopIteration  # which ends the execution, as the error below ends the epoch
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")


def to_build_from(part: Any) -> Any:
    """Keras does not reduce the loss of a batch that it knows to be empty."""
    return _with_size(part, part.shape[0]) if tf.is_tensor(part) and part.shape.rank else part


def _is_known(spec: Any) -> bool:
    is_batch = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return bool(is_batch) and spec.shape[1:].is_fully_defined()


def _with_size(batch: Any, size: int) -> tf.TensorSpec:
    return tf.TensorSpec([size or None, *batch.shape[1:]], batch.dtype)
