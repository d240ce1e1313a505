"""Writes an optimizer's state as named arrays with a manifest, and reads that back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, replicas
from tf_optim._checkpoint import matching, messages, snapshot
from tf_optim._checkpoint.restore import DeferredRestore
from tf_optim._checkpoint.snapshot import MANIFEST, Manifest, Record
from tf_optim._rules.recipe import OptimizerConfig
from tf_optim._state import counters
from tf_optim._state.spec import GRADIENT_SUM
from tf_optim._state.state import FORMAT_VERSION, VERSION, OptimizerState


def arrays(state: OptimizerState, archive: DeferredRestore) -> dict[str, tf.Variable]:
    """All that is saved, with what is held for variables that have not arrived."""
    found = dict(state.variables)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return found
    holders = [("", archive.held_arrays)]
    holders += [(f"{key}_", r.arrays) for key, r in enumerate(archive.held, len(state.var_states))]
    for prefix, held in holders:
        for name, array in held.items():
            if not isinstance(array, tf.Variable):
                with compat.outside_traces(plain=True), tf.device("/CPU:0"):
                    held[name] = tf.Variable(array, trainable=False, name=f"held/{prefix}{name}")
            found[prefix + name] = held[name]
    return found


def describe(
    state: OptimizerState,
    archive: DeferredRestore,
    recipes: Sequence[OptimizerConfig],
    patterns: Any,
) -> Manifest:
    saved, entries = arrays(state, archive), []
    own_names: dict[str, dict[str, None]] = {}
    for name in saved:
        prefix, _, rest = name.partition("_")
        own_names.setdefault(prefix, {})[rest] = None
    for var_state in state.var_states:
        spec, key = var_state.spec, var_state.spec.index
        identity, config = matching.identify(var_state.source), spec.config
        names = own_names.get(str(key), {})
        record = Record(identity, config.rule.state_kind, names, {}, spec.cuts, config.memberships)
        entries.append(
            record.describe(key) | {"ledger": [var_state.counters.number, var_state.row]}
        )
    if archive.held and archive.loaded is not None and archive.loaded.from_stock:
        messages.unrecognisable()
    for key, record in enumerate(archive.held, len(entries)):
        if not record.arrays or str(key) in own_names:
            entries.append(
                record.describe(key) | {"entries": record.entries, "waiting": archive.has_reported}
            )
    ledgers = {
        var_state.counters.number: list(var_state.counters.variables)
        for var_state in state.var_states
    }
    in_ledgers = {f"{name}_{number}" for number, names in ledgers.items() for name in names}
    rates = [recipe.initial_lr for recipe in recipes]
    return {
        "format": FORMAT_VERSION,
        "rules": [
            {
                "family": recipe.rule.family,
                "first_rate": learning_rate if checks.is_number(learning_rate) else None,
            }
            for recipe, learning_rate in zip(recipes, rates, strict=True)
        ],
        "arrays": [snapshot.spec_of(name, array) for name, array in saved.items()],
        "shared": [name for name in saved if not name[0].isdigit() and name not in in_ledgers],
        "ledgers": [ledgers[number] for number in sorted(ledgers)],
        "variables": entries,
        "by_position": archive.loaded is not None and archive.loaded.by_position,
        "patterns": patterns,
        "scales": [request.as_json(state.find) for request in archive.requests],
    }


def write(target: Any, manifest: Manifest, saved: Mapping[str, tf.Variable]) -> None:
    """Writes to anything that takes arrays by name."""
    target[MANIFEST] = np.frombuffer(snapshot.dumps(manifest).encode(), np.uint8)
    for name, variable in saved.items():
        target[name] = np.int64(FORMAT_VERSION) if name == VERSION else variable.numpy()


def read(source: Mapping[str, Any]) -> snapshot.Snapshot | None:
    """Reads what `write` wrote. Anything else gives a warning, and None."""
    values = {name: np.asarray(source[name]) for name in list(source.keys())}
    if MANIFEST not in values:
        messages.skipping("it was saved by another optimizer" if values else "none was saved")
        return None
    return snapshot.parse(snapshot.loads(values[MANIFEST].tobytes()), values)


def as_arrays(weights: Any) -> list[np.ndarray]:
    values = [np.asarray(value) for value in weights]
    # HDF5 has no bfloat16, so Keras 2 reads it back as two opaque bytes.
    return [v.view(tf.bfloat16.as_numpy_dtype) if v.dtype == "V2" else v for v in values]


def assign_in_order(
    state: OptimizerState, variables: list[tf.Variable], values: list[np.ndarray], optional: int = 0
) -> None:
    """`set_weights`: assigns a value to each variable, or raises and assigns none.

    The last `optional` variables may all go without.
    """
    place = next(k for k, v in enumerate(variables) if v is state.shared[VERSION])
    version = values[place] if place < len(values) and values[place].shape == () else 0
    if np.asarray(version).dtype.kind == "i" and version != 0:  # zeros are a fresh state
        snapshot.check_version(int(version))
    targets: list[Any] = variables
    if version == 1 and state.var_states:
        targets = _in_the_order_of_format_1(state, variables)
    if optional and len(values) == len(targets) - optional:
        targets = targets[:-optional]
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
            given.get(id(m.arrays[GRADIENT_SUM])) if m.spec.accumulates else None
            for m in state.var_states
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


def _in_the_order_of_format_1(state: OptimizerState, variables: list[tf.Variable]) -> list[Any]:
    """It had no ledgers. One vector of scales, here None, came before the members' arrays."""
    arrays_in_order = [
        array for var_state in state.var_states for array in var_state.arrays.values()
    ]
    kept = [*arrays_in_order, *(v for m in state.var_states for v in m.counters.variables.values())]
    moved = {id(variable) for variable in kept}
    first = next(k for k, variable in enumerate(variables) if id(variable) in moved)
    later = [variable for variable in variables[first:] if id(variable) not in moved]
    return [*variables[:first], None, *arrays_in_order, *later]
