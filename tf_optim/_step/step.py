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
from tf_optim._backends import hooks as hooks_backend
from tf_optim._backends.call import ACCUMULATE, SKIP, UPDATE, Call, Settings, SparseRows
from tf_optim._backends.hooks import Hooks
from tf_optim._base import compat, replicas, scalars
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._rules.base import Observation, Tensors
from tf_optim._spec.options import Options
from tf_optim._state.state import GRAD_NORM, ITERATIONS, MICRO_STEP, SKIPPED_STEPS
from tf_optim._step import clipping, local_sums, preparation, second_stage
from tf_optim._step.buckets import Bucket
from tf_optim._step.inherited import Running
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.turn import Clock, Turn
from tf_optim._step.watch import Watch, Writes


class Shared(NamedTuple):
    """What the buckets of a step have in common."""

    options: Options
    counters: Mapping[str, tf.Variable]  # this replica's
    tuners: Mapping[int, Mapping[str, tf.Variable]]  # by recipe
    guarded: bool  # whether a gradient that is not finite skips the step
    scaling: LossScaling | None
    divisor: float  # a fixed loss scale that is still to be divided out
    hooks: Hooks | None
    running: Running
    read: Callable[[str, tf.Tensor], Scalar]  # one of `options`, after so many updates
    watch: Watch | None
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
        Clock.read(shared.counters[ITERATIONS]),
        list(zip(buckets, gradients, strict=True)),
    )
    turns = [Turn(b, clock, shared.read, own) for b, own in pairs if not b.takes_gradient]
    turns = [t for t in turns if t.takes_part or t.rule.carried or shared.options.use_ema]
    for turn in turns:
        preparation.prepare(turn)
    with np.errstate(all="ignore"):
        settings, enabled = _conditioning(shared, clock)

    measured = _measure(turns, settings, enabled, shared)
    with np.errstate(all="ignore"):  # what is not finite is dealt with, as in a tensor
        known = {turn: scalars.read(sums) for turn, sums in measured.items()}
        decision = _decide(turns, known, settings, enabled, shared)
    with tf.control_dependencies(list(measured.values())):
        sums = _apply(dict(zip(turns, decision.calls, strict=True)), shared)

    # Nothing else changes unless the backends succeeded.
    with tf.control_dependencies(sums):
        for turn, call in zip(turns, decision.calls, strict=True):
            second_stage.finish(turn.bucket.batch, turn.gradients, call, turn.all_given)
        for bucket, own in pairs:
            for member, gradient in (
                zip(bucket.members, own, strict=True) if bucket.takes_gradient else ()
            ):
                if gradient is not None or shared.flushing:
                    second_stage.take_gradient(member, gradient, decision.action)
        applied = dict(
            zip((t for t in turns if t.takes_part), map(scalars.read, sums), strict=True)
        )
        _record(turns, decision, applied, known, shared)


def _conditioning(shared: Shared, clock: Clock) -> tuple[Settings, Any]:
    """The settings that measuring needs, and whether there is any reason to go on."""
    options, iterations = shared.options, clock.iterations
    if shared.flushing:
        taken = scalars.read(shared.counters[MICRO_STEP])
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
        settings = settings._replace(micro_steps=scalars.read(shared.counters[MICRO_STEP]) + 1)
    return settings, both(True, scalars.unequal(norm_scale, 0))


def _clips(shared: Shared) -> bool:
    return shared.hooks is None or not shared.hooks.clips


def _norm_limit(shared: Shared) -> float:
    options = shared.options
    return (options.bound("clipnorm") or options.bound("global_clipnorm")) * _clips(shared)


def _measure(
    turns: list[Turn], settings: Settings, enabled: Any, shared: Shared
) -> dict[Turn, tf.Tensor]:
    def measure() -> dict[Turn, tf.Tensor]:
        return {
            turn: _on_device(
                turn, "measure", Call(clipping.own(turn, settings), (), turn.live, turn.staged)
            )
            for turn in _to_measure(turns, shared)
        }

    def updates(measured: dict[Turn, tf.Tensor]) -> Any:
        sums = list(measured.values())
        accepted, _ = _accept(sums, _total(sums), enabled, shared)
        return both(accepted, _is_closing(settings, shared))

    if shared.options.sums_locally and replicas.count() > 1:
        return local_sums.measured(turns, settings, shared.guarded, measure, updates)
    return measure()


