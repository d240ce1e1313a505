"""Writes an optimizer's state as named arrays with a manifest, and reads that back."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, scalars, views
from tf_optim._checkpoint import messages, snapshot
from tf_optim._checkpoint.identity import VariableId, fingerprint_of
from tf_optim._checkpoint.restore import DeferredRestore
from tf_optim._checkpoint.snapshot import MANIFEST, Manifest, Record
from tf_optim._config.resolver import GroupResolver
from tf_optim._state.state import FORMAT_VERSION, TRAINING_WEIGHTS, VERSION


def arrays(restore: DeferredRestore) -> dict[str, tf.Variable]:
    """All that is saved: the state, what is pending, and last any training weights."""
    state = restore.state
    found = dict(state.variables)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return found
    holders: list[tuple[str, dict[Any, Any]]] = [("{}", restore.pending_arrays)]
    records = enumerate(restore.up_to_date(), len(state.var_states))
    holders += [(f"{key}_{{}}", record.arrays) for key, record in records]
    holders.append((f"{{}}_{TRAINING_WEIGHTS}", state.training_weights))
    for template, held in holders:
        for key in sorted(held):
            name = template.format(key)
            if not isinstance(held[key], tf.Variable):
                with compat.outside_traces(plain=True), tf.device("/CPU:0"):
                    held[key] = tf.Variable(held[key], trainable=False, name=f"held/{name}")
            found[name] = held[key]
    return found


def describe(restore: DeferredRestore, resolver: GroupResolver) -> Manifest:
    state, saved, entries = restore.state, arrays(restore), []
    own_names: dict[str, dict[str, None]] = {}
    for name in saved:
        prefix, _, rest = name.partition("_")
        own_names.setdefault(prefix, {})[rest] = None
    for var_state in state.var_states:
        spec, identity = var_state.spec, VariableId.of(var_state.source)
        names, kind = own_names.get(str(spec.index), {}), spec.config.rule.state_kind
        record = Record(identity, kind, names, {}, spec.cuts, spec.config.memberships)
        place = [var_state.counters.number, var_state.row]
        entries.append(record.describe(spec.index) | {"ledger": place})
    if restore.pending and restore.snapshot is not None and restore.snapshot.from_stock:
        messages.unrecognisable()
    pending = zip(restore.pending, restore.present_paths(), strict=True)
    for key, (record, path) in enumerate(pending, len(entries)):
        if not record.arrays or str(key) in own_names:
            own = {"path": path, "entries": record.entries, "waiting": not restore.awaits_variables}
            entries.append(record.describe(key) | own)
    vectors = [list(bucket.counters.variables) for bucket in state.buckets]
    in_buckets = {f"{name}_{number}" for number, names in enumerate(vectors) for name in names}
    rules = [
        {
            "family": c.rule.family,
            "first_rate": scalars.as_float32(c.initial_lr)
            if checks.is_number(c.initial_lr)
            else None,
        }
        for c in resolver.configs
    ]
    return {
        "format": FORMAT_VERSION,
        "rules": rules,
        "arrays": [snapshot.spec_of(name, array) for name, array in saved.items()],
        "shared": [name for name in saved if not name[0].isdigit() and name not in in_buckets],
        "ledgers": vectors,
        "variables": entries,
        "by_position": restore.snapshot is not None and restore.snapshot.by_position,
        "patterns": resolver.patterns,
        "scales": [request.as_json(state.find) for request in restore.scale_requests.values()],
        "finalized": state.finalized,
    }


def in_memory(restore: DeferredRestore, resolver: GroupResolver) -> snapshot.Snapshot:
    """A copy of the state, for another optimizer in this process or a pickle."""
    values = {name: variable.numpy() for name, variable in arrays(restore).items()}
    saved = snapshot.parse(describe(restore, resolver), values)
    for record, var_state in zip(saved.records, restore.state.var_states, strict=False):
        record.identity = record.identity._replace(key=views.key_of(var_state.source))
    return saved


def write(target: Any, manifest: Manifest, saved: Mapping[str, tf.Variable]) -> None:
    """Writes to anything that takes arrays by name."""
    target[MANIFEST] = np.frombuffer(snapshot.dumps(manifest).encode(), np.uint8)
    for name, variable in saved.items():
        target[name] = np.int64(FORMAT_VERSION) if name == VERSION else variable.numpy()


def read(source: Mapping[str, Any]) -> snapshot.Snapshot | None:
    """Reads what `write` wrote. Anything else gives a warning, and None."""
    names = list(source.keys())
    values = dict(zip(names, as_arrays(source[name] for name in names), strict=True))
    if MANIFEST not in values:
        messages.skipping("it was saved by another optimizer" if values else "none was saved")
        return None
    return snapshot.parse(snapshot.loads(values[MANIFEST].tobytes()), values)


def weights_beside(saved: snapshot.Snapshot, file: Any) -> frozenset[str]:
    """The fingerprints of an HDF5 file's weights, in each shape of which only some have state."""
    counts = collections.Counter(record.identity.shape for record in saved.records)
    by_shape = collections.defaultdict(list)

    def visit(path: str, node: Any) -> None:
        is_weight = path.rpartition("/")[2].isdigit()  # our arrays have names
        if is_weight and getattr(node, "shape", None) in counts:
            by_shape[node.shape].append(node)

    if file is not None:
        file.visititems(visit)
    nodes = (n for shape, own in by_shape.items() if len(own) > counts[shape] for n in own)
    return frozenset(fingerprint_of(*as_arrays([node])) for node in nodes)


def as_arrays(weights: Any) -> list[np.ndarray]:
    values = [np.asarray(value) for value in weights]
    # HDF5 has no bfloat16, so Keras 2 reads it back as two opaque bytes.
    return [v.view(tf.bfloat16.as_numpy_dtype) if v.dtype == "V2" else v for v in values]
