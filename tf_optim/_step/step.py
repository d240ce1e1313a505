"""One step on one replica: measure all buckets, decide once, apply each.

The decisions are made here and in `bucket_step.py`, in stock ops, for every backend. A backend only
passes over memory. docs/options.md describes the result.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends import call as calls
from tf_optim._backends import choice
from tf_optim._backends.call import ACCUMULATE, SKIP, UPDATE, Call, Settings, SparseRows
from tf_optim._base import replicas, scalars, views
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._config.options import Options
from tf_optim._config.resolver import GroupResolver
from tf_optim._rules.base import Observation, Tuner
from tf_optim._state import counters
from tf_optim._state.spec import ACCUMULATED
from tf_optim._state.state import GRAD_NORM, ITERATIONS, MICRO_STEP, SKIPPED_STEPS, OptimizerState
from tf_optim._state.stats import Writes
from tf_optim._step import averaging, clipping, listed_rows, local_accumulation, post_update
from tf_optim._step.bucket_step import BucketStep, Sums, read_tuner
from tf_optim._step.gradients import BucketGradients
from tf_optim._step.inputs import StepInputs


class _Decision(NamedTuple):
    accepted: Any  # whether the gradients are taken in
    closing: Any  # whether they complete an update
    finite: Any  # whether the raw gradients were, if a dynamic loss scale needs to know

    @property
    def action(self) -> Scalar:
        return select(self.accepted, select(self.closing, UPDATE, ACCUMULATE), SKIP)


def run(
    state: OptimizerState,
    resolver: GroupResolver,
    gradients: Sequence[BucketGradients],
    inputs: StepInputs,
) -> None:
    """`gradients` has an entry for each bucket, already summed over the replicas."""
    options, iterations = resolver.options[0], scalars.read(state.shared[ITERATIONS])
    pairs = [(bucket.local(), own) for bucket, own in zip(state.buckets, gradients, strict=True)]
    every = [BucketStep(b, iterations, inputs, own) for b, own in pairs if not b.takes_gradient]
    steps = [step for step in every if step.any_passed]
    prepared = [each for step in steps for each in averaging.prepare(step)]

    settings, enabled = _conditioning(state, options, inputs)
    closing = (
        options.micro_steps == 1 or inputs.flush or settings.micro_steps >= options.micro_steps
    )
    measured = _measure(steps, options, inputs, settings, enabled, closing)
    decision = _decide(measured, enabled, inputs, closing)
    clip_scales = _clip_scales(measured, options, inputs)
    _tune(state, steps, measured, clip_scales)
    settings = settings._replace(action=decision.action)
    made = {
        step: step.call(
            clipping.with_own_clipvalue(step, settings)._replace(
                clip_scale=clip_scales.get(step, 1.0)
            )
        )
        for step in steps
    }
    with tf.control_dependencies([*prepared, *measured.values()]):
        applied = _apply({step: call for step, call in made.items() if step.has_work}, inputs)

    # Nothing else changes unless the backends succeeded.
    with tf.control_dependencies(list(applied.values())):
        for step, call in made.items():
            post_update.finish(step, call)
        for bucket, own in pairs:
            if bucket.takes_gradient:
                post_update.take_gradients(bucket, own.values, settings.action, inputs.flush)
        if options.micro_steps > 1:
            for step in every:
                _finish_micro_step(step, decision)
        _record(state, options, inputs, every, decision, applied, measured)


def may_skip(options: Options, inputs: StepInputs) -> bool:
    return not inputs.flush and (inputs.skip_nonfinite or options.norm_scale is not None)


def _conditioning(
    state: OptimizerState, options: Options, inputs: StepInputs
) -> tuple[Settings, Any]:
    """The settings that measuring needs, and whether there is any reason to go on."""
    settings = Settings(clip_value=_bound("clipvalue", options, inputs))
    done = scalars.read(state.shared[MICRO_STEP]) if options.micro_steps > 1 else 0.0
    if inputs.flush:
        return settings._replace(micro_steps=scalars.maximum(done, 1.0)), done > 0
    norm_scale = 1.0
    if options.norm_scale is not None:
        norm_scale = inputs.read((0, "norm_scale"), options.norm_scale)
    grad_scale = inputs.read((0, "grad_scale"), options.grad_scale)
    settings = settings._replace(
        gradient_scale=grad_scale * norm_scale / inputs.loss_scaling.divisor,
        saturate=options.bound("saturate"),
        micro_steps=done + 1,
    )
    return settings, scalars.unequal(norm_scale, 0)


def _bound(name: str, options: Options, inputs: StepInputs) -> float:
    """A clipping option, or 0 if a subclass clips in the step's place."""
    return 0.0 if inputs.python_step and inputs.python_step.clips else options.bound(name)


