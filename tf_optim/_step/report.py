"""An optimizer's state, as people read it."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice, python_rule
from tf_optim._config.resolver import GroupResolver
from tf_optim._rules.base import Tuner
from tf_optim._state import counters
from tf_optim._state.spec import GRADIENT_SUM, ArraySpec
from tf_optim._state.state import (
    GRAD_NORM,
    LEARNING_RATE,
    MICRO_STEP,
    SKIPPED_STEPS,
    OptimizerState,
)
from tf_optim._state.variable import VariableState
from tf_optim._step.bucket_step import BucketStep, read_tuner
from tf_optim._step.inputs import StepInputs

_FEW = 16  # variables, which a summary lists one by one
_WIDEST = 40  # label of a group
_OF_A_GROUP = ("Matched", "Optimizer", "Learning rate", "Weight decay")
_OF_A_VARIABLE = ("Variable", "Shape", "Bytes")
_Row = dict[str, str]


class Printed(str):
    """A notebook does not show it again as a cell's result."""

    def _ipython_display_(self) -> None: ...


def _by_position(
    state: OptimizerState, inputs: StepInputs, read: Callable[[BucketStep], Any]
) -> dict[int, float]:
    found: dict[int, float] = {}
    for number, bucket in enumerate(state.buckets):
        values = np.broadcast_to(read(BucketStep.upcoming(state, number, inputs)), bucket.size)
        found |= {each.spec.index: float(values[each.row]) for each in bucket.var_states}
    return found


def _next_lr(step: BucketStep) -> Any:
    return step.rule.reported_lr(step.learning_rates().scaled, step.setting)


def _state_format(var_state: VariableState) -> str:
    spec = var_state.spec
    dtype = spec.compute_dtype.name if spec.state_dtype == "float32" else spec.state_dtype
    words = {"factored": spec.kernel.axes, "lazy": spec.lazy, "rowwise": spec.rowwise}
    words["gated"] = bool(spec.gate_block or spec.packed_gate)
    return ", ".join([dtype, *filter(words.get, words)])


def _bytes(var_state: VariableState) -> int:
    extras = [ArraySpec(tuple(v.shape), v.dtype) for v in var_state.extras.values()]
    return sum(array.bytes for array in (*var_state.spec.arrays.values(), *extras))


def summary(
    state: OptimizerState,
    resolver: GroupResolver,
    inputs: StepInputs,
    overridden: Sequence[str],
    per_variable: bool | None,
) -> str:
    """`overridden` names the methods that put the optimizer on the hooks backend."""
    if not state.buckets:
        raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
    backends = [(each.name, each.reason) for each in map(choice.latest_for, state.buckets)]
    if overridden:
        backends = [(python_rule.NAME, f"the class overrides {', '.join(overridden)}")] * len(
            backends
        )
    var_states, learning_rates = state.var_states, _by_position(state, inputs, _next_lr)
    decays = _by_position(state, inputs, lambda step: step.weight_decay)
    columns: dict[str, Callable[[VariableState], str]] = {
        "Variable": lambda v: v.spec.path,
        "Shape": lambda v: str(tuple(v.source.shape)),
        "Matched": lambda v: "; ".join(v.spec.config.labels) or "-",
        "Optimizer": lambda v: v.spec.config.optimizer.class_name,
        "Update": lambda v: v.spec.config.rule.describe() or "-",
        "Learning rate": lambda v: f"{learning_rates[v.spec.index]:.4g}",
        "Weight decay": lambda v: f"{decays[v.spec.index]:.4g}",
        "State": _state_format,
        "Bytes": lambda v: f"{_bytes(v):,}",
        "Backend": lambda v: backends[v.counters.number][0],
    }
    # A column is left out where the last line says it all.
    names = sorted({name for name, _ in backends})
    if not resolver.group_optimizers:
        del columns["Optimizer"]
    if not any(var_state.spec.config.rule.part for var_state in var_states):
        del columns["Update"]
    if names == ["native"]:
        del columns["Backend"]
    cells = [{name: cell(v) for name, cell in columns.items()} for v in var_states]
    if not (len(cells) <= _FEW if per_variable is None else per_variable):
        cells = _by_group(cells, var_states)
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name}, because {reason}" for name, reason in dict.fromkeys(backends) if reason]
    parameters = sum(var_state.spec.tensor_shape.num_elements() for var_state in var_states)
    size = sum(map(_bytes, var_states))
    lines.append(
        f"{parameters:,} parameters, {size:,} bytes of state "
        f"({size / max(parameters, 1):.2f} each), {' and '.join(names)} backend"
    )
    return "\n".join(lines)


