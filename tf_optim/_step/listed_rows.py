"""Which rows a sparse gradient lists, for the rules that treat the other rows differently.

Under accumulation a row counts if any micro-step listed it, and a dense gradient lists all.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.call import Gradient, SparseRows
from tf_optim._base import scalars
from tf_optim._state.spec import LISTED_ROWS
from tf_optim._state.variable import VariableState


def masks(
    var_states: Sequence[VariableState], gradients: Sequence[Gradient]
) -> dict[int, tf.Tensor]:
    """For `Call.row_masks`. A variable whose rows are known to be all listed needs none."""
    if not var_states[0].spec.config.rule.skips_unlisted_rows:
        return {}
    return {
        var_state.row: tf.cast(_listed(var_state, gradient), tf.uint8)
        for var_state, gradient in zip(var_states, gradients, strict=False)
        if var_state.spec.needs_row_mask
        if isinstance(gradient, SparseRows) or (gradient is None and var_state.spec.accumulates)
    }


def record(
    var_states: Sequence[VariableState], gradients: Sequence[Gradient], accepted: Any, closing: Any
) -> None:
    """Keeps a micro-step's rows, or clears them after an update."""
    for var_state, gradient in zip(var_states, gradients, strict=True):
        variable = var_state.arrays.get(LISTED_ROWS)
        if variable is not None:
            kept = _listed(var_state, gradient) & ~scalars.tensor(closing, tf.bool)
            rows = tf.where(scalars.tensor(accepted, tf.bool), kept, tf.not_equal(variable, 0))
            variable.assign(tf.cast(rows, tf.uint8), read_value=False)


def _listed(var_state: VariableState, gradient: Gradient) -> tf.Tensor:
    count = var_state.spec.shape[0]
    if isinstance(gradient, SparseRows):
        ids = tf.where(gradient.ids < count, gradient.ids, -1)  # a backend reports a bad id
        listed = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.float32), ids, count) > 0
    else:
        listed = tf.fill([count], gradient is not None)
    earlier = var_state.arrays.get(LISTED_ROWS)
    return listed if earlier is None else listed | tf.not_equal(earlier, 0)
