"""Makes each replica's loss count by its share of the batch.

Keras 3 divides a replica's mean loss by the number of replicas, which is right only if they all
have as many samples. So while a model's step runs or is traced, that model's losses are wrapped.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import compat, replicas, views
from tf_optim._keras import loss_scale

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


class _Shares(dict[int, tf.Tensor]):
    """Each local replica's fraction of the batch."""

    def own(self) -> tf.Tensor:
        return self[compat.replica_id()]


@contextlib.contextmanager
def weighted(step: Callable[[Any], Any], model: Any) -> Iterator[Callable[[Any], Any]]:
    """Gives a model's training or test step, for `strategy.run`."""
    shares = _Shares()

    @tf.autograph.experimental.do_not_convert
    def run(data: Any) -> Any:
        inputs = _batched(data[0] if isinstance(data, tuple | list) else data)
        size, static_size = (tf.shape(inputs[0])[0], inputs[0].shape[0]) if inputs else (1, 1)
        shares[compat.replica_id()] = _fraction(size)
        with contextlib.ExitStack() as stack:
            if not static_size and _needs_a_sample(model):
                stack.enter_context(_metrics_kept(model, tf.equal(size, 0)))
                data = tf.nest.map_structure(_with_a_sample, data)
            elif static_size == 0 and not tf.executing_eagerly():
                data = tf.nest.map_structure(_of_unknown_size, data)
            logs = step(data)
        if step == model.train_step:
            _pool_moving_statistics(model, shares.own())
        return logs

    compute_loss, added_loss = model.compute_loss, getattr(model, compat.ADDED_LOSS)
    methods: dict[str, Any] = {
        "compute_loss": functools.wraps(compute_loss)(
            lambda *args, **named: _logged_as_mean(compute_loss(*args, **named))
        ),
        compat.ADDED_LOSS: lambda loss: _times_share(added_loss(loss), shares.own()),
    }
    held = vars(model)
    losses = {n: _WeightedLoss(x, shares) for n, x in held.items() if isinstance(x, keras.Loss)}
    losses.pop(compat.COMPILED_LOSS, None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_attributes(model, methods | losses))
        stack.enter_context(
            compat.compiled_losses_wrapped(model, functools.partial(_WeightedLoss, shares=shares))
        )
        for scaler in {x for x in held.values() if _is_stock_loss_scaler(x)}:
            check = functools.partial(_finite_on_all, scaler.check_finite)
            stack.enter_context(_attributes(scaler, {"check_finite": check}))
        yield run


@contextlib.contextmanager
def _attributes(instance: Any, values: dict[str, Any]) -> Iterator[None]:
    held = vars(instance)
    before = {name: held[name] for name in values.keys() & held.keys()}
    held.update(values)
    try:
        yield
    finally:
        for name in values:
            del held[name]
        held.update(before)


class _WeightedLoss:
    """Calls a Keras loss, and weights a mean by this replica's share of what it is over."""

    def __init__(self, loss: Any, shares: _Shares, is_logged: bool = False) -> None:
        self.__wrapped__, self._shares, self._is_logged = loss, shares, is_logged

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        loss, unreduced = self.__wrapped__, []

        def call(*args: Any) -> Any:
            unreduced.append(loss.call(*args))
            return unreduced[-1]

        watched = copy.copy(loss)
        watched.call = call
        value = watched(y_true, y_pred, sample_weight)
        if loss.reduction in _MEANS and unreduced and unreduced[0].shape.rank != 0:
            weights = sample_weight if loss.reduction == _MEANS[-1] else None
            value = _times_share(value, self._share(y_true, y_pred, weights, unreduced[0]))
        return _logged_as_mean(value) if self._is_logged else value

    def _share(self, y_true: Any, y_pred: Any, weights: Any, unreduced: Any) -> tf.Tensor:
        masks = [compat.mask_of(x) for x in (unreduced, y_pred)]
        if weights is None and all(mask is None for mask in masks):
            return self._shares.own()
        # The divisor of Keras's mean is its sum of losses that are all 1.
        ones, counter = compat.masked(tf.ones_like(unreduced), masks[0]), keras.Loss(None, "sum")
        counter.call = lambda *_: ones
        count = counter(y_true, y_pred, weights)
        return _fraction(tf.where(self._shares.own() > 0, count, 0.0))


def _fraction(count: Any) -> tf.Tensor:
    own = tf.stop_gradient(tf.cast(count, tf.float64))
    return tf.math.divide_no_nan(own, replicas.total([own])[0])


def _times_share(value: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Keras has divided `value` by the number of replicas."""
    return tf.math.multiply_no_nan(value, tf.cast(share * replicas.count(), value.dtype))


def _logged_as_mean(loss: Any) -> Any:
    """The replicas' mean, as Keras's trackers expect, with the gradient of this replica's loss."""
    if not tf.is_tensor(loss) or loss.shape.rank != 0:
        return loss
    own = tf.cast(tf.stop_gradient(loss), tf.float64)
    mean = tf.cast(replicas.total([own])[0] / replicas.count(), loss.dtype)
    return tf.custom_gradient(lambda _: (tf.identity(mean), lambda upstream: upstream))(loss)


def _is_stock_loss_scaler(value: Any) -> bool:
    is_scaler = isinstance(value, keras.optimizers.LossScaleOptimizer)
    return is_scaler and not isinstance(value, loss_scale.Wrapper)


@tf.autograph.experimental.do_not_convert
def _finite_on_all(check_finite: Callable[[Any], tf.Tensor], grads: Any) -> tf.Tensor:
    """A worker that skipped a step by itself would leave the others waiting for its gradients."""
    return tf.equal(replicas.total([1 - tf.cast(check_finite(grads), tf.float32)])[0], 0)


def _batched(values: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(values) if tf.is_tensor(x) and x.shape.rank != 0]


def _norms(model: Any) -> list[Any]:
    return [x for x in compat.sublayers(model) if isinstance(x, keras.layers.BatchNormalization)]


def _pool_moving_statistics(model: Any, share: tf.Tensor) -> None:
    """Keras 3 leaves each replica its own, so they would all predict differently."""
    norms = [layer for layer in _norms(model) if layer.trainable and not layer.synchronized]
    copies = [views.local(v.value) for layer in norms for v in layer.non_trainable_weights]
    parts = [tf.math.multiply_no_nan(tf.cast(own, tf.float64), share) for own in copies]
    for own, mean in zip(copies, replicas.total(parts), strict=True):
        own.assign(tf.cast(mean, own.dtype), read_value=False)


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
    before = [own.read_value() for own in copies]
    yield
    for own, value in zip(copies, before, strict=True):
        own.assign(tf.where(condition, value, own))
