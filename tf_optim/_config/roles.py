"""Tells from a variable's path and shape whether it is a linear map, and which axes it maps from.

A Keras variable does not know its layer, so names are all there is. They cover Keras's own layers
and the usual ports of PyTorch models. A group settles any other case.
"""

import math
import re
from typing import NamedTuple

# Searched in the last part of a path, and in the layer's name before it.
_ELEMENTWISE = re.compile(r"(^|_)(bias|biases|gamma|beta|gain|scale|alpha|offset)(_\d+)?$")
_DEPTHWISE = re.compile(r"depthwise|dwconv|(^|_)dw(_|$)")
_SPLITS_HEADS = re.compile(r"(^|_)(query|key|value|q|k|v|qkv|kv)(_|$)")
_ONE_OUTPUT_AXIS = re.compile(r"conv|(^|_)(attention_output|o_proj|out_proj)(_|$)")


class Matrices(NamedTuple):
    """A variable as it is reshaped."""

    copies: int
    rows: int  # the fan-in
    columns: int

    def __str__(self) -> str:
        return f"{self.copies} of " * (self.copies > 1) + f"{self.rows} x {self.columns}"


def _names(path: str) -> tuple[str, str]:
    *_, layer, leaf = ["", *path.lower().split("/")]
    return layer, leaf


def is_embedding(path: str) -> bool:
    return "embedding" in path.lower()


def is_linear_map(path: str, shape: tuple[int, ...]) -> bool:
    """False for biases and gains of any rank, and for filters that mix no channels."""
    layer, leaf = _names(path)
    if len(shape) < 2 or _ELEMENTWISE.search(leaf):
        return False
    if len(shape) == 2 or leaf.startswith("pointwise"):
        return True
    return shape[-1] > 1 and not _DEPTHWISE.search(leaf) and not _DEPTHWISE.search(layer)


def fan_in_axes(path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """All but the last, unless the variable projects to attention heads."""
    layer, all_but_last = _names(path)[0], tuple(range(len(shape) - 1))
    if len(shape) != 3 or _ONE_OUTPUT_AXIS.search(layer):
        return all_but_last
    if _SPLITS_HEADS.search(layer):
        return (0,)
    # [d, heads, size] and [heads, size, d] are each nearest to a square when they are cut rightly.
    cuts = (flattened(path, shape, axes) for axes in (all_but_last, (0,)))
    last, first = (min(cut.rows, cut.columns) for cut in cuts)
    return (0,) if first > last else all_but_last


def flattened(path: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Matrices:
    start, end = axes[0], axes[-1] + 1
    if end >= len(shape):
        raise ValueError(
            f"`fan_in_axes={axes}` leaves no axis for the fan-out of '{path}', whose shape is "
            f"{shape}."
        )
    return Matrices(*map(math.prod, (shape[:start], shape[start:end], shape[end:])))
