"""Muon's directions: from our op on a CPU in float32, and otherwise from stock ops."""

import collections
import functools
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.native import library
from tf_optim._backends.native.backend import device_type
from tf_optim._backends.portable.work import Work
from tf_optim._base import compat, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules import muon, newton_schulz
from tf_optim._state import storage

_LEAST_SIDE_ALONE = 64
_LEAST_SIDE_FOR_16_BITS = 256
_LEAST_RATIO_FOR_GRAM_FORM = 1.5


class _Input(NamedTuple):
    """One variable's: the sum of the gradient and the old momentum, each times its weight."""

    row: int
    rule: muon.MatrixRule
    gradient: tf.Tensor
    momentum: tf.Tensor
    weights: tuple[Scalar, Scalar]
    dtype: tf.DType  # of the products
    span: int


def compute(works: Sequence[Work], is_native: bool) -> dict[int, tf.Tensor]:
    """The steps at learning rate 1, by row."""
    kind, c = device_type(works[0].batch.device), works[0].call.coefficients
    has_op = is_native and kind == "CPU" and not compat.in_xla()
    for_op, stacks = [], collections.defaultdict(list)
    for each in (_input_of(work, kind) for work in works):
        if has_op and each.dtype == tf.float32:
            for_op.append(each)
        else:
            shape = each.rule.matrices[1:]  # a CPU multiplies large matrices faster one by one
            stacks[
                shape, kind == "CPU" and min(shape) >= _LEAST_SIDE_ALONE and each.row + 1
            ].append(each)
    found = _by_op(for_op, c) if for_op else {}
    for stack in stacks.values():
        found |= _by_stock_ops(stack, c)
    return found


def _input_of(work: Work, kind: str) -> _Input:
    rule: muon.MatrixRule = work.spec.config.rule  # type: ignore[assignment]
    g, old = (
        work.clipped_by_value(work.unclipped()),
        storage.read_slot(work.var_state, muon.MOMENTUM),
    )
    if work.active is not None:
        old = tf.where(work.active, old, tf.zeros_like(old))
    of_gradient, of_momentum = rule.weights(work.call.coefficients)
    weights = of_gradient * work.own(work.call.settings.clip_scale), of_momentum
    short, long = sorted(rule.matrices[1:])
    dtype = work.dtype if rule.ns_dtype == "auto" else tf.as_dtype(rule.ns_dtype)
    is_large = short >= _LEAST_SIDE_FOR_16_BITS and dtype == tf.float32
    if rule.ns_dtype == "auto" and is_large and multiplies_bfloat16_faster(kind):
        dtype = tf.bfloat16
    # Other devices round the factors of a float32 product to fewer bits.
    is_exact = kind == "CPU" and dtype.size >= 4
    span = (
        newton_schulz.LONGEST_SPAN if is_exact and long > _LEAST_RATIO_FOR_GRAM_FORM * short else 1
    )
    return _Input(work.var_state.row, rule, g, old, weights, dtype, span)


def multiplies_bfloat16_faster(kind: str) -> bool:
    """On a CPU it takes AMX to beat the float32 op, which has half as much to multiply.

    Workers may have different processors, and must not drift apart.
    """
    if kind == "GPU":
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return min((gpu.get("compute_capability", (0,))[0] for gpu in gpus), default=0) >= 8
    return kind == "CPU" and _has_amx() and tf.distribute.get_strategy().cluster_resolver is None


@functools.cache
def _has_amx() -> bool:
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "amx_bf16" in info.read_text()


def _by_op(inputs: Sequence[_Input], c: muon.Coefficients) -> dict[int, tf.Tensor]:
    def table(rows: Sequence[Sequence[Scalar]], width: int) -> tf.Tensor:
        cells = [x for row in rows for x in row]
        values = (
            list(map(scalars.tensor, cells)) if any(map(tf.is_tensor, cells)) else np.array(cells)
        )
        return tf.cast(tf.reshape(values, [len(rows), width]), tf.float32)

    results = library.load().ops.tf_optim_orthogonalize(
        [each.gradient for each in inputs],
        [each.momentum for each in inputs],
        table([each.weights for each in inputs], 2),
        table(inputs[0].rule.rounds(c, tf.float32), 3),
        rows=[each.rule.matrices.rows for each in inputs],
        columns=[each.rule.matrices.columns for each in inputs],
        spans=[each.span for each in inputs],
        scales=[each.rule.scale for each in inputs],
    )
    return {each.row: result for each, result in zip(inputs, results, strict=True)}


def _by_stock_ops(stack: Sequence[_Input], c: muon.Coefficients) -> dict[int, tf.Tensor]:
    """Matrices of one shape share their products."""
    first = stack[0]

    def number(x: Scalar) -> tf.Tensor:
        return tf.cast(scalars.tensor(x), first.gradient.dtype)

    def summed(each: _Input) -> tf.Tensor:
        of_gradient, of_momentum = map(number, each.weights)
        x = of_gradient * each.gradient + of_momentum * each.momentum
        return tf.reshape(x, each.rule.matrices)

    rounds = [(number(a), number(b), number(c)) for a, b, c in first.rule.rounds(c, first.dtype)]
    x = tf.concat(list(map(summed, stack)), 0)
    x = x[0] if x.shape[0] == 1 else x
    x = newton_schulz.orthogonalised(x, rounds, first.span, first.dtype, first.rule.scale)
    parts = tf.split(
        tf.reshape(x, [-1]), np.array([e.momentum.shape.num_elements() for e in stack])
    )
    return {e.row: tf.reshape(part, e.momentum.shape) for e, part in zip(stack, parts, strict=True)}
