"""Gives BatchNormalization layers the statistics of the model's present weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, views


def update_bn(model: Any, x: Any, batch_size: int | None = None, steps: int | None = None) -> None:
    """Sets each BatchNormalization layer's statistics to their mean over the batches of `x`.

    The moving statistics from training suit the training weights, so call this once the model
    holds their average. Each batch goes through the model as in training, and counts by its size.
    Nothing else changes, and neither does a frozen layer.

    Args:
        model: A built model.
        x: Inputs, in any form that `fit` takes. Any targets that come with them are ignored.
        batch_size: As for `fit`. Use that of training.
        steps: The most batches to read. Endless data needs it.
    """
    Statistics(model, x, batch_size, steps).update()


def norms_of(model: Any) -> list[Any]:
    """The layers whose statistics move in training."""
    norm = front_ends.keras_of(model).layers.BatchNormalization
    return [x for x in compat.sublayers(model) if isinstance(x, norm) and x.trainable and x.built]


class Statistics:
    """Those of one model on some data. It traces the model once, for any number of updates."""

    def __init__(self, model: Any, x: Any, batch_size: int | None, steps: int | None) -> None:
        if not (hasattr(model, "distribute_strategy") and model.built):
            raise ValueError(f"`model` must be a Keras model that is built. Received: {model!r}")
        if steps is not None:
            checks.integer("steps", steps, at_least=1)
        elif isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The data for the batch statistics is endless, so give it `steps`.")
        self._model, self._norms = model, norms_of(model)
        self._data = {"x": x, "batch_size": batch_size, "steps": steps, "verbose": 0}
        pairs = ((norm.moving_mean, norm.moving_variance) for norm in self._norms)
        self.variables = [views.unwrap(variable) for pair in pairs for variable in pair]
        with model.distribute_strategy.scope():
            self._sums = [_new_sum(variable.shape) for variable in self.variables]
            self._count = _new_sum(())
            self._reader = self._new_reader(front_ends.keras_of(model))

    def _new_reader(self, keras: Any) -> Any:
        """A model whose `predict` reads the data, and divides it among the replicas."""
        add = self._add

        class Reader(keras.Model):
            def call(self, inputs: Any) -> tf.Tensor:
                return tf.zeros([1])

            @tf.autograph.experimental.do_not_convert
            def predict_step(self, data: Any) -> tf.Tensor:
                add(keras.utils.unpack_x_y_sample_weight(data)[0])
                return tf.zeros([1])

        reader = Reader(name="batch_statistics")
        reader.compile(run_eagerly=bool(self._model.run_eagerly), jit_compile=False)
        return reader

    def _add(self, inputs: Any) -> None:
        first = next(part for part in tf.nest.flatten(inputs) if part is not None)
        size = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]
        size = tf.cast(size, tf.float64)
        before = list(map(views.stored_value, self.variables))
        self._model(inputs, training=True)  # with a momentum of 0
        for variable, total, old in zip(self.variables, self._sums, before, strict=True):
            # A replica's part of a batch may be empty, and then its statistics are NaN.
            batch = tf.cast(views.stored_value(variable), tf.float64)
            total.assign_add(tf.math.multiply_no_nan(batch, size))
            views.local(variable).assign(old)
        self._count.assign_add(size)

    def update(self) -> None:
        if not self._norms:
            return
        for total in (*self._sums, self._count):
            replicas.assign(total, tf.zeros(total.shape, total.dtype))
        with values_kept(self._model.variables), _without_momentum(self._norms):
            self._reader.predict(**self._data)
        count = self._count.numpy()
        if not count:
            raise ValueError("The data for the batch statistics has no batch.")
        means = [total.numpy() / count for total in self._sums]
        for variable, mean in zip(self.variables, means, strict=True):
            if not np.isfinite(mean).all():
                raise ValueError(f"'{variable.name}' is not finite on this data. Nothing was set.")
        for variable, mean in zip(self.variables, means, strict=True):
            replicas.assign(variable, tf.cast(mean, views.stored_value(variable).dtype))


def _new_sum(shape: Any) -> tf.Variable:
    """Each replica adds to its own copy."""
    on_read, summed = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
    with tf.init_scope():
        zeros = tf.zeros(shape, tf.float64)
        return tf.Variable(zeros, False, synchronization=on_read, aggregation=summed)


@contextlib.contextmanager
def _without_momentum(norms: Sequence[Any]) -> Iterator[None]:
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.momentum = 0.0
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


def copies_of(variables: Sequence[Any]) -> list[tf.Variable]:
    """Each replica's own."""
    held = [views.unwrap(variable) for variable in variables if views.is_variable(variable)]
    return [copy for v in held for copy in (v.values if views.is_mirrored(v) else [v])]


@contextlib.contextmanager
def values_kept(variables: Sequence[Any]) -> Iterator[None]:
    """A value shares its variable's memory until that is written, as dropout's seeds are."""
    copies = copies_of(variables)
    values = list(map(views.stored_value, copies))
    try:
        yield
    finally:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value, read_value=False)
