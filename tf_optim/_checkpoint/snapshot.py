"""Saved state in memory, and the manifest that describes it in a file.

docs/saving.md specifies the formats. A reader must accept every earlier one.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base.frozen import FrozenDict
from tf_optim._checkpoint.identity import VariableId
from tf_optim._checkpoint.lr_scales import ScaleRequest
from tf_optim._config.grouping import Match
from tf_optim._config.selection import Membership
from tf_optim._state import counters
from tf_optim._state.spec import ACCUMULATED, GRADIENT_SUM
from tf_optim._state.state import COUNTERS, FORMAT_VERSION, ITERATIONS, TUNER

MANIFEST = "manifest"
Manifest = dict[str, Any]
_CUTS = ("gate_block", "int8_runs", "axes")


@dataclasses.dataclass(eq=False)
class Record:
    """One variable's saved state."""

    identity: VariableId
    state_kind: str | None  # of the rule that kept it; None suits any rule of the snapshot's family
    arrays: dict[str, Any]
    entries: dict[str, float]  # in its counters, with STREAMS not relative to a position
    cuts: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    memberships: tuple[Membership, ...] | None = None
    was_pending: bool = False  # in the optimizer that saved it

    def skip_updates(self, count: int) -> None:
        """A frozen variable misses the steps' updates, and loses its partial sum."""
        for name in self.entries.keys() & {counters.FIRST_STEPS, counters.AVERAGE_STARTS}:
            self.entries[name] += count
        self.entries[counters.MARKS] = 0.0
        for name in ACCUMULATED:
            self.arrays.pop(name, None)

    def describe(self, key: int) -> Manifest:
        entry = {"key": key, "rule": self.state_kind, "arrays": list(self.arrays), **self.cuts}
        memberships = self.memberships and memberships_as_json(self.memberships)
        return self.identity.as_json() | entry | {"memberships": memberships}


class Links(NamedTuple):
    """The records whose own variables a checkpoint has restored so far."""

    records: Mapping[Any, Record] = FrozenDict()  # by the variable's key
    paths: Mapping[Record, str] = FrozenDict()  # of those variables


@dataclasses.dataclass(eq=False)
class Snapshot:
    rules: list[dict[str, Any]]  # each optimizer's "family" and "first_rate"
    shared: dict[str, Any]
    records: list[Record]
    scale_requests: list[ScaleRequest] = dataclasses.field(default_factory=list)
    patterns: Any = None  # from which the memberships were resolved
    by_position: bool = False  # format 1 has only the order and the shapes
    weights_loaded: bool = False  # whether the weights are in the same file
    weights_beside: frozenset[str] = frozenset()  # see `saving.weights_beside`
    from_stock: bool = False  # its records may hold more, or less, than ours would
    finalized: bool = False  # see `OptimizerState`
    schedule: tuple[float, ...] = ()  # two values of the learning rate's, if it had one
    links: Callable[[], Links] = Links


def of_stock(family: str, shared: dict[str, Any], records: list[Record]) -> Snapshot:
    """The state that was read from a stock optimizer."""
    return Snapshot([{"family": family, "first_rate": None}], shared, records, from_stock=True)


def spec_of(name: str, array: Any) -> list[Any]:
    return [name, tf.as_dtype(array.dtype).name, list(array.shape)]


def dumps(manifest: Manifest) -> str:
    return json.dumps(manifest, separators=(",", ":"))


def check_version(version: Any) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The saved optimizer state has format version {version}, but this tf_optim reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade tf_optim to load it."
        )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"The saved optimizer state has a damaged manifest: {error!r}") from None


def loads(text: str | bytes) -> Manifest:
    with _reading():
        manifest = json.loads(text)
        version = manifest["format"]
    check_version(version)
    return manifest


def parse(manifest: Manifest, arrays: Mapping[str, Any]) -> Snapshot:
    """Raises unless `arrays` are all that the manifest lists, so that nothing fails later."""
    is_old = manifest["format"] == 1
    with _reading():
        listed = _listed_in_format_1(manifest) if is_old else manifest["arrays"]
        specs = {name: (tf.as_dtype(dtype), tuple(shape)) for name, dtype, shape in listed}
    for name, (dtype, shape) in specs.items():
        if name not in arrays:
            raise ValueError(f"The saved optimizer state is damaged: it lacks '{name}'.")
        check_array(name, arrays[name], dtype, shape)
    with _reading():
        snapshot = (_from_format_1 if is_old else _from_format_2)(manifest, arrays)
        int(snapshot.shared[ITERATIONS])
    entries = [value for record in snapshot.records for value in record.entries.values()]
    if not np.isfinite(entries).all():
        raise ValueError("The saved optimizer state is damaged: a count or scale is not finite.")
    with _reading():
        for record in snapshot.records:
            _check_record(record, snapshot.patterns)
    return snapshot