def _measure(
    steps: list[BucketStep],
    options: Options,
    inputs: StepInputs,
    settings: Settings,
    enabled: Any,
    closing: Any,
) -> Sums:
    chosen = working = [step for step in steps if step.has_work]
    clips = _bound("clipnorm", options, inputs) or _bound("global_clipnorm", options, inputs)
    if not (inputs.skip_nonfinite or clips or any(map(clipping.needs_norm, working))):
        # A gradient that turns out wrong must fail before any other bucket is written.
        chosen = [s for s in working if len(working) > 1 and any(map(_may_fail, s.gradients))]

    def measure() -> Sums:
        return {
            step: step.measure(step.plain_call(clipping.with_own_clipvalue(step, settings)))
            for step in chosen
        }

    def updates(measured: Sums) -> Any:
        return both(_decide(measured, enabled, inputs, closing).accepted, closing)

    if options.sums_locally and replicas.count() > 1:
        return local_accumulation.measured(steps, settings, inputs.skip_nonfinite, measure, updates)
    return measure()


def _may_fail(gradient: Any) -> bool:
    if gradient is None or isinstance(gradient, SparseRows):
        return gradient is not None
    return not tf.executing_eagerly() and not gradient.shape.is_fully_defined()


def _total(sums: Sums) -> Scalar:
    totals = [scalars.total(each) for each in sums.values()] or [np.zeros(calls.SUM_COUNT)]
    return functools.reduce(operator.add, totals)


def _decide(measured: Sums, enabled: Any, inputs: StepInputs, closing: Any) -> _Decision:
    if not inputs.skip_nonfinite:
        return _Decision(enabled, closing, None)
    total, scaling = _total(measured), inputs.loss_scaling
    accepted = both(enabled, scalars.is_finite(total[calls.SQUARES]))
    if not scaling.detects_overflow:
        return _Decision(accepted, closing, None)
    finite = scalars.equal(total[calls.OVERFLOWS], 0)
    finite = both(finite, True if scaling.finite is None else scaling.finite)
    return _Decision(both(accepted, finite), closing, finite)


def _clip_scales(measured: Sums, options: Options, inputs: StepInputs) -> dict[BucketStep, Scalar]:
    scales = {}
    if limit := _bound("clipnorm", options, inputs):
        scales = {step: clipping.scale_to(limit, sums) for step, sums in measured.items()}
    elif limit := _bound("global_clipnorm", options, inputs):
        scales = dict.fromkeys(measured, clipping.scale_to(limit, _total(measured)))
    return scales | clipping.own_scales(measured)


def _tune(
    state: OptimizerState,
    steps: list[BucketStep],
    measured: Sums,
    clip_scales: Mapping[BucketStep, Scalar],
) -> None:
    """Gives the buckets of each self-tuning optimizer its new estimates."""
    for index, config in {step.config.optimizer_index: step.config for step in steps}.items():
        if not isinstance(config.rule, Tuner):
            continue
        own = [step for step in steps if step.config.optimizer_index == index]
        tables, scales, size = [], [], 0.0
        for step in filter(measured.__contains__, own):
            live = step.live if step.live is True else step.live[:, None]
            tables.append(select(live, measured[step], 0.0))
            scale = scalars.tensor(clip_scales.get(step, 1.0))
            scales.append(tf.broadcast_to(scale, [step.bucket.size]))
            size += scalars.total(select(step.live, step.bucket.sizes, 0.0))
        table = tf.concat(tables or [np.zeros([0, calls.SUM_COUNT])], 0)
        scale = tf.concat(scales or [np.zeros(0)], 0)
        seen = Observation(
            table[:, calls.CLIPPED_SQUARES], scale, table[:, calls.RULE_SUMS :], size
        )
        before = read_tuner(state, index, config.rule, config.optimizer.initial_lr)
        tuned = config.rule.tune(before, seen)
        for step in own:
            step.tuned = tuned


def _apply(made: Mapping[BucketStep, Call], inputs: StepInputs) -> Sums:
    if inputs.python_step is not None and made:
        return dict(zip(made, inputs.python_step.apply(made), strict=True))
    return {step: step.apply(call) for step, call in made.items()}


def _finish_micro_step(step: BucketStep, decision: _Decision) -> None:
    """Records the listed rows, and drops what a variable had accumulated before it was frozen."""
    var_states = step.bucket.var_states
    listed_rows.record(var_states, step.gradients, decision.accepted, decision.closing)
    if step.passed is True:
        return

    def drop() -> None:
        for row in np.flatnonzero(~step.passed):
            arrays = var_states[row].arrays
            for name in arrays.keys() & ACCUMULATED:
                arrays[name].assign(tf.zeros(*var_states[row].spec.arrays[name]), read_value=False)

    leftovers = scalars.total(select(step.passed, 0.0, step.bucket.read(counters.MARKS)))
    with tf.device(step.bucket.device):
        scalars.when(both(decision.accepted, leftovers > 0), drop)


