"""Norms, decay and pruning of blocks, in stock ops."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, replicas, views
from tf_optim._sparsity.blocks import Block, Blocks, read


def check_norm(norm: Any) -> str:
    return checks.choice("norm", norm.lower() if isinstance(norm, str) else norm, ("max", "l2"))


def _check_variable(name: str, value: Any) -> None:
    if not views.is_variable(value):
        raise ValueError(f"`{name}` must be a variable, as it is changed. Received: {type(value)}")


def _assign(variable: Any, value: tf.Tensor) -> None:
    """Inside `strategy.run` each replica writes its own copy."""
    variable = views.unwrap(variable)
    if replicas.in_replica():
        if replicas.is_bystander(variable):
            return
        variable = views.local(variable)
    variable.assign(tf.cast(value, variable.dtype))


def _scalar(name: str, value: Any, dtype: tf.DType, **bounds: float) -> tf.Tensor:
    value = checks.hyperparameter(name, value, **bounds)
    if checks.is_number(value):
        return tf.constant(value, dtype)
    return tf.cast(read(value() if callable(value) else value), dtype)


def _norms(blocks: Blocks, norm: str) -> tf.Tensor:
    if check_norm(norm) == "max":
        return blocks.reduce(tf.reduce_max, tf.abs)
    return tf.sqrt(blocks.reduce(tf.reduce_sum, tf.square))


def block_norms(weights: Any, norm: str = "max", *, block: Block = None) -> tf.Tensor:
    """Each block's norm, in the shape of the gate, as float32 (float64 for float64 weights).

    Args:
        weights: A variable or a tensor.
        norm: "max" for the largest magnitude, or "l2".
        block: (rows, columns), as in `Group(gate_block=...)`. None is for packed [blocks, b, b].

    Examples:
        >>> kernel = tf.constant([[3.0, 4.0, 0.0, 1.0]])
        >>> tf_optim.sparsity.block_norms(kernel, "l2", block=(1, 2)).numpy().tolist()
        [[5.0, 1.0]]
    """
    return _norms(Blocks(weights, block), norm)


def group_lasso_decay(
    variable: Any,
    gate: Any = None,
    rate: Any = 0.05,
    epsilon: float = 1e-12,
    *,
    block: Block = None,
) -> None:
    """Takes `rate` off each block's L2 norm, so that weak blocks reach exactly zero.

    Per block, `p *= 1 - min(1, rate / sqrt(sum(p**2) + epsilon))`. No learning rate is involved.

    Args:
        variable: The weights, which are changed in place.
        gate: Blocks whose entry is 0 do not change.
        rate: A number or a scalar tensor.
        epsilon: Keeps the quotient finite for a block of zeros.
        block: As for `block_norms`.

    Examples:
        >>> kernel = tf.Variable([[0.0, 4.0, 0.0, 1.0]])
        >>> tf_optim.sparsity.group_lasso_decay(kernel, rate=2.0, block=(1, 2))
        >>> kernel.numpy().tolist()
        [[0.0, 2.0, 0.0, 0.0]]
    """
    _check_variable("variable", variable)
    blocks = Blocks(variable, block)
    rate = _scalar("rate", rate, blocks.dtype, at_least=0)
    epsilon = checks.number("epsilon", epsilon, at_least=0)
    norms = tf.sqrt(blocks.reduce(tf.reduce_sum, tf.square) + epsilon)
    kept = tf.where(norms <= rate, tf.zeros_like(norms), 1 - rate / norms)
    decayed = tf.cast(blocks.weights, blocks.dtype) * blocks.spread(kept)
    decayed = tf.cast(decayed, blocks.weights.dtype)
    if gate is not None:
        gate = read(gate)
        blocks.check_gate(gate)
        decayed = tf.where(blocks.spread(tf.not_equal(gate, 0)), decayed, blocks.weights)
    _assign(variable, decayed)


def strongest(norms: tf.Tensor, sparsity: tf.Tensor) -> tf.Tensor:
    """Marks the `floor(blocks * (1 - sparsity) + 1/2)` largest norms. Ties go to the first."""
    flat = tf.reshape(norms, [-1])
    # NaN has no place in an order. Keeping its block open leaves the fault in sight.
    flat = tf.where(tf.math.is_nan(flat), tf.constant(np.inf, flat.dtype), flat)
    ranks = tf.argsort(tf.argsort(flat, direction="DESCENDING", stable=True))
    count = tf.floor(flat.shape[0] * (1 - sparsity) + 0.5)
    return tf.reshape(tf.cast(ranks, tf.float64) < count, norms.shape)


def prune(
    weights: Any,
    gate: Any,
    step: Any = 0,
    *,
    sparsity: Any = None,
    threshold: Any = None,
    norm: str = "max",
    frequency: int = 1,
    block: Block = None,
) -> None:
    """Rewrites the whole gate from the blocks' norms. A closed block can open again.

    The weights stay as they are, so this suits a layer that multiplies by its gate, such as
    `BlockSparseDense`. For ordinary layers use the `Pruning` callback, which also zeroes them.

    Args:
        weights: A variable or a tensor, such as the weights' moving average.
        gate: The variable that receives 1 for open and 0 for closed.
        step: Nothing happens unless this is a multiple of `frequency`.
        sparsity: The share of blocks to close, from the smallest norm up. Of equal blocks the
            first stays open, and so does one with a NaN. A negative value does nothing.
        threshold: Closes the blocks whose norm is below this. Give it or `sparsity`.
        norm: "max" or "l2".
        frequency: The steps from one pruning to the next. 0 turns pruning off.
        block: As for `block_norms`.

    Examples:
        >>> kernel, gate = tf.constant([[3.0, 4.0, 0.0, 1.0]]), tf.Variable([[1.0, 1.0]])
        >>> tf_optim.sparsity.prune(kernel, gate, sparsity=0.5, block=(1, 2))
        >>> gate.numpy().tolist()
        [[1.0, 0.0]]
    """
    if (sparsity is None) == (threshold is None):
        raise ValueError(
            "Give exactly one of `sparsity` and `threshold`. "
            f"Received: sparsity={sparsity!r}, threshold={threshold!r}"
        )
    _check_variable("gate", gate)
    blocks, norm = Blocks(weights, block), check_norm(norm)
    blocks.check_gate(gate)
    frequency = checks.integer("frequency", frequency, at_least=0)
    due = tf.equal(_scalar("step", step, tf.float64) % max(frequency, 1), 0)
    if sparsity is None:
        threshold = _scalar("threshold", threshold, blocks.dtype)
    else:
        sparsity = _scalar("sparsity", sparsity, tf.float64, at_most=1)
        due &= sparsity >= 0

    def rewritten() -> tf.Tensor:
        norms = _norms(blocks, norm)
        opened = ~(norms < threshold) if sparsity is None else strongest(norms, sparsity)
        return tf.cast(opened, gate.dtype)

    if frequency:
        _assign(gate, tf.cond(due, rewritten, lambda: read(gate)))
