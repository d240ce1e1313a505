"""The order of one step, on one replica: measure all, decide once, apply each.

The decisions are made here and in `turn.py`, in scalar ops, for every backend. A backend only
passes over memory. docs/step.md describes the result.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends import call as calls
from tf_optim._backends import python_rule as hooks_backend
from tf_optim._backends.call import ACCUMULATE, SKIP, UPDATE, Call, Settings, SparseRows
from tf_optim._backends.python_rule import Hooks
from tf_optim._base import compat, replicas, scalars
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._config.options import Options
from tf_optim._rules.base import Observation, Tensors
from tf_optim._state.state import GRAD_NORM, ITERATIONS, MICRO_STEP, SKIPPED_STEPS
from tf_optim._step import accumulation, clipping, post_update, preparation
from tf_optim._step.bucket_step import BucketStep, Clock
from tf_optim._step.buckets import Bucket
from tf_optim._step.inherited import Running
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.stats import GradientStats, Writes


class Shared(NamedTuple):
    """What the buckets of a step have in common."""

    options: Options
    scalar_state: Mapping[str, tf.Variable]  # this replica's
    tuners: Mapping[int, Mapping[str, tf.Variable]]  # by recipe
    guarded: bool  # whether a gradient that is not finite skips the step
    scaling: LossScaling | None
    divisor: float  # a fixed loss scale that is still to be divided out
    hooks: Hooks | None
    running: Running
    read: Callable[[str, tf.Tensor], Scalar]  # one of `options`, after so many updates
    stats: GradientStats | None
    flushing: bool  # the call brings no gradients, and closes the micro-steps so far


class _Decision(NamedTuple):
    accepted: Any
    closing: Any
    finite: Any  # of the raw gradients, if a dynamic scale needs it
    action: Scalar
    calls: list[Call]  # one for each turn


def run(buckets: Sequence[Bucket], gradients: Sequence[Sequence[Any]], shared: Shared) -> None:
    """`gradients` has a list for each bucket. They are what `Engine.summed` returns."""
    clock, pairs = (
        Clock.read(shared.scalar_state[ITERATIONS]),
        list(zip(buckets, gradients, strict=True)),
    )
    bucket_steps = [
        BucketStep(b, clock, shared.read, own) for b, own in pairs if not b.takes_gradient
    ]
    bucket_steps = [
        t for t in bucket_steps if t.takes_part or t.rule.carried or shared.options.use_ema
    ]
    for bucket_step in bucket_steps:
        preparation.prepare(bucket_step)
    with np.errstate(all="ignore"):
        settings, enabled = _conditioning(shared, clock)

    measured = _measure(bucket_steps, settings, enabled, shared)
    with np.errstate(all="ignore"):  # what is not finite is dealt with, as in a tensor
        known = {bucket_step: scalars.read(sums) for bucket_step, sums in measured.items()}
        decision = _decide(bucket_steps, known, settings, enabled, shared)
    with tf.control_dependencies(list(measured.values())):
        sums = _apply(dict(zip(bucket_steps, decision.calls, strict=True)), shared)

    # Nothing else changes unless the backends succeeded.
    with tf.control_dependencies(sums):
        for bucket_step, call in zip(bucket_steps, decision.calls, strict=True):
            post_update.finish(
                bucket_step.bucket.batch, bucket_step.gradients, call, bucket_step.all_given
            )
        for bucket, own in pairs:
            for var_state, gradient in (
                zip(bucket.var_states, own, strict=True) if bucket.takes_gradient else ()
            ):
                if gradient is not None or shared.flushing:
                    post_update.take_gradient(var_state, gradient, decision.action)
        applied = dict(
            zip((t for t in bucket_steps if t.takes_part), map(scalars.read, sums), strict=True)
        )
        _record(bucket_steps, decision, applied, known, shared)


def _conditioning(shared: Shared, clock: Clock) -> tuple[Settings, Any]:
    """The settings that measuring needs, and whether there is any reason to go on."""
    options, iterations = shared.options, clock.iterations
    if shared.flushing:
        taken = scalars.read(shared.scalar_state[MICRO_STEP])
        settings = Settings(
            clip_value=options.bound("clipvalue") * _clips(shared),
            micro_steps=scalars.maximum(taken, 1.0),
        )
        return settings, both(True, taken > 0)
    norm_scale = 1.0 if options.norm_scale is None else shared.read("norm_scale", iterations)
    divisor = shared.divisor * (shared.scaling.divisor if shared.scaling else 1.0)
    settings = Settings(
        gradient_scale=shared.read("grad_scale", iterations) * norm_scale / divisor,
        saturate=options.bound("saturate"),
        clip_value=options.bound("clipvalue") * _clips(shared),
    )
    if options.micro_steps > 1:
        settings = settings._replace(micro_steps=scalars.read(shared.scalar_state[MICRO_STEP]) + 1)
    return settings, both(True, scalars.unequal(norm_scale, 0))


def _clips(shared: Shared) -> bool:
    return shared.hooks is None or not shared.hooks.clips


def _norm_limit(shared: Shared) -> float:
    options = shared.options
    return (options.bound("clipnorm") or options.bound("global_clipnorm")) * _clips(shared)


def _measure(
    bucket_steps: list[BucketStep], settings: Settings, enabled: Any, shared: Shared
) -> dict[BucketStep, tf.Tensor]:
    def measure() -> dict[BucketStep, tf.Tensor]:
        return {
            bucket_step: _on_device(
                bucket_step,
                "measure",
                Call(
                    clipping.own(bucket_step, settings),
                    (),
                    bucket_step.live,
                    bucket_step.post_updated,
                ),
            )
            for bucket_step in _to_measure(bucket_steps, shared)
        }

    def updates(measured: dict[BucketStep, tf.Tensor]) -> Any:
        sums = list(measured.values())
        accepted, _ = _accept(sums, _total(sums), enabled, shared)
        return both(accepted, _is_closing(settings, shared))

    if shared.options.sums_locally and replicas.count() > 1:
        return accumulation.measured(bucket_steps, settings, shared.guarded, measure, updates)
    return measure()


def _to_measure(bucket_steps: list[BucketStep], shared: Shared) -> list[BucketStep]:
    active = [bucket_step for bucket_step in bucket_steps if bucket_step.takes_part]
    if shared.guarded or _norm_limit(shared) or any(map(clipping.needs_norm, active)):
        return active
    # A gradient that turns out wrong must fail before any other bucket is written.
    return [
        bucket_step
        for bucket_step in active
        if len(active) > 1 and any(map(_may_fail, bucket_step.gradients))
    ]


def _may_fail(gradient: Any) -> bool:
    if gradient is None or isinstance(gradient, SparseRows):
        return gradient is not None
    return not tf.executing_eagerly() and not gradient.shape.is_fully_defined()


def _on_device(bucket_step: BucketStep, method: str, call: Call) -> tf.Tensor:
    with tf.device(bucket_step.bucket.batch.device):
        return getattr(bucket_step.bucket.runner()[1], method)(bucket_step.gradients, call)


def _total(sums: Sequence[tf.Tensor]) -> Scalar:
    totals = [scalars.total(each) for each in sums] or [np.zeros(calls.SUM_COUNT)]
    return functools.reduce(lambda first, second: first + second, totals)


def _has_run(sums: Sequence[tf.Tensor]) -> Any:
    """XLA orders by data alone, and would otherwise go on after a call that fails."""
    return ~(_total(sums)[calls.SQUARES] < 0) if sums else True


def _accept(sums: list[tf.Tensor], total: Scalar, enabled: Any, shared: Shared) -> tuple[Any, Any]:
    """Whether the gradients are taken in, and whether they were finite if a loss scale asks."""
    accepted, finite, scaling = enabled, None, shared.scaling
    if shared.guarded:
        accepted = both(accepted, scalars.is_finite(total[calls.SQUARES]))
    elif compat.in_xla():
        accepted = both(accepted, _has_run(sums))
    if scaling is not None and (scaling.dynamic or scaling.finite is not None):
        finite = both(
            scalars.equal(total[calls.OVERFLOWS], 0),
            True if scaling.finite is None else scaling.finite,
        )
        accepted = both(accepted, finite)
    return accepted, finite


def _is_closing(settings: Settings, shared: Shared) -> Any:
    count = shared.options.micro_steps
    return count == 1 or shared.flushing or both(True, settings.micro_steps >= count)


def _decide(
    bucket_steps: list[BucketStep],
    measured: dict[BucketStep, tf.Tensor],
    settings: Settings,
    enabled: Any,
    shared: Shared,
) -> _Decision:
    options, limit = shared.options, _norm_limit(shared)
    total: Scalar = _total(list(measured.values())) if shared.guarded or limit else None
    accepted, finite = _accept(list(measured.values()), total, enabled, shared)

    if limit and options.clipnorm:
        clip_scales = {
            bucket_step: clipping.scale_to(limit, sums) for bucket_step, sums in measured.items()
        }
    else:
        clip_scales = dict.fromkeys(measured, clipping.scale_to(limit, total) if limit else 1.0)
    clip_scales |= clipping.own_scales(measured)
    for recipe, tuner in shared.tuners.items():
        _tune(
            [t for t in bucket_steps if t.bucket.config.recipe == recipe],
            tuner,
            measured,
            clip_scales,
        )

    closing = _is_closing(settings, shared)
    action = select(accepted, select(closing, UPDATE, ACCUMULATE), SKIP)
    settings = settings._replace(action=action)
    made = [
        bucket_step.call(
            clipping.own(bucket_step, settings)._replace(
                clip_scale=clip_scales.get(bucket_step, 1.0)
            )
        )
        for bucket_step in bucket_steps
    ]
    return _Decision(accepted, closing, finite, action, made)


def _tune(
    bucket_steps: list[BucketStep],
    tuner: Mapping[str, tf.Variable],
    measured: dict[BucketStep, tf.Tensor],
    clip_scales: dict[BucketStep, Scalar],
) -> None:
    """Gives the turns of one self-tuning recipe its new estimates."""
    if not bucket_steps:
        return
    recipe, active = (
        bucket_steps[0].recipe,
        [bucket_step for bucket_step in bucket_steps if bucket_step in measured],
    )
    sums, scales, size = (
        [tf.zeros([0, calls.SUM_COUNT], tf.float64)],
        [tf.zeros([0], tf.float64)],
        0.0,
    )
    for bucket_step in active:
        live = bucket_step.live if bucket_step.live is True else bucket_step.live[:, None]
        sums.append(scalars.tensor(select(live, measured[bucket_step], 0.0)))
        scales.append(
            tf.broadcast_to(
                scalars.tensor(clip_scales[bucket_step]), [bucket_step.bucket.batch.size]
            )
        )
        size += scalars.total(select(bucket_step.live, bucket_step.bucket.sizes, 0.0))
    table, scale = (
        parts[1] if len(parts) == 2 else tf.concat(parts, 0) for parts in (sums, scales)
    )
    seen = Observation(table[:, calls.CLIPPED_SQUARES], scale, table[:, calls.RULE_SUMS :], size)
    tuned = recipe.rule.tune(read_tuner(recipe, tuner), seen)
    for bucket_step in bucket_steps:
        bucket_step.tuned = tuned


def read_tuner(recipe: Any, tuner: Mapping[str, tf.Variable]) -> Tensors:
    stored = {name: tf.convert_to_tensor(variable) for name, variable in tuner.items()}
    return recipe.rule.started(stored, recipe.initial_lr)


def _apply(made: dict[BucketStep, Call], shared: Shared) -> list[tf.Tensor]:
    made = {bucket_step: call for bucket_step, call in made.items() if bucket_step.takes_part}
    if shared.hooks is None or not made:
        return [_on_device(bucket_step, "apply", call) for bucket_step, call in made.items()]
    with shared.running.during(made) as works:
        parts = [
            hooks_backend.Part(
                bucket_step.bucket.batch,
                bucket_step.gradients,
                call,
                shared.running.apply_rule if bucket_step.bucket.config.recipe else None,
            )
            for bucket_step, call in made.items()
        ]
        return hooks_backend.apply(parts, shared.hooks, works)


def _record(
    bucket_steps: list[BucketStep],
    decision: _Decision,
    applied: dict[BucketStep, Scalar],
    measured: dict[BucketStep, Scalar],
    shared: Shared,
) -> None:
    scalar_state, sums = shared.scalar_state, list(applied.values())
    has_run = tf.executing_eagerly() or _has_run(sums)  # a compiled caller may share any trace
    accepted = both(decision.accepted, has_run)
    updated = both(accepted, decision.closing)
    writes = [
        pair
        for bucket_step in bucket_steps
        for pair in bucket_step.entries_after(has_run, accepted, decision.closing)
    ]

    amounts: list[tuple[tf.Variable, Any]] = []

    def add(name: str, condition: Any) -> None:
        if condition is not False:
            amount = 1 if condition is True else tf.cast(condition, scalar_state[name].dtype)
            amounts.append((scalar_state[name], amount))

    add(ITERATIONS, updated)
    skipped = False if decision.accepted is True or shared.flushing else scalars.negated(accepted)
    add(SKIPPED_STEPS, skipped)
    if shared.options.micro_steps > 1:
        taken = scalars.read(scalar_state[MICRO_STEP]) + select(accepted, 1.0, 0.0)
        writes.append((scalar_state[MICRO_STEP], select(updated, 0.0, taken)))
    norm = _total(sums)[calls.SQUARES] ** 0.5
    writes += scalars.write_if(updated, scalar_state[GRAD_NORM], norm)
    writes += _watched(applied | measured, norm, updated, skipped, shared)
    for recipe, tuner in shared.tuners.items():
        tuned = next(
            (
                bucket_step.tuned
                for bucket_step in bucket_steps
                if bucket_step.bucket.config.recipe == recipe
            ),
            {},
        )
        for name in tuner.keys() & tuned.keys():
            writes += scalars.write_if(updated, tuner[name], tuned[name])
    dynamic = shared.scaling and shared.scaling.dynamic
    if dynamic and not replicas.is_bystander(dynamic.scale):
        writes += dynamic.after(scalars.tensor(decision.finite, tf.bool))
    values = _condensed(amounts + writes, bucket_steps if shared.hooks is None else [])
    for (variable, _), amount in zip(amounts, values, strict=False):
        variable.assign_add(amount, read_value=False)
    for (variable, _), value in zip(writes, values[len(amounts) :], strict=True):
        scalars.assign(variable, value)
    if shared.stats is not None and _may_skip(shared):
        shared.stats.listen()


def _may_skip(shared: Shared) -> bool:
    return not shared.flushing and (shared.guarded or shared.options.norm_scale is not None)


def _watched(
    sums: dict[BucketStep, Scalar], norm: Scalar, updated: Any, skipped: Any, shared: Shared
) -> Writes:
    stats, seen = (
        shared.stats,
        {bucket_step.bucket: (table, bucket_step.live) for bucket_step, table in sums.items()},
    )
    if stats is None:
        return []
    # A micro-step need not measure anything.
    due = shared.options.micro_steps == 1 or scalars.either(updated, skipped)
    writes = stats.after_norms(seen, due) + stats.after_update(norm, updated)
    return writes + stats.after_verdict(seen, skipped) if _may_skip(shared) else writes


def _condensed(
    pairs: list[tuple[tf.Variable, Scalar]], bucket_steps: list[BucketStep]
) -> list[Scalar]:
    """The values in their variables' dtypes, from as few ops as the first backend can manage."""
    values = [tf.cast(x, v.dtype) if isinstance(x, tf.Tensor) else x for v, x in pairs]
    if not bucket_steps or tf.executing_eagerly():
        return values
    with tf.device(bucket_steps[0].bucket.batch.device):
        return bucket_steps[0].bucket.runner()[1].fuse(values)
