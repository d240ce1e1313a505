"""An optimizer's state, as people read it."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import python_rule
from tf_optim._config import grouping
from tf_optim._state import counters, state
from tf_optim._state.spec import GRADIENT_SUM, ArraySpec
from tf_optim._state.variable import VariableState
from tf_optim._step import step
from tf_optim._step.bucket_step import BucketStep
from tf_optim._step.engine import Engine


def _by_position(engine: Engine, read: Callable[[BucketStep], Any]) -> dict[int, float]:
    found: dict[int, float] = {}
    for number, bucket in enumerate(engine.buckets):
        values = np.broadcast_to(read(engine.next_turn(number)), len(bucket.var_states))
        found |= {
            var_state.spec.index: float(values[var_state.row]) for var_state in bucket.var_states
        }
    return found


def next_rates(engine: Engine) -> dict[int, float]:
    """Each variable's rate in the next update, by its position."""
    return _by_position(
        engine,
        lambda bucket_step: bucket_step.rule.reported_lr(
            bucket_step.rates().learning_rate, bucket_step.setting
        ),
    )


def backends(engine: Engine, overridden: list[str]) -> list[tuple[str, str | None]]:
    """Each bucket's backend, and why it is not the native one."""
    if overridden:
        reason = f"the class overrides {', '.join(overridden)}"
        return [(python_rule.NAME, reason)] * len(engine.buckets)
    return [(choice.name, choice.reason) for choice in engine.choices.values()]


def _state_format(var_state: VariableState) -> str:
    spec = var_state.spec
    words = [spec.state_dtype if spec.state_dtype != "float32" else spec.compute_dtype.name]
    words += ["factored"] * bool(spec.kernel.axes) + ["lazy"] * spec.lazy
    words += ["rowwise"] * spec.rowwise
    return ", ".join(words + ["gated"] * bool(spec.gate_block or spec.packed_gate))


def _bytes(var_state: VariableState) -> int:
    extras = [ArraySpec(tuple(v.shape), v.dtype) for v in var_state.extras.values()]
    return sum(array.bytes for array in (*var_state.spec.arrays.values(), *extras))


def summary(engine: Engine, overridden: list[str]) -> str:
    if not engine.built:
        raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
    var_states, rates, chosen = (
        engine.settled().var_states,
        next_rates(engine),
        backends(engine, overridden),
    )
    recipes = engine.resolver.recipes
    decays = _by_position(engine, lambda bucket_step: bucket_step.weight_decay)
    columns = {
        "Variable": lambda m: m.spec.path,
        "Shape": lambda m: str(tuple(m.source.shape)),
        "Matched": lambda m: "; ".join(m.spec.config.labels) or "-",
        "Optimizer": lambda m: type(recipes[m.spec.config.recipe].owner).__name__,
        "Update": lambda m: m.spec.config.rule.describe() or "-",
        "LearningRate": lambda m: f"{rates[m.spec.index]:.4g}",
        "Decay": lambda m: f"{decays[m.spec.index]:.4g}",
        "OptimizerState": _state_format,
        "Bytes": lambda m: f"{_bytes(m):,}",
        "Backend": lambda m: chosen[engine.place_of(m.source)[0]][0],
    }
    # A column is left out where the last line says it all.
    if len(recipes) == 1:
        del columns["Optimizer"]
    if not any(var_state.spec.config.rule.part for var_state in var_states):
        del columns["Update"]
    if {name for name, _ in chosen} == {"native"}:
        del columns["Backend"]
    rows = [
        list(columns),
        *([cell(var_state) for cell in columns.values()] for var_state in var_states),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name}, because {reason}" for name, reason in dict.fromkeys(chosen) if reason]
    parameters = sum(var_state.spec.tensor_shape.num_elements() for var_state in var_states)
    size, names = sum(map(_bytes, var_states)), " and ".join(sorted({name for name, _ in chosen}))
    each = size / max(parameters, 1)
    total = f"{parameters:,} parameters, {size:,} bytes of state ({each:.2f} each), {names} backend"
    return "\n".join([*lines, total])


def micro_steps(engine: Engine) -> int:
    """Since the latest update."""
    return int(engine.settled().shared[state.MICRO_STEP].numpy())


def gradient_norms(engine: Engine) -> dict[int, float]:
    """By position."""
    if not tf.executing_eagerly():
        raise RuntimeError("`gradient_norms()` cannot be called in a `tf.function` or a graph.")
    stats, count = engine.stats, micro_steps(engine)
    if stats is None:
        return {}
    if not count or stats.streak or engine.recipe.options.sums_locally:
        return stats.norms()
    # The latest call was a micro-step, and those are not measured.
    found = {}
    for bucket in engine.buckets:
        for row in np.flatnonzero(bucket.counters.variables[counters.MARKS].numpy()):
            total = tf.cast(bucket.var_states[row].arrays[GRADIENT_SUM], tf.float64)
            found[bucket.var_states[row].spec.index] = float(tf.norm(total)) / count
    return dict(sorted(found.items()))


def by_path(engine: Engine, values: dict[int, float]) -> dict[str, float]:
    """Variables that share a path are told apart as "path", "path (2)" and so on."""
    found, counts = {}, collections.Counter[str]()
    for var_state in engine.state.var_states:
        path = var_state.spec.path
        counts[path] += 1
        if var_state.spec.index in values:
            found[path + f" ({counts[path]})" * (counts[path] > 1)] = values[var_state.spec.index]
    return found


def logs(engine: Engine) -> dict[str, float]:
    """What a callback adds to the logs of `fit`. A group's rate is its variables' largest."""
    shared, resolver = engine.state.shared, engine.resolver
    values = {name: float(shared[name].numpy()) for name in (state.GRAD_NORM, state.SKIPPED_STEPS)}
    if not engine.built:
        return values
    rates, norms = next_rates(engine), engine.stats.norms() if engine.stats else {}
    for label in map(grouping.label_of, resolver.groups):
        own = [m.spec.index for m in engine.state.var_states if label in m.spec.config.labels]
        if own:
            values[f"learning_rate/{label}"] = max(rates[k] for k in own)
    for var_state in engine.state.var_states:
        for key in (f"grad_norm/{name}" for name in var_state.spec.config.names):
            values[key] = math.hypot(values.get(key, 0.0), norms.get(var_state.spec.index, 0.0))
    for number, recipe in reversed(list(enumerate(resolver.recipes))):
        values |= recipe.rule.logs(step.read_tuner(recipe, engine.state.tuner(number)))
    return values
