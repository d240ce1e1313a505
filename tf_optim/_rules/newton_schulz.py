"""The Newton-Schulz iteration, which brings a matrix's singular values near 1.

Take X with no more rows than columns, over its Frobenius norm. With R = X X', a round is

    Z = a I + b R + c R R
    X = Z X

The Gram form takes a span of several rounds on the small matrices alone, with R = Z R Z, and then
multiplies X by the product of their Z. Each round magnifies the rounding in R's zero eigenvalues by
a * a, so a span has at most three, and needs true float32.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.polynomial import Polynomial

Quintic = tuple[Any, Any, Any]  # a, b and c

LONGEST_SPAN = 3
_LEAST_NORM = 1e-7
# The least singular value that so many rounds of Polar Express aim to bring near 1.
_LOWER_BOUNDS = {1: 0.15, 2: 0.05, 3: 0.02, 4: 0.005}
_LOWEST_BOUND = 0.001
_CUSHION = 0.024  # a quintic for a wider interval would take some large values nearly to 0


def _closest_to_1(low: float, high: float) -> Polynomial:
    """The odd quintic with the least error on an interval, by Remez's exchange."""
    if low > 0.999 * high:
        return Polynomial([0, 15 / 8 / high, 0, -10 / 8 / high**3, 0, 3 / 8 / high**5])
    turns = np.array([3 * low + high, low + 3 * high]) / 4
    for _ in range(20):
        x = np.array([low, *turns, high])
        a, b, c, _ = np.linalg.solve(np.stack([x, x**3, x**5, [1, -1, 1, -1]], 1), np.ones(4))
        turns = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return Polynomial([0, a, 0, b, 0, c])


@functools.cache
def polar_express(steps: int, room: float) -> tuple[Quintic, ...]:
    """Each round's quintic is the best on the interval that the earlier ones leave.

    See arXiv 2505.16932. A round still works on values that rounding has made `room` too large.
    """
    low, high, rounds = _LOWER_BOUNDS.get(steps, _LOWEST_BOUND), 1.0, []
    for _ in range(steps):
        quintic = _closest_to_1(max(low, _CUSHION * high), high)
        quintic *= 2 / (quintic(low) + quintic(high))
        low, high = quintic(low), 2 - quintic(low)
        a, b, c = (float(quintic.coef[power]) / (1 + room) ** power for power in (1, 3, 5))
        rounds.append((a, b, c))
    return tuple(rounds)


def _normalised(x: tf.Tensor) -> tf.Tensor:
    """The squares do not overflow, and float64 hides the order in which threads add the rows."""
    whole = {"axis": [-2, -1], "keepdims": True}
    peak = tf.maximum(tf.reduce_max(x, **whole), -tf.reduce_min(x, **whole))
    x = tf.math.divide_no_nan(x, peak)
    rows, peak = (tf.cast(y, tf.float64) for y in (tf.reduce_sum(x * x, -1, True), peak))
    return x * tf.cast(peak / (peak * tf.sqrt(tf.reduce_sum(rows, **whole)) + _LEAST_NORM), x.dtype)


def orthogonalised(
    x: tf.Tensor, rounds: Sequence[Quintic], span: int, dtype: tf.DType, scale: float
) -> tf.Tensor:
    """A matrix or a stack of them, after products in `dtype` and times `scale`."""
    given, is_tall = x.dtype, x.shape[-2] > x.shape[-1]
    x, identity = tf.cast(_normalised(x), dtype), tf.eye(min(x.shape[-2:]), dtype=given)
    for end in reversed(range(len(rounds), 0, -span)):
        r = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        z = q = None
        for a, b, c in rounds[max(end - span, 0) : end]:
            r = r if z is None else z @ r @ z
            # The terms nearly cancel, so they are not added in 16 bits.
            z = tf.cast(a * identity + b * tf.cast(r, given) + c * tf.cast(r @ r, given), dtype)
            q = z if q is None else q @ z
        x = x @ q if is_tall else q @ x
    return tf.cast(x, given) * scale