def _check_record(record: Record, patterns: Any) -> None:
    """`patterns` has an entry for each group, so no membership can lie beyond it."""
    for group in (k for membership in record.memberships or () for k in membership.groups):
        if not 0 <= group < len(patterns):
            raise ValueError(f"'{record.identity.path}' is in group {group}, which does not exist")
    if any(size < 1 for name in record.cuts.keys() - {"axes"} for size in record.cuts[name]):
        raise ValueError(f"'{record.identity.path}' has blocks of size {record.cuts}")


def check_array(name: str, value: np.ndarray, dtype: tf.DType, shape: tuple[int, ...]) -> None:
    is_format = dtype not in (tf.float32, tf.float64) or value.dtype.kind != "f"
    if value.shape != shape or (is_format and value.dtype != dtype.as_numpy_dtype):
        raise ValueError(
            f"The optimizer's '{name}' is {dtype.name} of shape {shape}, but the value for it is "
            f"{value.dtype} of shape {value.shape}. Nothing was loaded."
        )


def memberships_as_json(memberships: tuple[Membership, ...]) -> list[Any]:
    return [[list(membership.groups), membership.decays] for membership in memberships]


def memberships_from(entry: Manifest) -> tuple[Membership, ...] | None:
    listed = entry["memberships"]
    return listed and tuple(Membership(tuple(map(int, own)), bool(d)) for own, d in listed)


def _cuts(entry: Manifest) -> dict[str, list[int]]:
    return {name: [int(entry[name][0]), int(entry[name][1])] for name in _CUTS if name in entry}


def _from_format_2(manifest: Manifest, arrays: Mapping[str, Any]) -> Snapshot:
    records = []
    for entry in manifest["variables"]:
        key, entries = entry["key"], entry.get("entries")
        if entries is None:
            number, row = entry["ledger"]
            entries = {n: arrays[f"{n}_{number}"][row] for n in manifest["ledgers"][number]}
            entries[counters.STREAMS] += key
        records.append(
            Record(
                VariableId.from_json(entry),
                entry["rule"],
                {name: arrays[f"{key}_{name}"] for name in entry["arrays"]},
                {name: float(value) for name, value in entries.items()},
                _cuts(entry),
                memberships_from(entry),
                was_pending=entry.get("waiting", False),
            )
        )
    requests = [
        ScaleRequest(
            Match(entry["patterns"]),
            tuple(map(VariableId.from_json, entry["variables"])),
            float(entry["stored"]),
        )
        for entry in manifest["scales"]
    ]
    rules = [{key: rule[key] for key in ("family", "first_rate")} for rule in manifest["rules"]]
    shared = {name: arrays[name] for name in manifest["shared"]}
    return Snapshot(
        rules,
        shared,
        records,
        requests,
        manifest["patterns"],
        manifest["by_position"],
        finalized=manifest.get("finalized") is True,
        schedule=tuple(map(float, manifest.get("schedule", ())))[:2],
    )


def _listed_in_format_1(manifest: Manifest) -> list[list[Any]]:
    if manifest["variables"] is None:
        return [[ITERATIONS, "int64", []]]
    listed = [[ITERATIONS, "int64", []], *(spec_of(*item) for item in COUNTERS.items())]
    listed += [[TUNER + name, "float64", shape] for name, shape in manifest["tuner"].items()]
    listed.append([counters.LR_SCALES, "float64", [len(manifest["variables"])]])
    for key, entry in enumerate(manifest["variables"]):
        for name, text in entry["arrays"].items():
            dtype, bracket, shape = text.partition("[")
            listed.append([f"{key}_{name}", dtype, json.loads(bracket + shape)])
    return listed


def entries_of_format_1(key: int, scale: float, gradient_sum: Any) -> dict[str, float]:
    """It had one start for all variables, and -1 for no scale."""
    return {
        counters.LR_SCALES: float(counters.encode_scale(None if scale < 0 else float(scale))),
        counters.STREAMS: float(key),
        **entries_from_the_start(gradient_sum),
    }


def entries_from_the_start(gradient_sum: Any) -> dict[str, float]:
    marked = gradient_sum is not None and bool(np.any(gradient_sum))
    return {counters.FIRST_STEPS: 0.0, counters.AVERAGE_STARTS: 0.0, counters.MARKS: float(marked)}


def _from_format_1(manifest: Manifest, arrays: Mapping[str, Any]) -> Snapshot:
    records = []
    for key, entry in enumerate(manifest["variables"] or ()):
        own = {name: arrays[f"{key}_{name}"] for name in entry["arrays"]}
        entries = entries_of_format_1(key, arrays[counters.LR_SCALES][key], own.get(GRADIENT_SUM))
        records.append(Record(VariableId.from_json(entry), None, own, entries, _cuts(entry)))
    others = MANIFEST, counters.LR_SCALES
    shared = {n: array for n, array in arrays.items() if not n[0].isdigit() and n not in others}
    rules = [{"family": manifest["family"], "first_rate": None}]
    return Snapshot(rules, shared, records, by_position=bool(records))
