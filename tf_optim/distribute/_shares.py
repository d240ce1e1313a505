"""Makes each replica's loss count by its share of the batch.

Keras 3 divides a replica's mean loss by the number of replicas, which is right only if they all
have as many samples. It asks the strategy for that number, and within a step gets a `Share`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim._base import compat, replicas, views
from tf_optim._base.compat import Keras3Caller


class Share:
    """Stands for the number of replicas, as 1 / `fraction`. That of an empty replica is 0."""

    def __init__(self, fraction: tf.Tensor) -> None:
        self._fraction = fraction

    @classmethod
    def of(cls, count: tf.Tensor) -> "Share":
        own = tf.stop_gradient(tf.cast(count, tf.float64))
        (total,) = replicas.combine([own], [False])
        return cls(tf.math.divide_no_nan(own, total))

    def mean(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        """Over the replicas, each by its share."""
        parts = [tf.math.multiply_no_nan(tf.cast(x, tf.float64), self._fraction) for x in values]
        sums = replicas.combine(parts, [False] * len(parts))
        return [tf.cast(total, x.dtype) for total, x in zip(sums, values, strict=True)]

    def __gt__(self, other: int) -> bool:
        return True

    def __rtruediv__(self, number: float) -> tf.Tensor:
        return number * self._fraction

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.cast(tf.math.reciprocal_no_nan(self._fraction), dtype or tf.float64)


class _Batch(NamedTuple):
    share: Share
    has_static_size: bool


class _Running(threading.local):
    batch: _Batch | None = None  # each replica has its own thread


_running = _Running()


def for_keras_loss() -> Share | None:
    """What the function that asks for the number of replicas should get in its place."""
    batch = _running.batch
    caller = batch and compat.keras3_caller(depth=2)
    if batch is None or caller not in compat.KERAS3_LOSS_CALLERS:
        return None
    if caller is Keras3Caller.OUTPUT_TRACKER and not batch.has_static_size:
        return None  # Keras then gives each replica's value the same weight
    count = compat.keras3_loss_divisor() if caller is Keras3Caller.LOSS else None
    return batch.share if count is None else Share.of(count)


def weighted(step: Callable[[Any], Any], model: Any) -> Callable[[Any], Any]:
    """A model's training or test step, for one replica."""

    @tf.autograph.experimental.do_not_convert
    def run(data: Any) -> Any:
        inputs = _batched(data[0] if isinstance(data, tuple | list) else data)
        if not inputs:
            return step(data)
        size, static_size = tf.shape(inputs[0])[0], inputs[0].shape[0]
        with contextlib.ExitStack() as stack:
            if not static_size and _needs_a_sample(model):
                stack.enter_context(_metrics_kept(model, tf.equal(size, 0)))
                data = tf.nest.map_structure(_with_a_sample, data)
            elif static_size == 0 and not tf.executing_eagerly():
                data = tf.nest.map_structure(_of_unknown_size, data)
            stack.callback(setattr, _running, "batch", None)
            _running.batch = batch = _Batch(Share.of(size), bool(static_size))
            logs = step(data)
        if step == model.train_step:
            _pool_moving_statistics(model, batch.share)
        return logs

    return run


def _batched(values: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(values) if tf.is_tensor(x) and x.shape.rank != 0]


def _norms(model: Any) -> list[Any]:
    return [x for x in compat.sublayers(model) if isinstance(x, keras.layers.BatchNormalization)]


def _pool_moving_statistics(model: Any, share: Share) -> None:
    """Keras 3 leaves each replica its own, so they would all predict differently."""
    norms = [layer for layer in _norms(model) if layer.trainable and not layer.synchronized]
    copies = [views.local(v.value) for layer in norms for v in layer.non_trainable_weights]
    for copy, mean in zip(copies, share.mean([copy.read_value() for copy in copies]), strict=True):
        copy.assign(mean, read_value=False)


def _needs_a_sample(model: Any) -> bool:
    """The statistics of no samples are NaN, and Keras does not reduce a loss known to be empty."""
    norms = _norms(model)
    if any(layer.synchronized for layer in norms):
        return False  # which would count the sample
    return tf.executing_eagerly() or any(layer.trainable for layer in norms)


def _with_a_sample(x: Any) -> Any:
    """Gives an empty batch one sample of zeros."""
    if not isinstance(x, tf.Tensor) or not x.shape.rank:
        return x
    missing = tf.concat([[1 - tf.minimum(tf.shape(x)[0], 1)], tf.shape(x)[1:]], 0)
    return tf.ensure_shape(tf.concat([x, tf.zeros(missing, x.dtype)], 0), [None, *x.shape[1:]])


def _of_unknown_size(x: Any) -> Any:
    if not isinstance(x, tf.Tensor) or not x.shape.rank:
        return x
    return tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]])


@contextlib.contextmanager
def _metrics_kept(model: Any, condition: tf.Tensor) -> Iterator[None]:
    copies = [views.local(variable.value) for variable in model.metrics_variables]
    before = [copy.read_value() for copy in copies]
    yield
    for copy, value in zip(copies, before, strict=True):
        copy.assign(tf.where(condition, value, copy))
