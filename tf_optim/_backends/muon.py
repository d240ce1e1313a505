"""Muon's update, as matrix products between two calls of any backend.

The first call is momentum at rate 0: it conditions, accumulates and clips the gradient, and writes
the momentum. The second is plain descent along the orthogonalised direction, with the decay and
the average.
"""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import SKIP, UPDATE, Backend, Batch, Call, Gradient, Runner, Settings
from tf_optim._backends.portable import backend as portable
from tf_optim._backends.portable.work import Work
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.options import Options
from tf_optim._rules import muon, sgd
from tf_optim._state import storage
from tf_optim._state.spec import AVERAGE
from tf_optim._state.variable import VariableState

_DESCENT = sgd.SGDRule(momentum=0.0, nesterov=False, rate_in_velocity=True)
_ByRow = dict[int, tf.Tensor]


def prepare(backend: Backend, batch: Batch) -> Runner:
    if isinstance(batch.rule, muon.MatrixRule):
        return MatrixRunner(backend, batch)
    return backend.prepare(batch)


def _for_momentum(var_state: VariableState) -> VariableState:
    spec = dataclasses.replace(var_state.spec, average_dtype=None, qspecs={})
    arrays = {name: array for name, array in var_state.arrays.items() if name != AVERAGE}
    return dataclasses.replace(var_state, spec=spec, arrays=arrays)


def _for_descent(var_state: VariableState) -> VariableState:
    changes = {"accumulates": False, "skip_zero_rows": False, "qspecs": {}}
    spec = dataclasses.replace(var_state.spec, kernel=_DESCENT.kernel(()), **changes)  # type: ignore[arg-type]
    arrays = {name: array for name, array in var_state.arrays.items() if name == AVERAGE}
    return dataclasses.replace(var_state, spec=spec, arrays=arrays)