def _to_measure(turns: list[Turn], shared: Shared) -> list[Turn]:
    active = [turn for turn in turns if turn.takes_part]
    if shared.guarded or _norm_limit(shared) or any(map(clipping.needs_norm, active)):
        return active
    # A gradient that turns out wrong must fail before any other bucket is written.
    return [turn for turn in active if len(active) > 1 and any(map(_may_fail, turn.gradients))]


def _may_fail(gradient: Any) -> bool:
    if gradient is None or isinstance(gradient, SparseRows):
        return gradient is not None
    return not tf.executing_eagerly() and not gradient.shape.is_fully_defined()


def _on_device(turn: Turn, method: str, call: Call) -> tf.Tensor:
    with tf.device(turn.bucket.batch.device):
        return getattr(turn.bucket.runner()[1], method)(turn.gradients, call)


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
    turns: list[Turn],
    measured: dict[Turn, tf.Tensor],
    settings: Settings,
    enabled: Any,
    shared: Shared,
) -> _Decision:
    options, limit = shared.options, _norm_limit(shared)
    total: Scalar = _total(list(measured.values())) if shared.guarded or limit else None
    accepted, finite = _accept(list(measured.values()), total, enabled, shared)

    if limit and options.clipnorm:
        clip_scales = {turn: clipping.scale_to(limit, sums) for turn, sums in measured.items()}
    else:
        clip_scales = dict.fromkeys(measured, clipping.scale_to(limit, total) if limit else 1.0)
    clip_scales |= clipping.own_scales(measured)
    for recipe, tuner in shared.tuners.items():
        _tune([t for t in turns if t.bucket.terms.recipe == recipe], tuner, measured, clip_scales)

    closing = _is_closing(settings, shared)
    action = select(accepted, select(closing, UPDATE, ACCUMULATE), SKIP)
    settings = settings._replace(action=action)
    made = [
        turn.call(clipping.own(turn, settings)._replace(clip_scale=clip_scales.get(turn, 1.0)))
        for turn in turns
    ]
    return _Decision(accepted, closing, finite, action, made)


def _tune(
    turns: list[Turn],
    tuner: Mapping[str, tf.Variable],
    measured: dict[Turn, tf.Tensor],
    clip_scales: dict[Turn, Scalar],
) -> None:
    """Gives the turns of one self-tuning recipe its new estimates."""
    if not turns:
        return
    recipe, active = turns[0].recipe, [turn for turn in turns if turn in measured]
    sums, scales, size = (
        [tf.zeros([0, calls.SUM_COUNT], tf.float64)],
        [tf.zeros([0], tf.float64)],
        0.0,
    )
    for turn in active:
        live = turn.live if turn.live is True else turn.live[:, None]
        sums.append(scalars.tensor(select(live, measured[turn], 0.0)))
        scales.append(tf.broadcast_to(scalars.tensor(clip_scales[turn]), [turn.bucket.batch.size]))
        size += scalars.total(select(turn.live, turn.bucket.sizes, 0.0))
    table, scale = (
        parts[1] if len(parts) == 2 else tf.concat(parts, 0) for parts in (sums, scales)
    )
    seen = Observation(table[:, calls.CLIPPED_SQUARES], scale, table[:, calls.RULE_SUMS :], size)
    tuned = recipe.rule.tune(read_tuner(recipe, tuner), seen)
    for turn in turns:
        turn.tuned = tuned


def read_tuner(recipe: Any, tuner: Mapping[str, tf.Variable]) -> Tensors:
    stored = {name: tf.convert_to_tensor(variable) for name, variable in tuner.items()}
    return recipe.rule.started(stored, recipe.first_rate)


