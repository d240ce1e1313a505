"""The two calls of a step, in stock ops."""

from collections.abc import Sequence

import tensorflow as tf

from tf_optim._backends.call import ACCUMULATE, SUM_COUNT, UPDATE, Call, Item, SparseRows
from tf_optim._backends.portable.work import RowWork, Work
from tf_optim._base import scalars
from tf_optim._rules import adafactor
from tf_optim._state import storage
from tf_optim._state.layout import COLUMN_MOMENT, GRADIENT_SUM, MARKS, ROW_MOMENT


class PortableBackend:
    name = "portable"

    def measure(self, items: list[Item], call: Call) -> tf.Tensor:
        with tf.control_dependencies(_check_inputs(items)):
            return _table(items, [_measure(_work(item, call)) for item in items], call)

    def apply(self, items: list[Item], call: Call) -> tf.Tensor:
        def update() -> tf.Tensor:
            return _table(items, [[_update(_work(item, call), item)] for item in items], call)

        def nothing() -> tf.Tensor:
            return tf.zeros([call.variable_count, SUM_COUNT], tf.float64)

        def accumulate() -> tf.Tensor:
            for item in items:
                _accumulate(_work(item, call))
            return nothing()

        def no_update() -> tf.Tensor:
            if call.options.micro_steps == 1:
                return nothing()
            return tf.cond(action == ACCUMULATE, accumulate, nothing)

        action = call.settings.action
        with tf.control_dependencies(_check_inputs(items)):
            if not isinstance(action, tf.Tensor):
                return update() if action == UPDATE else nothing()
            return tf.cond(action == UPDATE, update, no_update)


def _check_inputs(items: list[Item]) -> list[tf.Operation]:
    """Assertions that must pass before any variable is written."""
    checks = []
    for member, gradient, _ in items:
        layout = member.layout
        values: tf.Tensor = gradient
        shape, known = list(layout.shape), True
        if isinstance(gradient, SparseRows):
            values, rows = gradient.values, layout.shape[0]
            good = (gradient.ids >= 0) & (gradient.ids < rows)
            message = f"Variable '{layout.path}': a row id is out of range [0, {rows}). The ids:"
            checks.append(tf.debugging.Assert(tf.reduce_all(good), [message, gradient.ids]))
            shape, known = (
                [tf.size(gradient.ids), *shape[1:]],
                gradient.ids.shape.is_fully_defined(),
            )
        if not (known and values.shape.is_fully_defined()):
            message = f"Variable '{layout.path}': its gradient has the wrong shape."
            wanted = tf.convert_to_tensor(shape, tf.int32)
            checks.append(tf.debugging.assert_equal(tf.shape(values), wanted, message))
    return [check for check in checks if check is not None]


def _work(item: Item, call: Call) -> Work:
    kind = RowWork if RowWork.suits(item.member, item.gradient) else Work
    return kind(item.member, item.gradient, call)


def _table(items: list[Item], rows: Sequence[list[tf.Tensor]], call: Call) -> tf.Tensor:
    values = tf.pad(tf.stack(rows), [[0, 0], [0, SUM_COUNT - len(rows[0])]])
    indices = [[item.member.layout.index] for item in items]
    return tf.scatter_nd(indices, values, [call.variable_count, SUM_COUNT])


def _squares(work: Work, g: tf.Tensor) -> tf.Tensor:
    return work.total(tf.square(tf.cast(g, tf.float64)))


def _measure(work: Work) -> list[tf.Tensor]:
    rule = work.call.rule
    overflowed = storage.both(~tf.math.is_finite(work.raw), work.open)
    g = work.unclipped()
    squares = _squares(work, g)
    clipped = work.clipped_by_value(g)
    clipped_squares = squares if clipped is g else _squares(work, clipped)
    sums = [squares, tf.cast(tf.reduce_any(overflowed), tf.float64), clipped_squares]
    if rule.sums_pass == "measure":
        sums += map(work.total, rule.terms([], clipped, work.read_weights(), work.read_slots()))
    return sums


def _accumulate(work: Work) -> None:
    arrays = work.member.arrays
    listed = storage.both(work.open, work.by_row(work.listed))
    storage.write(arrays[GRADIENT_SUM], work.accumulated(), listed)
    if MARKS in arrays:
        storage.write(arrays[MARKS], tf.ones_like(arrays[MARKS]), work.listed)


def _update(work: Work, item: Item) -> tf.Tensor:
    """Returns the gradient's sum of squares before clipping."""
    rule, settings, arrays = work.call.rule, work.call.settings, work.member.arrays
    g = work.unclipped()
    squares = _squares(work, g)
    g = work.scaled(work.clipped_by_value(g), settings.clip_scale)
    c: Sequence[tf.Tensor] = [work.value(value) for value in work.call.coefficients]
    if work.layout.kernel.axes:
        moments = [arrays[ROW_MOMENT], arrays[COLUMN_MOMENT]]
        old = map(tf.convert_to_tensor, moments)
        g, *new = adafactor.factor(c, g, work.layout.kernel.axes, *old)
        for variable, value in zip(moments, new, strict=True):
            storage.write(variable, value, None)

    p, slots = work.read_weights(), work.read_slots()
    weight_decay = work.own(settings.weight_decay)
    decay = work.value(work.own(settings.rate) * weight_decay)
    if rule.sums_pass == "statistics":
        sums = [tf.cast(work.total(term), work.dtype) for term in rule.terms(c, g, p, slots)]
        c = rule.prepare(c, sums, decay)
    if not scalars.is_zero(weight_decay):
        p -= p * decay
    work.write(rule.step(c, g, p, slots), slots)

    for name in arrays.keys() & {GRADIENT_SUM, MARKS}:
        storage.write(arrays[name], tf.zeros(arrays[name].shape, arrays[name].dtype), None)
    if item.averaged:
        work.advance_average(tf.convert_to_tensor(work.member.weight))
    return squares
