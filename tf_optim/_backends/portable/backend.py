"""The two calls of a step, in stock ops."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.call import ACCUMULATE, SUM_COUNT, UPDATE, Batch, Call, Gradient, SparseRows
from tf_optim._backends.portable import fused_adam
from tf_optim._backends.portable.work import RowWork, Work
from tf_optim._base import compat, scalars
from tf_optim._rules import adafactor
from tf_optim._rules.base import COLUMN_MOMENT, ROW_MOMENT, Reductions, SquaresRule, Tensors, Tuner
from tf_optim._state import storage
from tf_optim._state.spec import AVERAGE, GRADIENT_SUM, MARKS
from tf_optim._state.variable import VariableState


class PortableBackend:
    name = "portable"

    def prepare(self, batch: Batch) -> "PortableRunner":
        return PortableRunner(batch)


class PortableRunner:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def measure(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        with tf.control_dependencies(check_inputs(self._batch, gradients)):
            works = _works(self._batch, gradients, call)
            return table(works, [_measure(work) for work in works])

    def apply(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        batch = self._batch

        def update() -> list[tf.Tensor]:
            works = _works(batch, gradients, call)
            unclipped = [work.unclipped() for work in works]
            totals = _reported_squares(works, unclipped)
            pairs = list(zip(works, map(Work.clipped, works, unclipped), strict=True))
            if _runs_op_by_op_on_cpu(batch):
                pairs = fused_adam.update_some(pairs)
            for work, g in pairs:
                _update(work, g)
            for work in works:
                finish_update(work)
            return [table(works, totals[:, None])]

        with tf.control_dependencies(check_inputs(batch, gradients)):
            return act([batch], call, update, lambda: accumulate(batch, gradients, call))[0]

    def fuse(self, values: Sequence[Any]) -> list[Any]:
        return list(values)


def act(
    batches: Sequence[Batch],
    call: Call,
    update: Callable[[], list[tf.Tensor]],
    micro_step: Callable[[], None],
) -> list[tf.Tensor]:
    """Takes the branch of the call's action, and returns each batch's sums."""
    action = call.settings.action

    def no_update() -> list[tf.Tensor]:
        if batches[0].options.micro_steps > 1:
            scalars.when(scalars.equal(action, ACCUMULATE), micro_step)
        return [tf.zeros([batch.size, SUM_COUNT], tf.float64) for batch in batches]

    if not isinstance(action, tf.Tensor):
        return update() if action == UPDATE else no_update()
    return tf.nest.flatten(tf.cond(scalars.equal(action, UPDATE), update, no_update))


def entries(batch: Batch, gradients: Sequence[Gradient]) -> list[tuple[VariableState, Gradient]]:
    """The variables that may take part."""
    pairs = zip(batch.var_states, gradients, strict=True)
    return [(var_state, g) for var_state, g in pairs if g is not None or var_state.spec.accumulates]


def check_inputs(batch: Batch, gradients: Sequence[Gradient]) -> list[tf.Operation]:
    """Assertions that must pass before any variable is written."""
    checks = []
    for var_state, gradient in zip(batch.var_states, gradients, strict=True):
        if gradient is None:
            continue
        spec = var_state.spec
        values: tf.Tensor = gradient
        shape, known = list(spec.shape), True
        if isinstance(gradient, SparseRows):
            values, rows = gradient.values, spec.shape[0]
            good = (gradient.ids >= 0) & (gradient.ids < rows)
            message = f"Variable '{spec.path}': a row id is out of range [0, {rows}). The ids:"
            checks.append(tf.debugging.Assert(tf.reduce_all(good), [message, gradient.ids]))
            shape, known = (
                [tf.size(gradient.ids), *shape[1:]],
                gradient.ids.shape.is_fully_defined(),
            )
        if not (known and values.shape.is_fully_defined()):
            message = f"Variable '{spec.path}': its gradient has the wrong shape."
            wanted = tf.convert_to_tensor(shape, tf.int32)
            checks.append(tf.debugging.assert_equal(tf.shape(values), wanted, message))
    return [check for check in checks if check is not None]


def _works(batch: Batch, gradients: Sequence[Gradient], call: Call) -> list[Work]:
    return [
        (RowWork if RowWork.suits(var_state, gradient) else Work)(var_state, gradient, batch, call)
        for var_state, gradient in entries(batch, gradients)
    ]


def table(works: Sequence[Work], rows: Sequence[list[tf.Tensor]] | tf.Tensor) -> tf.Tensor:
    values = tf.convert_to_tensor(rows)
    values = tf.pad(values, [[0, 0], [0, SUM_COUNT - values.shape[1]]])
    indices = [[work.var_state.row] for work in works]
    return tf.scatter_nd(indices, values, [works[0].batch.size, SUM_COUNT])


def squares(work: Work, g: tf.Tensor) -> tf.Tensor:
    return work.total(tf.square(tf.cast(g, tf.float64)))


def _runs_op_by_op_on_cpu(batch: Batch) -> bool:
    """There a branch is cheap, and a temporary array is not. An export may run anywhere."""
    return "CPU" in batch.device and not compat.in_xla() and not compat.in_export()


def _reported_squares(works: Sequence[Work], gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """No decision depends on these, so a CPU makes float64 copies only after an overflow."""

    def exact() -> tf.Tensor:
        return tf.stack(list(map(squares, works, gradients)))

    if not _runs_op_by_op_on_cpu(works[0].batch):
        return exact()
    halves = [tf.nn.l2_loss(work.counted(g)) for work, g in zip(works, gradients, strict=True)]
    quick = 2 * tf.cast(tf.stack(halves), tf.float64)
    return tf.cond(tf.reduce_all(tf.math.is_finite(quick)), lambda: quick, exact)


def _measure(work: Work) -> list[tf.Tensor]:
    rule = work.batch.rule
    overflowed = storage.both(~tf.math.is_finite(work.raw), work.open)
    g = work.unclipped()
    total = squares(work, g)
    clipped = work.clipped_by_value(g)
    clipped_total = total if clipped is g else squares(work, clipped)
    sums = [total, tf.cast(tf.reduce_any(overflowed), tf.float64), clipped_total]
    if isinstance(rule, Tuner):
        sums += map(work.total, rule.terms([], clipped, work.read_weights(), work.read_slots()))
    return sums


def accumulate(batch: Batch, gradients: Sequence[Gradient], call: Call) -> None:
    for var_state, gradient in zip(batch.var_states, gradients, strict=True):
        if gradient is None:
            continue
        work, arrays = Work(var_state, gradient, batch, call), var_state.arrays
        listed = storage.both(work.open, work.by_row(work.listed))
        storage.write(arrays[GRADIENT_SUM], work.accumulated(), listed)
        if MARKS in arrays:
            storage.write(arrays[MARKS], tf.ones_like(arrays[MARKS]), work.listed)


def _update(work: Work, g: tf.Tensor) -> None:
    rule, settings, arrays = work.batch.rule, work.call.settings, work.var_state.arrays
    c = work.call.coefficients._make(map(work.value, work.call.coefficients))
    if hasattr(c, "skips_unlisted_rows"):
        is_listed = True if work.row_mask is None else work.by_row(work.row_mask)
        zero = tf.zeros_like(c.skips_unlisted_rows)
        c = c._replace(skips_unlisted_rows=tf.where(is_listed, zero, c.skips_unlisted_rows))
    if work.spec.kernel.axes:
        moments = [arrays[ROW_MOMENT], arrays[COLUMN_MOMENT]]
        old = map(tf.convert_to_tensor, moments)
        g, *new = adafactor.factor(c, g, work.spec.kernel.axes, *old)
        for variable, value in zip(moments, new, strict=True):
            storage.write(variable, value, work.present)

    p, slots = work.read_weights(), work.read_slots()
    decay = work.decay()
    if isinstance(rule, Reductions):
        sums = [tf.cast(work.total(term), work.dtype) for term in rule.terms(c, g, p, slots)]
        c = rule.prepare(c, sums, decay)
    if not scalars.is_zero(work.own(settings.weight_decay)):
        p -= p * decay
    p = _step_by_rows(work, c, g, p, slots) if work.spec.rowwise else rule.step(c, g, p, slots)
    work.write(p, slots)


def _step_by_rows(work: Work, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
    rule, names = work.batch.rule, [slot.name for slot in work.spec.kernel.slots if slot.by_row]
    assert isinstance(rule, SquaresRule)
    # In float32, the sum could overflow where the mean does not.
    axes = list(range(1, len(work.spec.shape)))
    square = tf.reduce_mean(tf.square(tf.cast(g, tf.float64)), axes, keepdims=True)
    slots |= {name: work.by_row(slots[name]) for name in names}
    p = rule.step_with(c, g, tf.cast(square, g.dtype), p, slots)
    slots |= {name: tf.reshape(slots[name], [-1]) for name in names}
    return p


def finish_update(work: Work) -> None:
    """Clears the accumulator, and advances the average unless `post_update` will."""
    var_state, arrays = work.var_state, work.var_state.arrays
    for name in arrays.keys() & {GRADIENT_SUM, MARKS}:
        storage.write(arrays[name], tf.zeros(arrays[name].shape, arrays[name].dtype), None)
    if (
        AVERAGE in arrays
        and work.gradient is not None
        and var_state.row not in work.call.post_updated
    ):
        work.advance_average(tf.convert_to_tensor(var_state.weight))