def _apply(made: dict[Turn, Call], shared: Shared) -> list[tf.Tensor]:
    made = {turn: call for turn, call in made.items() if turn.takes_part}
    if shared.hooks is None or not made:
        return [_on_device(turn, "apply", call) for turn, call in made.items()]
    with shared.running.during(made) as works:
        parts = [
            hooks_backend.Part(
                turn.bucket.batch,
                turn.gradients,
                call,
                shared.running.apply_rule if turn.bucket.terms.recipe else None,
            )
            for turn, call in made.items()
        ]
        return hooks_backend.apply(parts, shared.hooks, works)


def _record(
    turns: list[Turn],
    decision: _Decision,
    applied: dict[Turn, Scalar],
    measured: dict[Turn, Scalar],
    shared: Shared,
) -> None:
    counters, sums = shared.counters, list(applied.values())
    has_run = tf.executing_eagerly() or _has_run(sums)  # a compiled caller may share any trace
    accepted = both(decision.accepted, has_run)
    updated = both(accepted, decision.closing)
    writes = [
        pair for turn in turns for pair in turn.entries_after(has_run, accepted, decision.closing)
    ]

    amounts: list[tuple[tf.Variable, Any]] = []

    def add(name: str, condition: Any) -> None:
        if condition is not False:
            amount = 1 if condition is True else tf.cast(condition, counters[name].dtype)
            amounts.append((counters[name], amount))

    add(ITERATIONS, updated)
    skipped = False if decision.accepted is True or shared.flushing else scalars.negated(accepted)
    add(SKIPPED_STEPS, skipped)
    if shared.options.micro_steps > 1:
        taken = scalars.read(counters[MICRO_STEP]) + select(accepted, 1.0, 0.0)
        writes.append((counters[MICRO_STEP], select(updated, 0.0, taken)))
    norm = _total(sums)[calls.SQUARES] ** 0.5
    writes += scalars.write_if(updated, counters[GRAD_NORM], norm)
    writes += _watched(applied | measured, norm, updated, skipped, shared)
    for recipe, tuner in shared.tuners.items():
        tuned = next((turn.tuned for turn in turns if turn.bucket.terms.recipe == recipe), {})
        for name in tuner.keys() & tuned.keys():
            writes += scalars.write_if(updated, tuner[name], tuned[name])
    dynamic = shared.scaling and shared.scaling.dynamic
    if dynamic and not replicas.is_bystander(dynamic.scale):
        writes += dynamic.after(scalars.tensor(decision.finite, tf.bool))
    values = _condensed(amounts + writes, turns if shared.hooks is None else [])
    for (variable, _), amount in zip(amounts, values, strict=False):
        variable.assign_add(amount, read_value=False)
    for (variable, _), value in zip(writes, values[len(amounts) :], strict=True):
        scalars.assign(variable, value)
    if shared.watch is not None and _may_skip(shared):
        shared.watch.listen()


def _may_skip(shared: Shared) -> bool:
    return not shared.flushing and (shared.guarded or shared.options.norm_scale is not None)


def _watched(
    sums: dict[Turn, Scalar], norm: Scalar, updated: Any, skipped: Any, shared: Shared
) -> Writes:
    watch, seen = shared.watch, {turn.bucket: (table, turn.live) for turn, table in sums.items()}
    if watch is None:
        return []
    # A micro-step need not measure anything.
    due = shared.options.micro_steps == 1 or scalars.either(updated, skipped)
    writes = watch.after_norms(seen, due) + watch.after_update(norm, updated)
    return writes + watch.after_verdict(seen, skipped) if _may_skip(shared) else writes


def _condensed(pairs: list[tuple[tf.Variable, Scalar]], turns: list[Turn]) -> list[Scalar]:
    """The values in their variables' dtypes, from as few ops as the first backend can manage."""
    values = [tf.cast(x, v.dtype) if isinstance(x, tf.Tensor) else x for v, x in pairs]
    if not turns or tf.executing_eagerly():
        return values
    with tf.device(turns[0].bucket.batch.device):
        return turns[0].bucket.runner()[1].condensed(values)
