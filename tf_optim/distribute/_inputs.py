"""A distributed dataset that Keras 3 can read, and that any other loop reads as the stock one.

To build a model, Keras takes a batch for its shapes alone. That would cost a generator its first
batches and a shuffled dataset its first order. So a first batch is read only once it is used.
"""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_optim._base import compat


def in_order(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """TensorFlow gives each worker its own files, which loses the order of the rows."""
    policies, options = tf.data.experimental.AutoShardPolicy, tf.data.Options()
    is_auto = dataset.options().experimental_distribute.auto_shard_policy == policies.AUTO
    if not is_auto or compat.is_shuffled(dataset):
        return dataset
    options.experimental_distribute.auto_shard_policy = policies.DATA
    return dataset.with_options(options)


class Dataset(compat.DistributedDataset):
    def __init__(self, stock: Any, batch_spec: Any, strategy: Any) -> None:
        self.__dict__.update(vars(stock))
        self.batch_spec, self.strategy = batch_spec, strategy
        self.unstarted: Any = None  # a stock iterator that was made for a pass, and gave no batch

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        unstarted, self.unstarted = self.unstarted, None
        return _Batches(super().__iter__() if unstarted is None else unstarted, self)


class _Batches(compat.IteratorStandIn):
    """Keras's traced loop over several steps fails. With another class it loops in Python."""

    def __init__(self, stock: Any, dataset: Dataset) -> None:
        self._stock, self.dataset = stock, dataset
        self.first: Any = None  # once that batch is given out, a cached function that reads it
        self._has_started = False

    def stock(self) -> Any:
        self._has_started = True
        if self.first is not None:
            with tf.init_scope():
                self.first()
        return self._stock

    def __next__(self) -> Any:
        specs = tf.nest.flatten(self.dataset.batch_spec)
        has_none = any(spec.value_type is type(None) for spec in specs)
        if self._has_started or has_none or not tf.executing_eagerly():
            return next(self.stock())
        stock, self._has_started = self._stock, True
        self.first = functools.cache(lambda: tf.nest.flatten(stock.get_next()))
        parts = [_Unread(self, k) for k in range(len(specs))]
        return tf.nest.pack_sequence_as(self.dataset.batch_spec, parts)

    def __iter__(self) -> Iterator[Any]:
        """Keras calls this for each execution, and needs an error if that has no batch."""
        if self.dataset.strategy.has_run_a_model:
            yield self.get_next()
        yield from self.stock()

    def shapes_of_first(self) -> Any:
        dataset = self.dataset
        if not all(map(_is_known, tf.nest.flatten(dataset.batch_spec))):
            parts = [dataset.strategy.experimental_local_results(x)[0] for x in self.first()]
            specs = [_with_size(x, x.shape[0]) if x.shape.rank else x for x in parts]
            return tf.nest.pack_sequence_as(dataset.batch_spec, specs)
        if not self.first.cache_info().currsize:
            dataset.unstarted = self._stock

        def of_one_replica(spec: tf.TensorSpec) -> tf.TensorSpec:
            size, rest = divmod(spec.shape[0] or 0, dataset.strategy.num_replicas_in_sync)
            return _with_size(spec, 0 if rest else size)

        return tf.nest.map_structure(of_one_replica, dataset.batch_spec)


class _Unread(compat.LazyPerReplica):
    """One tensor of a first batch."""

    def __init__(self, batches: _Batches, index: int) -> None:
        self.batches, self._index = batches, index

    def read(self) -> tuple[Any, ...]:
        with tf.init_scope():
            value = self.batches.first()[self._index]
        return self.batches.dataset.strategy.experimental_local_results(value)


def shapes_to_build_from(value: Any) -> Any:
    """The specs of one replica's part, if `value` is a whole first batch, and otherwise None."""
    parts = tf.nest.flatten(value)
    if not parts or not all(isinstance(part, _Unread) for part in parts):
        return None
    batches = parts[0].batches
    is_whole = len(parts) == len(tf.nest.flatten(batches.dataset.batch_spec))
    return batches.shapes_of_first() if is_whole else None


def _is_known(spec: Any) -> bool:
    is_batch = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return bool(is_batch) and spec.shape[1:].is_fully_defined()


def _with_size(batch: Any, size: int) -> tf.TensorSpec:
    """Keras does not reduce the loss of a batch that it knows to be empty."""
    return tf.TensorSpec([size or None, *batch.shape[1:]], batch.dtype)