def _record(
    state: OptimizerState,
    options: Options,
    inputs: StepInputs,
    steps: list[BucketStep],
    decision: _Decision,
    applied: Sums,
    measured: Sums,
) -> None:
    """Writes every scalar that the step changes."""
    names = ITERATIONS, MICRO_STEP, SKIPPED_STEPS, GRAD_NORM
    shared = {name: views.local(state.shared[name]) for name in names}
    accepted, updated = decision.accepted, both(decision.accepted, decision.closing)
    skipped = False if inputs.flush else scalars.negated(accepted)
    increments = [
        (shared[name], 1 if condition is True else tf.cast(condition, tf.int64))
        for name, condition in ((ITERATIONS, updated), (SKIPPED_STEPS, skipped))
        if condition is not False
    ]
    norm = _total(applied)[calls.SQUARES] ** 0.5
    writes = scalars.write_if(updated, shared[GRAD_NORM], norm)
    if options.micro_steps > 1:
        done = scalars.read(shared[MICRO_STEP]) + select(accepted, 1.0, 0.0)
        writes.append((shared[MICRO_STEP], select(updated, 0.0, done)))
    for step in steps:
        after = step.counters_after(accepted, decision.closing)
        writes += [(step.bucket.counters.variables[name], x) for name, x in after.items()]
    for index, tuned in {s.config.optimizer_index: s.tuned for s in steps if s.tuned}.items():
        for name, variable in state.tuner(index).items():
            if name in tuned:
                writes += scalars.write_if(updated, views.local(variable), tuned[name])
    writes += _stats_after(state, options, inputs, applied | measured, norm, updated, skipped)
    dynamic = inputs.loss_scaling.dynamic
    if dynamic and not replicas.is_bystander(dynamic.scale):
        writes += dynamic.after(scalars.tensor(decision.finite, tf.bool))

    values = [
        tf.cast(x, v.dtype) if isinstance(x, tf.Tensor) else x for v, x in increments + writes
    ]
    if applied and inputs.python_step is None and not inputs.is_whole_function:
        bucket = next(iter(applied)).bucket
        with tf.device(bucket.device):
            values = choice.runner_of(bucket).fuse(values)
    for (variable, _), amount in zip(increments, values, strict=False):
        variable.assign_add(amount, read_value=False)
    for (variable, _), value in zip(writes, values[len(increments) :], strict=True):
        scalars.assign(variable, value)


def _stats_after(
    state: OptimizerState,
    options: Options,
    inputs: StepInputs,
    sums: Sums,
    norm: Scalar,
    updated: Any,
    skipped: Any,
) -> Writes:
    if state.stats is None:
        return []
    tables = {step.bucket.counters.number: (table, step.live) for step, table in sums.items()}
    squares = {k: (table[:, calls.SQUARES], live) for k, (table, live) in tables.items()}
    # A micro-step need not measure anything.
    due = options.micro_steps == 1 or scalars.either(updated, skipped)
    writes = state.stats.after_norms(squares, due) + state.stats.after_update(norm, updated)
    if may_skip(options, inputs):
        nonfinite = {
            k: select(scalars.is_finite(squares[k][0]), table[:, calls.OVERFLOWS], 1.0)
            for k, (table, _) in tables.items()
        }
        writes += state.stats.after_skip_test(nonfinite, skipped)
    return writes


def apply_rule_alone(
    state: OptimizerState, inputs: StepInputs, gradient: Any, variable: Any, decays: bool
) -> tf.Tensor:
    """Only the rule, on one variable, for somebody else's wrapper that runs the step itself."""
    known = state.of(variable)
    step, row = BucketStep.upcoming(state, known.counters.number, inputs), known.row
    call, vectors = step.call(Settings()), step.bucket.counters.variables
    if not decays:
        call = call._replace(settings=call.settings._replace(weight_decay=0.0))
    vectors[counters.FIRST_STEPS].scatter_min(tf.IndexedSlices([step.iterations], [row]))
    sums = step.apply_rule(step.bucket.var_states[row], gradient, call, None)
    with tf.control_dependencies([sums]):
        for name, values in step.carried_after(True).items():
            own = scalars.tensor(values)[row : row + 1]
            vectors[name].scatter_update(tf.IndexedSlices(own, [row]))
    return sums
