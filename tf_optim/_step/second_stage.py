"""What follows the fused update for some variables, on real updates only."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.call import SKIP, UPDATE, Call, Member
from tf_optim._backends.portable.work import Context
from tf_optim._quantization import site
from tf_optim._state import storage
from tf_optim._state.layout import AVERAGE, GRADIENT_SUM, WEIGHT, quantizer_of


def changes_weights(member: Member) -> bool:
    """Whether the average must wait for this stage."""
    qspecs = member.layout.qspecs
    return member.constraint is not None or WEIGHT in qspecs or AVERAGE in qspecs


def _when(condition: Any, work: Callable[[], None]) -> None:
    if isinstance(condition, tf.Tensor):
        tf.cond(condition, work, lambda: None)
    elif condition:
        work()


def finish(members: Sequence[Member], stepped: Collection[int], call: Call) -> None:
    """Constrains and rounds the stepped members, and advances the averages left to this stage."""
    by_device: dict[str, list[Member]] = {}
    for member in members:
        if (
            member.constraint is not None or member.layout.qspecs
            if member.layout.index in stepped
            else member.layout.average_dtype
        ):
            by_device.setdefault(member.device, []).append(member)
    for device, batch in by_device.items():

        def work(batch: list[Member] = batch) -> None:
            for member in batch:
                _finish_one(Context(member, call), member.layout.index in stepped)

        with tf.device(device):
            _when(call.settings.action == UPDATE, work)


def _finish_one(context: Context, stepped: bool) -> None:
    member = context.member
    if stepped:
        _round_moments(context)
        if not changes_weights(member):
            return
    weights = tf.convert_to_tensor(member.weight)
    if stepped:
        if member.constraint is not None:
            weights = tf.cast(member.constraint(weights), weights.dtype)
        weights = _round(context, WEIGHT, weights)
        weights = storage.write(member.weight, weights, storage.both(context.moving, context.open))
    if member.layout.average_dtype:
        context.advance_average(weights, functools.partial(_round, context, AVERAGE))


def _round_moments(context: Context) -> None:
    member = context.member
    slots = {slot.name for slot in member.layout.kernel.slots}
    for name in member.layout.qspecs:
        if name not in (WEIGHT, AVERAGE):
            value = _round(context, name, tf.convert_to_tensor(member.arrays[name]))
            # A factored moment belongs to no one block.
            storage.write(member.arrays[name], value, context.open if name in slots else None)


def _round(context: Context, name: str, value: tf.Tensor) -> tf.Tensor:
    """Rounds the member's tensor of this name to its simulated format, if it has one."""
    layout, options = context.layout, context.call.options
    if name not in layout.qspecs:
        return value
    return site.Site(
        layout.qspecs[name],
        context.member.arrays[quantizer_of(name)],
        site.key_of(options.seed, layout.index, name),
        f"{layout.path}/{name}",
        options.backend,
        pooled=False,
    ).round(value)


def take_gradient(member: Member, gradient: tf.Tensor, action: Any) -> None:
    """Keras's float8 layers pass a variable's next value as its gradient.

    Those values are running maxima, so micro-steps combine by their maximum.
    """

    def work() -> None:
        value, updating = tf.cast(gradient, member.layout.compute_dtype), action == UPDATE
        if member.layout.accumulates:
            value = tf.maximum(value, member.arrays[GRADIENT_SUM])
            member.arrays[GRADIENT_SUM].assign(tf.where(updating, tf.zeros_like(value), value))
        storage.write(member.weight, tf.cast(value, member.weight.dtype), updating)

    _when(action != SKIP, work)
