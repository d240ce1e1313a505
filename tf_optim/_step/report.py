"""An optimizer's state, as people read it."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import hooks
from tf_optim._spec import grouping
from tf_optim._state import ledger, state
from tf_optim._state.layout import GRADIENT_SUM, ArraySpec
from tf_optim._state.member import Member
from tf_optim._step import step
from tf_optim._step.engine import Engine
from tf_optim._step.turn import Turn


def _by_position(engine: Engine, read: Callable[[Turn], Any]) -> dict[int, float]:
    found: dict[int, float] = {}
    for number, bucket in enumerate(engine.buckets):
        values = np.broadcast_to(read(engine.next_turn(number)), len(bucket.members))
        found |= {member.layout.index: float(values[member.row]) for member in bucket.members}
    return found


def next_rates(engine: Engine) -> dict[int, float]:
    """Each variable's rate in the next update, by its position."""
    return _by_position(engine, lambda turn: turn.rule.shown_rate(turn.rates().rate, turn.setting))


def backends(engine: Engine, overridden: list[str]) -> list[tuple[str, str | None]]:
    """Each bucket's backend, and why it is not the native one."""
    if overridden:
        reason = f"the class overrides {', '.join(overridden)}"
        return [(hooks.NAME, reason)] * len(engine.buckets)
    return [(choice.name, choice.reason) for choice in engine.choices.values()]


def _state_format(member: Member) -> str:
    layout = member.layout
    words = [layout.state_dtype if layout.state_dtype != "float32" else layout.compute_dtype.name]
    words += ["factored"] * bool(layout.kernel.axes) + ["lazy"] * layout.lazy
    words += ["rowwise"] * layout.rowwise
    return ", ".join(words + ["gated"] * bool(layout.gate_block or layout.packed_gate))


def _bytes(member: Member) -> int:
    extras = [ArraySpec(tuple(v.shape), v.dtype) for v in member.extras.values()]
    return sum(array.bytes for array in (*member.layout.arrays.values(), *extras))


def summary(engine: Engine, overridden: list[str]) -> str:
    if not engine.built:
        raise ValueError("The optimizer is not built yet. Call `build(variables)` or train.")
    members, rates, chosen = (
        engine.settled().members,
        next_rates(engine),
        backends(engine, overridden),
    )
    recipes = engine.rulebook.recipes
    decays = _by_position(engine, lambda turn: turn.weight_decay)
    columns = {
        "Variable": lambda m: m.layout.path,
        "Shape": lambda m: str(tuple(m.source.shape)),
        "Matched": lambda m: "; ".join(m.layout.terms.labels) or "-",
        "Optimizer": lambda m: type(recipes[m.layout.terms.recipe].owner).__name__,
        "Update": lambda m: m.layout.terms.rule.describe() or "-",
        "Rate": lambda m: f"{rates[m.layout.index]:.4g}",
        "Decay": lambda m: f"{decays[m.layout.index]:.4g}",
        "State": _state_format,
        "Bytes": lambda m: f"{_bytes(m):,}",
        "Backend": lambda m: chosen[engine.place_of(m.source)[0]][0],
    }
    # A column is left out where the last line says it all.
    if len(recipes) == 1:
        del columns["Optimizer"]
    if not any(member.layout.terms.rule.part for member in members):
        del columns["Update"]
    if {name for name, _ in chosen} == {"native"}:
        del columns["Backend"]
    rows = [list(columns), *([cell(member) for cell in columns.values()] for member in members)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name}, because {reason}" for name, reason in dict.fromkeys(chosen) if reason]
    parameters = sum(member.layout.tensor_shape.num_elements() for member in members)
    size, names = sum(map(_bytes, members)), " and ".join(sorted({name for name, _ in chosen}))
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
    watch, count = engine.watch, micro_steps(engine)
    if watch is None:
        return {}
    if not count or watch.streak or engine.recipe.options.sums_locally:
        return watch.norms()
    # The latest call was a micro-step, and those are not measured.
    found = {}
    for bucket in engine.buckets:
        for row in np.flatnonzero(bucket.ledger.variables[ledger.MARKS].numpy()):
            total = tf.cast(bucket.members[row].arrays[GRADIENT_SUM], tf.float64)
            found[bucket.members[row].layout.index] = float(tf.norm(total)) / count
    return dict(sorted(found.items()))


def by_path(engine: Engine, values: dict[int, float]) -> dict[str, float]:
    """Variables that share a path are told apart as "path", "path (2)" and so on."""
    found, counts = {}, collections.Counter[str]()
    for member in engine.state.members:
        path = member.layout.path
        counts[path] += 1
        if member.layout.index in values:
            found[path + f" ({counts[path]})" * (counts[path] > 1)] = values[member.layout.index]
    return found


def logs(engine: Engine) -> dict[str, float]:
    """What a callback adds to the logs of `fit`. A group's rate is its variables' largest."""
    shared, rulebook = engine.state.shared, engine.rulebook
    values = {name: float(shared[name].numpy()) for name in (state.GRAD_NORM, state.SKIPPED_STEPS)}
    if not engine.built:
        return values
    rates, norms = next_rates(engine), engine.watch.norms() if engine.watch else {}
    for label in map(grouping.label_of, rulebook.groups):
        own = [m.layout.index for m in engine.state.members if label in m.layout.terms.labels]
        if own:
            values[f"learning_rate/{label}"] = max(rates[k] for k in own)
    for member in engine.state.members:
        for key in (f"grad_norm/{name}" for name in member.layout.terms.names):
            values[key] = math.hypot(values.get(key, 0.0), norms.get(member.layout.index, 0.0))
    for number, recipe in reversed(list(enumerate(rulebook.recipes))):
        values |= recipe.rule.logs(step.read_tuner(recipe, engine.state.tuner(number)))
    return values
