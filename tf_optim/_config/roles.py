"""Tells from a variable's path and shape whether it is surely a linear map, and from which axes.

A Keras variable does not know its layer, so only the names of Keras's own layers are trusted.
`recipes.muon_groups` reads the layers themselves.
"""

import math
from typing import NamedTuple

_ELEMENTWISE = ("bias", "gamma", "beta", "alpha", "scale")  # which Keras has in any rank
KERNELS = ("kernel", "recurrent_kernel", "pointwise_kernel")


class Matrices(NamedTuple):
    """A variable as it is reshaped."""

    copies: int
    rows: int  # the fan-in
    columns: int

    def __str__(self) -> str:
        return f"{self.copies} of " * (self.copies > 1) + f"{self.rows} x {self.columns}"


def is_embedding(path: str) -> bool:
    return "embedding" in path.lower()


def fan_in_axes(path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Empty unless it is a matrix, or the kernel of Keras's convolution or attention."""
    *_, layer, leaf = ["", *path.lower().split("/")]
    if len(shape) <= 2:
        return (0,) if len(shape) == 2 and leaf not in _ELEMENTWISE else ()
    if leaf not in KERNELS or "depthwise" in layer or 1 in (shape[-1], math.prod(shape[:-1])):
        return ()
    if len(shape) == 3 and layer in ("query", "key", "value"):
        # Keras's is [d, heads, size]. Others with these names have the heads first.
        return (0,) if shape[0] > shape[1] else ()
    is_known = len(shape) > 3 or layer == "attention_output" or "conv" in layer or leaf != "kernel"
    return tuple(range(len(shape) - 1)) if is_known else ()


def flattened(path: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Matrices:
    start, end = axes[0], axes[-1] + 1
    if end >= len(shape):
        raise ValueError(
            f"`fan_in_axes={axes}` leaves no axis for the fan-out of '{path}', whose shape is "
            f"{shape}."
        )
    return Matrices(*map(math.prod, (shape[:start], shape[start:end], shape[end:])))
