"""What follows the fused update for some variables, on real updates only."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.call import SKIP, UPDATE, Batch, Call, Gradient
from tf_optim._backends.portable.work import Context
from tf_optim._base import scalars, views
from tf_optim._quantization import site
from tf_optim._state import storage
from tf_optim._state.layout import AVERAGE, GRADIENT_SUM, WEIGHT, quantizer_of
from tf_optim._state.member import Member


def finish(batch: Batch, gradients: Sequence[Gradient], call: Call, all_given: bool) -> None:
    """Constrains and rounds what was stepped, and advances the averages left to this stage."""
    options = batch.options
    if all_given and not (call.staged or options.mean_qspec or options.var_qspec):
        return
    due = []
    for member, gradient in zip(batch.members, gradients, strict=True):
        changes = member.row in call.staged or member.layout.qspecs
        stepped = gradient is not None or member.layout.accumulates
        if (changes and stepped) or (gradient is None and options.use_ema):
            due.append((member, gradient is not None))

    def work() -> None:
        for member, given in due:
            context = Context(member, batch, call)
            if given or member.layout.accumulates:
                scalars.when(given or call.live[member.row], functools.partial(_reshape, context))
            if options.use_ema and (not given or member.row in call.staged):
                weights = tf.convert_to_tensor(member.weight)
                context.advance_average(weights, functools.partial(_round, context, AVERAGE))

    if due:
        with tf.device(batch.device):
            scalars.when(scalars.equal(call.settings.action, UPDATE), work)


def _reshape(context: Context) -> None:
    member, constraint = context.member, context.member.source.constraint
    _round_moments(context)
    if constraint is None and WEIGHT not in member.layout.qspecs:
        return
    weights = tf.convert_to_tensor(member.variable)
    if constraint is not None:
        weights = tf.cast(constraint(weights), weights.dtype)
    weights = _round(
        context, WEIGHT, views.as_pairs(weights) if member.layout.is_complex else weights
    )
    storage.write(member.weight, weights, storage.both(context.moving, context.open))


def _round_moments(context: Context) -> None:
    member = context.member
    slots = {slot.name for slot in member.layout.kernel.slots if not slot.by_row}
    for name in member.layout.qspecs:
        if name not in (WEIGHT, AVERAGE):
            value = _round(context, name, tf.convert_to_tensor(member.arrays[name]))
            # A factored or row-wise moment belongs to no one block.
            storage.write(member.arrays[name], value, context.open if name in slots else None)


def _round(context: Context, name: str, value: tf.Tensor) -> tf.Tensor:
    """Rounds the member's tensor of this name to its simulated format, if it has one."""
    layout, options = context.layout, context.batch.options
    if name not in layout.qspecs:
        return value
    return site.Site(
        layout.qspecs[name],
        context.member.arrays[quantizer_of(name)],
        site.key_of(options.seed, context.member.stream, name),
        f"{layout.path}/{name}",
        options.backend,
        pooled=False,
    ).round(value)


def take_gradient(member: Member, gradient: tf.Tensor | None, action: Any) -> None:
    """Keras's float8 layers pass a variable's next value as its gradient.

    Those values are running maxima, so micro-steps combine by their maximum. A flush brings None.
    """

    def work() -> None:
        value = member.arrays[GRADIENT_SUM] if gradient is None else gradient
        value = tf.cast(value, member.layout.compute_dtype)
        updating = scalars.equal(scalars.tensor(action), UPDATE)
        if member.layout.accumulates:
            value = tf.maximum(value, member.arrays[GRADIENT_SUM])
            member.arrays[GRADIENT_SUM].assign(tf.where(updating, tf.zeros_like(value), value))
        if gradient is None:  # a layer that is frozen has passed nothing
            updating &= tf.reduce_any(tf.not_equal(value, 0))
        storage.write(member.weight, tf.cast(value, member.layout.dtype), updating)

    scalars.when(scalars.unequal(action, SKIP), work)
