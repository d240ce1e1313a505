"""Weights seen as blocks, cut as the optimizer cuts them for its gates."""

from typing import Any

import tensorflow as tf

from tf_optim._base import views
from tf_optim._config import grouping
from tf_optim._state.geometry import geometry_of

Block = tuple[int, int] | None


def read(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(views.unwrap(value))


class Blocks:
    """A reading of some weights. Without `block` they are packed, one block per first index."""

    def __init__(self, weights: Any, block: Block) -> None:
        self.weights = read(weights)
        if not self.weights.dtype.is_floating or not self.weights.shape.is_fully_defined():
            raise ValueError(
                "The weights must be floats of a fixed shape. Received: "
                f"{self.weights.dtype.name} of shape {self.weights.shape}"
            )
        shape = tuple(self.weights.shape)
        if block is not None:
            block = grouping.check_block("block", block)
        if 0 in shape or (len(shape) != 3 if block is None else len(shape) < 2):
            raise ValueError(
                "The weights must be packed as [blocks, b, b], or have rank 2 or more and come "
                f"with `block=(rows, columns)`. Received: shape {list(shape)}, block={block!r}"
            )
        self._geometry = geometry_of(shape, block, by_rows=True)
        self.gate_shape = self._geometry.gate_shape if block else shape[:1]
        self.dtype = tf.float64 if self.weights.dtype == tf.float64 else tf.float32

    def check_gate(self, gate: Any) -> None:
        if tuple(gate.shape) != self.gate_shape:
            raise ValueError(
                f"These blocks need a gate of shape {list(self.gate_shape)}. Received one of shape "
                f"{list(gate.shape)}. `block` must be the variable's `gate_block`."
            )

    def reduce(self, reduction: Any, elementwise: Any) -> tf.Tensor:
        """One value per block. Ragged edges are padded with zeros."""
        rows, cols, run, block_rows = self._geometry
        down, across = self._geometry.gate_shape
        block_rows = min(block_rows, rows)
        matrix = elementwise(tf.cast(tf.reshape(self.weights, [rows, cols]), self.dtype))
        padded = tf.pad(matrix, [[0, down * block_rows - rows], [0, across * run - cols]])
        reduced = reduction(tf.reshape(padded, [down, block_rows, across, run]), [1, 3])
        return tf.reshape(reduced, self.gate_shape)

    def spread(self, per_block: tf.Tensor) -> tf.Tensor:
        """Gives each weight the value of its block."""
        rows, cols, run, block_rows = self._geometry
        grid = tf.reshape(per_block, self._geometry.gate_shape)
        grid = tf.gather(grid, tf.range(cols, dtype=tf.int64) // run, axis=1)
        grid = tf.gather(grid, tf.range(rows, dtype=tf.int64) // block_rows)
        return tf.reshape(grid, self.weights.shape)
