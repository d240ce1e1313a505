"""`set_weights`: loads state from a plain list of arrays, which has no manifest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas
from tf_optim._checkpoint import snapshot
from tf_optim._state import counters
from tf_optim._state.spec import GRADIENT_SUM
from tf_optim._state.state import FORMAT_VERSION, VERSION, OptimizerState


def assign_with_training_weights(
    state: OptimizerState,
    variables: list[tf.Variable],
    values: list[np.ndarray],
    more: Sequence[tuple[tf.Variable, np.ndarray]],
) -> None:
    """An OptimizerV2's `set_weights`. Its list ends with any training weights, and then `more`."""
    extra = values[len(variables) :]
    averaged = [v for v in state.var_states if v.spec.average_dtype or v.spec.config.rule.carried]
    if [value.shape for value in extra] != [var_state.spec.shape for var_state in averaged]:
        averaged, extra = [], []
    own = values[: len(values) - len(extra)]
    assign_in_order(state, variables + [v for v, _ in more], own + [value for _, value in more])
    state.training_weights |= {v.spec.index: x for v, x in zip(averaged, extra, strict=True)}


def assign_in_order(
    state: OptimizerState, variables: list[tf.Variable], values: list[np.ndarray]
) -> None:
    """`set_weights`: assigns a value to each variable, or raises and assigns none."""
    place = next(k for k, v in enumerate(variables) if v is state.shared[VERSION])
    version = values[place] if place < len(values) and values[place].shape == () else 0
    if np.asarray(version).dtype.kind == "i" and version != 0:  # zeros are a fresh state
        snapshot.check_version(int(version))
    targets: list[Any] = variables
    if version == 1 and state.var_states:
        targets = _in_the_order_of_format_1(state, variables)
    if len(values) != len(targets):
        raise ValueError(
            f"The optimizer has {len(targets)} variables, but got {len(values)} values. "
            "It must be built, and for the same variables and settings. Nothing was loaded."
        )
    for target, value in zip(targets, values, strict=True):
        if target is None:
            snapshot.check_array(counters.LR_SCALES, value, tf.float64, (len(state.var_states),))
        else:
            snapshot.check_array(target.name, value, target.dtype, tuple(target.shape))
    given = {id(target): value for target, value in zip(targets, values, strict=True)}
    marks = {
        id(var_state.counters.variables.get(counters.MARKS)) for var_state in state.var_states
    } - {id(None)}
    if any(counters.PART in given[key] for key in marks & given.keys()):
        raise ValueError(
            "These values were read on a micro-step under `accumulate_locally=True`, and hold only "
            "one replica's gradients. Save to a file or a checkpoint instead. Nothing was loaded."
        )
    given[id(state.shared[VERSION])] = np.array(FORMAT_VERSION, np.int64)
    ops = [op for v in variables if id(v) in given for op in replicas.assign(v, given[id(v)])]
    if id(None) in given:
        sums = (
            given.get(id(v.arrays[GRADIENT_SUM])) if v.spec.accumulates else None
            for v in state.var_states
        )
        ops += state.write_entries(
            {
                var_state: snapshot.entries_of_format_1(0, scale, gradient_sum)
                for var_state, scale, gradient_sum in zip(
                    state.var_states, given[id(None)], sums, strict=True
                )
            }
        )
    state.execute(ops)
    state.training_weights.clear()


def _in_the_order_of_format_1(state: OptimizerState, variables: list[tf.Variable]) -> list[Any]:
    """It had no counters. One vector of scales, here None, came before the variables' arrays."""
    arrays_in_order = [
        array for var_state in state.var_states for array in var_state.arrays.values()
    ]
    kept = [*arrays_in_order, *(x for v in state.var_states for x in v.counters.variables.values())]
    moved = {id(variable) for variable in kept}
    first = next(k for k, variable in enumerate(variables) if id(variable) in moved)
    later = [variable for variable in variables[first:] if id(variable) not in moved]
    return [*variables[:first], None, *arrays_in_order, *later]
