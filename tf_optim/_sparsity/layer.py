"""A dense layer that stores and multiplies only some blocks of its kernel."""

import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_optim._base import checks
from tf_optim._sparsity.blocks import read

DOC = """A dense layer whose kernel has only the blocks that `layout` marks.

`kernel` is [blocks, block_size, block_size], in the row-major order of the layout's ones. `gate`
is float32 [blocks] and starts at 1. It multiplies each block, and an optimizer with `gated=True`
skips the blocks where it is 0. The layer uses stock ops only. Its temporaries have
`batch * blocks * block_size` elements, and a gated-off block costs as much as any other.

Args:
    layout: A matrix of 0 and 1, of shape [inputs / block_size, outputs / block_size].
    block_size: The side of a block.
    activation: As for `Dense`.
    use_bias: As for `Dense`.
    kernel_initializer: Is given the packed shape. None is Glorot uniform, for the mean number of
        connections that a unit has in this layout.
    bias_initializer: As for `Dense`.
    kernel_regularizer: As for `Dense`.
    bias_regularizer: As for `Dense`.
    **kwargs: As for any layer.

Examples:
    >>> layer = tf_optim.sparsity.BlockSparseDense(np.tri(2), block_size=4)
    >>> tuple(layer(x).shape), tuple(layer.kernel.shape)
    ((64, 8), (3, 4, 4))

References:
    - Gray, Radford and Kingma 2017, GPU Kernels for Block-Sparse Weights.
"""


class BlockSparseDense:
    _keras: ClassVar[Any]
    _no_autocast: ClassVar[dict[str, bool]]  # `add_weight`'s argument differs
    add_weight: Any

    def __init__(
        self,
        layout: Any,
        block_size: int = 32,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        keras = self._keras
        self.layout = _check_layout(layout)
        self.block_size = checks.integer("block_size", block_size, at_least=1)
        self.units = self.layout.shape[1] * self.block_size
        self.activation = keras.activations.get(activation)
        self.use_bias = checks.flag("use_bias", use_bias)
        if kernel_initializer is None:
            connections = self.layout.sum() * self.block_size
            limit = math.sqrt(6 / sum(connections / extent for extent in self.layout.shape))
            kernel_initializer = keras.initializers.RandomUniform(-limit, limit)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        size, count = self.block_size, int(self.layout.sum())
        width = self.layout.shape[0] * size
        if len(input_shape) < 2 or input_shape[-1] != width:
            raise ValueError(
                f"A layout with {self.layout.shape[0]} rows and block_size={size} needs inputs of "
                f"shape [batch, ..., {width}]. Received: {list(input_shape)}"
            )
        self.input_spec = self._keras.layers.InputSpec(min_ndim=2, axes={-1: width})
        self.kernel = self.add_weight(
            name="kernel",
            shape=(count, size, size),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.units,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
            )
        self.gate = self.add_weight(
            name="gate",
            shape=(count,),
            initializer="ones",
            dtype="float32",
            trainable=False,
            **self._no_autocast,
        )
        self.kernel.gate = self.gate
        self.built = True

    def _gated_blocks(self) -> tf.Tensor:
        kernel = read(self.kernel)
        return kernel * tf.cast(read(self.gate), kernel.dtype)[:, None, None]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        blocks, (rows, columns) = self._gated_blocks(), np.nonzero(self.layout)
        pieces = tf.reshape(inputs, [-1, self.layout.shape[0], self.block_size])
        pieces = tf.gather(tf.cast(pieces, blocks.dtype), rows, axis=1)
        products = tf.einsum("nki,kio->kno", pieces, blocks)
        # Sums of many blocks need more than 16 bits.
        wide = tf.cast(products, tf.float64 if blocks.dtype == tf.float64 else tf.float32)
        sums = tf.math.unsorted_segment_sum(wide, columns, self.layout.shape[1])
        outputs = tf.transpose(tf.cast(sums, blocks.dtype), [1, 0, 2])
        outputs = tf.reshape(outputs, tf.concat([tf.shape(inputs)[:-1], [self.units]], 0))
        outputs.set_shape([*inputs.shape[:-1], self.units])
        if self.use_bias:
            outputs += read(self.bias)
        return self.activation(outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    def dense_kernel(self) -> tf.Tensor:
        """The [inputs, outputs] kernel of the `Dense` layer that computes the same."""
        size = self.block_size
        shape = [*self.layout.shape, size, size]
        grid = tf.scatter_nd(np.argwhere(self.layout), self._gated_blocks(), shape)
        return tf.reshape(tf.transpose(grid, [0, 2, 1, 3]), [-1, self.units])

    def get_config(self) -> dict[str, Any]:
        keras = self._keras
        return super().get_config() | {  # type: ignore[misc]
            "layout": self.layout.astype(int).tolist(),
            "block_size": self.block_size,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
        }


def _check_layout(layout: Any) -> np.ndarray:
    try:
        matrix = np.asarray(layout)
    except ValueError:
        raise ValueError("The rows of `layout` must all have the same length.") from None
    if matrix.ndim != 2 or not np.isin(matrix, (0, 1)).all() or not matrix.any():
        raise ValueError(
            f"`layout` must be a matrix of 0 and 1 with at least one 1. Received: {matrix!r}"
        )
    return matrix.astype(bool)