class MatrixRunner:
    def __init__(self, backend: Backend, batch: Batch) -> None:
        self._batch = batch
        self._momentum = backend.prepare(
            batch._replace(var_states=[*map(_for_momentum, batch.var_states)])
        )
        var_states, options = (
            [*map(_for_descent, batch.var_states)],
            Options(seed=batch.options.seed),
        )
        self._descent = backend.prepare(
            Batch(var_states, batch.size, _DESCENT, options, batch.device)
        )

    def measure(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        return self._momentum.measure(gradients, call)

    def fuse(self, values: Sequence[Scalar]) -> list[Scalar]:
        return self._momentum.fuse(values)

    def apply(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        settings, c = call.settings, call.coefficients
        if not isinstance(settings.action, tf.Tensor) and settings.action != UPDATE:
            unused = sgd.HeavyBall(0.0, 0.0, 0.0, 0.0)
            return self._momentum.apply(gradients, call._replace(coefficients=unused))
        with tf.control_dependencies(portable.check_inputs(self._batch, gradients)):
            directions, row_masks = self._directions(gradients, call)
        standing = call._replace(
            settings=settings._replace(learning_rate=0.0, weight_decay=0.0),
            coefficients=sgd.HeavyBall(c.momentum, 1.0, 0.0, 0.0),
        )
        # Until they are done, the directions hold the old momentum, which a write would copy.
        with tf.control_dependencies([*directions.values(), *row_masks.values()]):
            sums = self._momentum.apply(gradients, standing)
        with tf.control_dependencies([sums]):
            given = [directions.get(var_state.row) for var_state in self._batch.var_states]
            descent = self._descent_call(gradients, call)._replace(row_masks=row_masks)
            moved = self._descent.apply(given, descent)
        with tf.control_dependencies([moved]):
            return tf.identity(sums)

    def _descent_call(self, gradients: Sequence[Gradient], call: Call) -> Call:
        given = call.settings
        learning_rate = scalars.select(call.live, given.learning_rate, 0.0)
        settings = Settings(
            action=scalars.select(scalars.equal(given.action, UPDATE), UPDATE, SKIP),
            step=given.step,
            learning_rate=learning_rate,
            weight_decay=given.weight_decay,
            average_weight=given.average_weight,
            overwrite=given.overwrite,
            streams=given.streams,
        )
        pairs = zip(self._batch.var_states, gradients, strict=True)
        missing = {var_state.row for var_state, gradient in pairs if gradient is None}
        return call._replace(
            settings=settings,
            coefficients=sgd.Plain(call.coefficients.learning_rate),
            live=True,
            post_updated=call.post_updated | missing,
        )

    def _directions(self, gradients: Sequence[Gradient], call: Call) -> tuple[_ByRow, _ByRow]:
        """The directions, and lazy variables' listed rows. A micro-step skips the products."""
        batch, action = self._batch, call.settings.action
        entries = portable.entries(batch, gradients)
        lazy = [var_state for var_state, _ in entries if var_state.spec.lazy]

        def computed() -> tuple[_ByRow, _ByRow]:
            works = {entry[0].row: Work(*entry, batch, call) for entry in entries}
            masks = {v.row: _row_mask(works[v.row]) for v in lazy}
            return _orthogonalised(list(works.values())), masks

        def unused() -> tuple[_ByRow, _ByRow]:
            zeros = {v.row: tf.zeros(v.spec.shape, v.spec.compute_dtype) for v, _ in entries}
            return zeros, {v.row: tf.zeros(v.spec.shape[:1], tf.uint8) for v in lazy}

        if isinstance(action, tf.Tensor) and batch.options.micro_steps > 1:
            return tf.cond(tf.equal(action, UPDATE), computed, unused)
        return computed()


def _orthogonalised(works: Sequence[Work]) -> dict[int, tf.Tensor]:
    """Matrices of one shape, or of its transpose, share their products."""
    stacks = collections.defaultdict(list)
    for work in works:
        stacks[tuple(sorted(work.spec.config.rule.matrices[1:]))].append(work)  # type: ignore[attr-defined]
    found = {}
    for stack in stacks.values():
        first, rules = stack[0], [work.spec.config.rule for work in stack]
        rule: muon.MatrixRule = rules[0]  # type: ignore[assignment]
        c = first.call.coefficients._make(map(first.value, first.call.coefficients))
        shapes = [each.matrices for each in rules]  # type: ignore[attr-defined]
        wide = [_widened(_direction(w, c), shape) for w, shape in zip(stack, shapes, strict=True)]
        results = rule.orthogonalised(c, tf.concat(wide, 0))
        parts = tf.split(results, np.array([shape.copies for shape in shapes]))
        for work, shape, part in zip(stack, shapes, parts, strict=True):
            found[work.var_state.row] = _restored(part, shape, work)
    return found


def _direction(work: Work, c: muon.Coefficients) -> tf.Tensor:
    rule: muon.MatrixRule = work.spec.config.rule  # type: ignore[assignment]
    g = work.scaled(work.clipped_by_value(work.unclipped()), work.call.settings.clip_scale)
    d = rule.direction(c, g, storage.read_slot(work.var_state, muon.MOMENTUM))
    return d if work.active is None else tf.where(work.active, d, tf.zeros_like(d))


def _widened(x: tf.Tensor, shape: muon.Matrices) -> tf.Tensor:
    x = tf.reshape(x, shape)
    return tf.linalg.matrix_transpose(x) if shape.rows > shape.columns else x


def _restored(x: tf.Tensor, shape: muon.Matrices, work: Work) -> tf.Tensor:
    x = tf.linalg.matrix_transpose(x) if shape.rows > shape.columns else x
    return tf.reshape(x, work.spec.shape)


def _row_mask(work: Work) -> tf.Tensor:
    listed = tf.ones(work.spec.shape[:1], tf.bool) if work.live is None else work.live
    return tf.cast(listed, tf.uint8)
