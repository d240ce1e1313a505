"""Muon's update, as matrix products between two calls of any backend.

The first call is momentum at learning rate 0: it conditions, accumulates and clips the gradient,
and writes the momentum. The second is plain descent along the orthogonalised direction, with the
decay and the average.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_optim._backends import descent, directions
from tf_optim._backends.call import SKIP, UPDATE, Backend, Batch, Call, Gradient, Runner, Settings
from tf_optim._backends.portable import backend as portable
from tf_optim._backends.portable.work import Work
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules import muon, sgd
from tf_optim._state.spec import AVERAGE
from tf_optim._state.variable import VariableState

_ByRow = dict[int, tf.Tensor]


def prepare(backend: Backend, batch: Batch) -> Runner:
    if isinstance(batch.rule, muon.MatrixRule):
        return MatrixRunner(backend, batch)
    return backend.prepare(batch)


def _for_momentum(var_state: VariableState) -> VariableState:
    spec = dataclasses.replace(var_state.spec, average_dtype=None, qspecs={})
    arrays = {name: array for name, array in var_state.arrays.items() if name != AVERAGE}
    return dataclasses.replace(var_state, spec=spec, arrays=arrays)


class MatrixRunner:
    def __init__(self, backend: Backend, batch: Batch) -> None:
        self._batch, self._is_native = batch, backend.name == "native"
        self._momentum = backend.prepare(
            batch._replace(var_states=[*map(_for_momentum, batch.var_states)])
        )
        self._descent = backend.prepare(descent.batch_for(batch))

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
            steps, row_masks = self._directions(gradients, call)
        standing = call._replace(
            settings=settings._replace(learning_rate=0.0, weight_decay=0.0),
            coefficients=sgd.HeavyBall(c.momentum, 1.0, 0.0, 0.0),
        )
        # Until they are done, the directions hold the old momentum, which a write would copy.
        with tf.control_dependencies([*steps.values(), *row_masks.values()]):
            sums = self._momentum.apply(gradients, standing)
        with tf.control_dependencies([sums]):
            given = [steps.get(var_state.row) for var_state in self._batch.var_states]
            second = self._descent_call(gradients, call)._replace(row_masks=row_masks)
            moved = self._descent.apply(given, second)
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
            return directions.compute(list(works.values()), self._is_native), masks

        def unused() -> tuple[_ByRow, _ByRow]:
            zeros = {v.row: tf.zeros(v.spec.shape, v.spec.compute_dtype) for v, _ in entries}
            return zeros, {v.row: tf.zeros(v.spec.shape[:1], tf.uint8) for v in lazy}

        if isinstance(action, tf.Tensor) and batch.options.micro_steps > 1:
            return tf.cond(tf.equal(action, UPDATE), computed, unused)
        return computed()


def _row_mask(work: Work) -> tf.Tensor:
    listed = tf.ones(work.spec.shape[:1], tf.bool) if work.live is None else work.live
    return tf.cast(listed, tf.uint8)
