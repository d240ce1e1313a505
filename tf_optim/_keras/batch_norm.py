"""Gives BatchNormalization layers the statistics of the model's present weights."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, views

_HUGE = 2.0**66  # beside which any real variance is lost


def update_bn(model: Any, x: Any, batch_size: int | None = None, steps: int | None = None) -> None:
    """Sets each BatchNormalization layer's statistics to their mean over the batches of `x`.

    The moving statistics from training suit the training weights, so call this once the model
    holds their average. Each batch goes through the model as in training, and counts by its size.
    Nothing else changes, and neither does a frozen layer. A few dozen batches are enough. Layers
    with `renorm` or 16-bit statistics are refused.

    Args:
        model: A built model.
        x: Inputs, in any form that `fit` takes. Any targets that come with them are ignored.
            Arrays are shuffled, always alike. Other data should come in a mixed order.
        batch_size: As for `fit`. Use that of training.
        steps: The most batches to read. Endless data needs it.

    Examples:
        >>> normed = keras.Sequential([keras.Input((8,)), keras.layers.BatchNormalization()])
        >>> tf_optim.update_bn(normed, x)
        >>> np.allclose(normed.layers[0].moving_mean, x.mean(0), atol=1e-4)
        True
    """
    Statistics(model, x, batch_size, steps).update()


def norms_of(model: Any) -> list[Any]:
    """The layers whose statistics move in training."""
    norm = front_ends.keras_of(model).layers.BatchNormalization
    return [x for x in compat.sublayers(model) if isinstance(x, norm) and x.trainable and x.built]


class Statistics:
    """Those of one model on some data. It traces the model once, for any number of updates.

    A call leaves `kept * before + (1 - kept) * batch` in a moving statistic. `kept` is the
    momentum, or a power of it in a shared layer, or 1 in one that is called for inference. So a
    first batch measures that, and each batch then starts from 0.
    """

    def __init__(self, model: Any, x: Any, batch_size: int | None, steps: int | None) -> None:
        if not (hasattr(model, "distribute_strategy") and model.built):
            raise ValueError(f"`model` must be a Keras model that is built. Received: {model!r}")
        if steps is not None:
            checks.integer("steps", steps, at_least=1)
        elif isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The data for the batch statistics is endless, so give it `steps`.")
        self._model, norms = model, norms_of(model)
        self._batch_size, self._steps = batch_size, steps
        pairs = ((norm.moving_mean, norm.moving_variance) for norm in norms)
        self.variables = [views.unwrap(variable) for pair in pairs for variable in pair]
        for norm in norms:
            is_narrow = views.stored_value(views.unwrap(norm.moving_mean)).dtype.size < 4
            if is_narrow or getattr(norm, "renorm", False):
                raise ValueError(
                    f"'{norm.name}' has `renorm` or 16-bit statistics, so it is not supported."
                )
        with model.distribute_strategy.scope():
            self._sums = [_new_sum(variable.shape) for variable in self.variables]
            self._count = _new_sum(())
            self._reader = self._new_reader(front_ends.keras_of(model))
        self._x, first = _with_a_first_batch(_shuffled(x))
        variances = dict.fromkeys(range(1, len(self.variables), 2), _HUGE)
        after = self._means(variances, first, 1) if norms else []
        self._gains = np.repeat([1 - float(each.flat[0]) / _HUGE for each in after[1::2]], 2)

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
        self._model(inputs, training=True)
        for variable, total, old in zip(self.variables, self._sums, before, strict=True):
            # A replica's part of a batch may be empty, and then its statistics are NaN.
            batch = tf.cast(views.stored_value(variable), tf.float64)
            total.assign_add(tf.math.multiply_no_nan(batch, size))
            views.local(variable).assign(old)
        self._count.assign_add(size)

    def _means(self, starts: dict[int, float], x: Any, steps: int | None) -> list[np.ndarray]:
        """Of what each batch leaves in the variables, some of which start from given values."""
        for total in (*self._sums, self._count):
            replicas.assign(total, tf.zeros(total.shape, total.dtype))
        with replicas.values_kept(self._model.variables):
            for k, start in starts.items():
                value = views.stored_value(self.variables[k])
                replicas.assign(self.variables[k], tf.zeros_like(value) + start)
            self._reader.predict(x, batch_size=self._batch_size, steps=steps, verbose=0)
        means = [total.numpy() / self._count.numpy() for total in self._sums]
        for variable, mean in zip(self.variables, means, strict=True):
            if not np.isfinite(mean).all():
                raise ValueError(f"'{variable.name}' is not finite on this data. Nothing was set.")
        return means

    def update(self) -> None:
        moving = np.flatnonzero(self._gains > 0).tolist()
        if not moving:
            return
        means = self._means(dict.fromkeys(moving, 0.0), self._x, self._steps)
        for k in moving:
            dtype = views.stored_value(self.variables[k]).dtype
            replicas.assign(self.variables[k], tf.cast(means[k] / self._gains[k], dtype))


def _shuffled(x: Any) -> Any:
    """Arrays may be sorted by their class, and then no batch would be like one of training."""
    parts = tf.nest.flatten(x)
    if not parts or not all(hasattr(part, "shape") for part in parts):
        return x
    order = np.random.default_rng(0).permutation(parts[0].shape[0])
    if any(part.shape[0] != len(order) for part in parts):
        return x  # which Keras refuses

    def take(part: Any) -> Any:
        return tf.gather(part, order) if tf.is_tensor(part) else getattr(part, "iloc", part)[order]

    return tf.nest.map_structure(take, x)


def _with_a_first_batch(x: Any) -> tuple[Any, Any]:
    """The data, and data from which a batch can be read without taking it from the first."""
    if isinstance(x, Iterator):
        first = list(itertools.islice(x, 1))
        is_empty, both = (
            not first,
            ((batch for batch in itertools.chain(first, x)), (b for b in first * 3)),
        )
    else:
        is_dataset, part = isinstance(x, tf.data.Dataset), (tf.nest.flatten(x) or [()])[0]
        is_empty = not list(x.take(1)) if is_dataset else getattr(part, "shape", (1,))[0] == 0
        both = x, x
    if is_empty:
        raise ValueError("The data for the batch statistics has no batch.")
    return both


def _new_sum(shape: Any) -> tf.Variable:
    """Each replica adds to its own copy."""
    on_read, summed = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
    with tf.init_scope():
        zeros = tf.zeros(shape, tf.float64)
        return tf.Variable(zeros, False, synchronization=on_read, aggregation=summed)
