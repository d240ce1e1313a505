"""What follows the fused update for some variables, on real updates only."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.call import SKIP, UPDATE, Call, Gradient
from tf_optim._backends.portable.work import Context
from tf_optim._base import scalars, views
from tf_optim._quantization import site
from tf_optim._state import storage
from tf_optim._state.bucket import Bucket
from tf_optim._state.spec import AVERAGE, GRADIENT_SUM, WEIGHT, quantizer_of
from tf_optim._state.variable import VariableState
from tf_optim._step.bucket_step import BucketStep


def finish(step: BucketStep, call: Call) -> None:
    """Constrains and rounds what was stepped, and advances the averages that had to wait."""
    options, averages = step.options, step.config.averaging is not None
    if step.all_given and not (call.post_updated or options.mean_qspec or options.var_qspec):
        return
    batch, due = choice.batch_of(step.bucket), []
    passed = np.broadcast_to(step.passed, batch.size)
    for var_state, gradient in zip(batch.var_states, step.gradients, strict=True):
        changes = var_state.row in call.post_updated or var_state.spec.qspecs
        stepped = gradient is not None or var_state.spec.accumulates
        if passed[var_state.row] and ((changes and stepped) or (gradient is None and averages)):
            due.append((var_state, gradient is not None))

    def work() -> None:
        for var_state, given in due:
            context = Context(var_state, batch, call)
            if given or var_state.spec.accumulates:
                scalars.when(
                    given or call.live[var_state.row], functools.partial(_reshape, context)
                )
            if averages and (not given or var_state.row in call.post_updated):
                weights = tf.convert_to_tensor(var_state.weight)
                context.advance_average(weights, functools.partial(_round, context, AVERAGE))

    if due:
        with tf.device(batch.device):
            scalars.when(scalars.equal(call.settings.action, UPDATE), work)


def _reshape(context: Context) -> None:
    var_state, constraint = context.var_state, context.var_state.source.constraint
    _round_moments(context)
    if constraint is None and WEIGHT not in var_state.spec.qspecs:
        return
    weights = tf.convert_to_tensor(var_state.variable)
    if constraint is not None:
        weights = tf.cast(constraint(weights), weights.dtype)
    weights = _round(
        context, WEIGHT, views.as_pairs(weights) if var_state.spec.is_complex else weights
    )
    storage.write(var_state.weight, weights, storage.both(context.moving, context.open))


def _round_moments(context: Context) -> None:
    var_state = context.var_state
    slots = {slot.name for slot in var_state.spec.kernel.slots if not slot.by_row}
    for name in var_state.spec.qspecs:
        if name not in (WEIGHT, AVERAGE):
            value = _round(context, name, tf.convert_to_tensor(var_state.arrays[name]))
            # A factored or row-wise moment belongs to no one block.
            storage.write(var_state.arrays[name], value, context.open if name in slots else None)


def _round(context: Context, name: str, value: tf.Tensor) -> tf.Tensor:
    """Rounds the variable's tensor of this name to its simulated format, if it has one."""
    spec, options = context.spec, context.batch.options
    if name not in spec.qspecs:
        return value
    return site.Site(
        spec.qspecs[name],
        context.var_state.arrays[quantizer_of(name)],
        site.key_of(options.seed, context.var_state.stream, name),
        f"{spec.path}/{name}",
        options.backend,
        pooled=False,
    ).round(value)


def take_gradients(bucket: Bucket, gradients: Sequence[Gradient], action: Any, flush: bool) -> None:
    """Keras's float8 layers pass a variable's next value as its gradient."""
    for var_state, gradient in zip(bucket.var_states, gradients, strict=True):
        if gradient is not None or flush:
            _take_gradient(var_state, gradient, action)


def _take_gradient(var_state: VariableState, gradient: tf.Tensor | None, action: Any) -> None:
    """The values are running maxima, so micro-steps combine by their maximum."""

    def work() -> None:
        value = var_state.arrays[GRADIENT_SUM] if gradient is None else gradient
        value = tf.cast(value, var_state.spec.compute_dtype)
        updating = scalars.equal(scalars.tensor(action), UPDATE)
        if var_state.spec.accumulates:
            value = tf.maximum(value, var_state.arrays[GRADIENT_SUM])
            var_state.arrays[GRADIENT_SUM].assign(tf.where(updating, tf.zeros_like(value), value))
        if gradient is None:  # a layer that is frozen has passed nothing
            updating &= tf.reduce_any(tf.not_equal(value, 0))
        storage.write(var_state.weight, tf.cast(value, var_state.spec.dtype), updating)

    scalars.when(scalars.unequal(action, SKIP), work)