def _by_group(cells: list[_Row], var_states: Sequence[VariableState]) -> list[_Row]:
    """One row for the variables that have the same groups and settings."""
    groups = collections.defaultdict(list)
    for row, var_state in zip(cells, var_states, strict=True):
        alike = [row[name] for name in _OF_A_GROUP if name in row]
        groups[var_state.spec.config.rule.part, *alike].append((row, var_state))
    merged = []
    for (part, *_), pairs in groups.items():
        rows, own = zip(*pairs, strict=True)
        distinct = {name: list(dict.fromkeys(row[name] for row in rows)) for name in rows[0]}
        shared = {name: "; ".join(x) for name, x in distinct.items() if name not in _OF_A_VARIABLE}
        if len(distinct.get("Update", ())) > 1:
            shared["Update"] = part
        label = shared.pop("Matched")
        merged.append(
            {
                "Group": label if len(label) <= _WIDEST else label[: _WIDEST - 3] + "...",
                "Variables": str(len(own)),
                "Parameters": f"{sum(v.spec.tensor_shape.num_elements() for v in own):,}",
                **shared,
                "Bytes": f"{sum(map(_bytes, own)):,}",
            }
        )
    return merged


def gradient_norms(state: OptimizerState, sums_locally: bool) -> dict[str, float]:
    """Variables that share a path are told apart as "path", "path (2)" and so on."""
    if not tf.executing_eagerly():
        raise RuntimeError("`gradient_norms()` cannot be called in a `tf.function` or a graph.")
    if state.stats is None:
        return {}
    norms, count = state.stats.norms(), state.count(MICRO_STEP)
    if count and not state.stats.streak and not sums_locally:
        # The latest call was a micro-step, and those are not measured.
        norms = {}
        for bucket in state.buckets:
            for row in np.flatnonzero(bucket.read(counters.MARKS)):
                total = tf.cast(bucket.var_states[row].arrays[GRADIENT_SUM], tf.float64)
                norms[bucket.var_states[row].spec.index] = float(tf.norm(total)) / count
    found, seen = {}, collections.Counter[str]()
    for index, path in enumerate(state.candidates.paths):
        seen[path] += 1
        if index in norms:
            found[path if seen[path] == 1 else f"{path} ({seen[path]})"] = norms[index]
    return found


def logs(state: OptimizerState, resolver: GroupResolver, inputs: StepInputs) -> dict[str, float]:
    """What a callback adds to the logs of `fit`. A group's learning rate is its largest."""
    values = {
        name: float(state.shared[name].numpy()) if name in state.shared else 0.0
        for name in (GRAD_NORM, SKIPPED_STEPS)
    }
    values[LEARNING_RATE] = float(inputs.read((0, LEARNING_RATE)))
    if not state.buckets:
        return values
    for number, bucket in enumerate(state.buckets):
        if bucket.config.optimizer_index == 0 and not (
            isinstance(bucket.config.rule, Tuner) or bucket.config.rule.only_groups
        ):
            values[LEARNING_RATE] = float(BucketStep.upcoming(state, number, inputs).own_lr())
    learning_rates = _by_position(state, inputs, _next_lr)
    norms = state.stats.norms() if state.stats else {}
    for var_state in state.var_states:
        index, config = var_state.spec.index, var_state.spec.config
        for key in (f"learning_rate/{label}" for label in config.labels):
            values[key] = max(values.get(key, 0.0), learning_rates[index])
        for key in (f"grad_norm/{name}" for name in config.names):
            values[key] = math.hypot(values.get(key, 0.0), norms.get(index, 0.0))
    for index, own in reversed(list(enumerate(resolver.configs))):
        if isinstance(own.rule, Tuner):
            values |= own.rule.logs(read_tuner(state, index, own.rule, own.initial_lr))
    return values
