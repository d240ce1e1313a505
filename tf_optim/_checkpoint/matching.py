"""Decides which variable something that was saved belongs to.

No one key is enough, so the evidence is taken from the strongest to the weakest: a link to the
variable itself, a fingerprint of its values, its path, and its path with other numbers in it.
Whatever could belong to either of two variables is paired with neither.
"""

import collections
import re
import uuid
import zlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import views

_SAMPLES = 64
_PROCESS = uuid.uuid4().hex
_BLANK = "="  # starts the fingerprint of zeros or ones, which many variables start with


class VariableId(NamedTuple):
    """A part that is None is unknown."""

    path: str | None
    shape: tuple[int, ...] | None
    fingerprint: str | None = None  # "<dtype>:<hash>"
    key: str | None = None  # of the living variable; never saved

    def as_json(self) -> dict[str, Any]:
        shape = None if self.shape is None else list(self.shape)
        return {"path": self.path, "shape": shape, "fingerprint": self.fingerprint}

    @classmethod
    def from_json(cls, entry: Any) -> "VariableId":
        path, shape, fingerprint = entry.get("path"), entry["shape"], entry.get("fingerprint")
        if not all(isinstance(text, str | None) for text in (path, fingerprint)):
            raise TypeError(f"a path or fingerprint is not text: {entry!r:.200}")
        return cls(path, None if shape is None else tuple(map(int, shape)), fingerprint)


def identify(variable: Any) -> VariableId:
    shape = tuple(variable.shape)
    return VariableId(
        views.path_of(variable), shape, _fingerprint(variable), views.key_of(variable)
    )


def lasting_key(variable: Any) -> str:
    """A key that can be pickled. In another process it means nothing."""
    return _PROCESS + views.key_of(variable)


def in_this_process(identity: VariableId) -> VariableId:
    key = identity.key or ""
    return identity._replace(key=key.removeprefix(_PROCESS) if key.startswith(_PROCESS) else None)


def _fingerprint(variable: Any) -> str | None:
    """A hash of a few evenly spread elements, or None if the variable has no value yet."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return None
    with tf.init_scope():
        held = views.local(views.unwrap(variable))
        held = held.values[0] if views.is_mirrored(held) else held
        size = held.shape.num_elements()
        # An odd stride visits different columns of a table.
        stride = max(size // _SAMPLES, 1) | 1
        try:
            with tf.device(held.device):
                # After a gather, a plain read would copy the whole variable.
                tf.raw_ops.DisableCopyOnRead(resource=held.handle)
                values = tf.raw_ops.ReadVariableOp(resource=held.handle, dtype=_stored_dtype(held))
                flat = tf.raw_ops.Reshape(tensor=values, shape=[size])
                sample = tf.raw_ops.StridedSlice(
                    input=flat, begin=[0], end=[size], strides=[stride]
                )
                sample = sample.numpy()
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None
    is_blank = bool(np.all(sample == 0) or np.all(sample == 1))
    return f"{sample.dtype.name}:{_BLANK * is_blank}{zlib.crc32(sample.tobytes()):08x}"


def _stored_dtype(variable: tf.Variable) -> tf.DType:
    """Under tf_keras's mixed precision, `dtype` may be the one that reads are cast to."""
    return variable.true_dtype if hasattr(type(variable), "true_dtype") else variable.dtype


class Evidence(NamedTuple):
    """How far the weaker kinds of evidence can be trusted."""

    # The variables hold the values that they were saved with, so another fingerprint rules one out.
    values_loaded: bool = False
    # Paths may differ by their numbers, as `dense_3` becomes `dense_7` in another process.
    renumbered: bool = False
    # The list is probably the same, so its order decides between equal or overlapping paths.
    same_list: bool = False


class Pairing(NamedTuple):
    pairs: dict[int, int]  # position among the current -> position among the saved
    ambiguous: set[int]  # current ones that something saved might have belonged to
    certain: bool  # whether links and fingerprints account for everything that could be paired
    values_loaded: bool


def pair(
    saved: Sequence[VariableId],
    current: Sequence[VariableId],
    evidence: Evidence,
    *,
    values_were_saved: bool = False,
    linked_only: Collection[str] = (),
) -> Pairing:
    """Pairs what was saved with the current variables.

    `values_were_saved` says that the weights are in the same file. `linked_only` has the keys of
    variables that a checkpoint restores. It links those that had state, so paths do not count.
    """
    pairs: dict[int, int] = {}
    keys = {identity.key: k for k, identity in enumerate(current)}
    for j, identity in enumerate(saved):
        k = keys.get(identity.key) if identity.key else None
        if k is not None and identity.shape in (None, current[k].shape):
            pairs[k] = j

    def classes(
        key: Callable[[VariableId], Hashable], barred: Collection[str] = ()
    ) -> list[tuple[list[int], list[int]]]:
        """The unpaired, saved and current, that have the same key."""
        found: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(
            lambda: ([], [])
        )
        used = set(pairs.values())
        for j, identity in enumerate(saved):
            if j not in used and identity.path is not None and identity.key not in linked_only:
                found[key(identity)][0].append(j)
        for k, identity in enumerate(current):
            if k not in pairs and identity.key not in barred:
                found[key(identity)][1].append(k)
        return [both for both in found.values() if all(both)]

    linked, ambiguous = len(pairs), set()
    for old, new in classes(lambda i: (i.shape, i.fingerprint)):
        fingerprint = saved[old[0]].fingerprint
        if fingerprint and _BLANK not in fingerprint:
            pairs |= {new[0]: old[0]} if len(old) == len(new) == 1 else {}
            ambiguous |= set(new)
    seen = len(pairs) > linked  # so the weights have arrived
    # Otherwise one match may be a weight that never moved, in a model that is merely built alike.
    paths = [collections.Counter(identity.path for identity in side) for side in (saved, current)]
    strict = evidence.values_loaded or (seen and (values_were_saved or paths[0] != paths[1]))
    if seen and not strict and not evidence.same_list:
        evidence = evidence._replace(renumbered=False)
    certain = not classes(lambda i: i.shape)

    # Values cannot be compared across dtypes.
    dtypes = {i.fingerprint.split(":")[0] for i in (*saved, *current) if i.fingerprint}
    comparable = {d for d in dtypes if all(_has_dtype(side, d) for side in (saved, current))}

    def kind(identity: VariableId) -> Hashable:
        known = strict and identity.fingerprint and identity.fingerprint.split(":")[0] in comparable
        return _stem(identity.path or ""), identity.shape, identity.fingerprint if known else None

    for old, new in classes(kind, barred=linked_only):
        found = _by_path({j: saved[j] for j in old}, {k: current[k] for k in new}, evidence)
        pairs |= found
        if len(found) < min(len(old), len(new)):
            ambiguous |= set(new)
    return Pairing(pairs, ambiguous - pairs.keys(), certain, strict)


def _has_dtype(identities: Sequence[VariableId], dtype: str) -> bool:
    return any((i.fingerprint or "").startswith(f"{dtype}:") for i in identities)


def _stem(path: str) -> str:
    return re.sub(r"_\d+(?=/|$)", "", path)


def _numbers(path: str | None) -> list[int]:
    found = (re.search(r"_(\d+)$", part) for part in (path or "").split("/"))
    return [int(number[1]) if number else 0 for number in found]


def _by_path(
    old: dict[int, VariableId], new: dict[int, VariableId], evidence: Evidence
) -> dict[int, int]:
    """Pairs within one class, whose paths differ by their numbers at most."""
    before, now = (collections.Counter(i.path for i in side.values()) for side in (old, new))
    repeats = max(*before.values(), *now.values()) > 1
    if len(old) == len(new) and (evidence.same_list or not repeats):
        shifted = evidence.renumbered and (evidence.same_list or before.keys().isdisjoint(now))
        if before == now or shifted:
            ranked = [sorted(side, key=lambda k: _numbers(side[k].path)) for side in (new, old)]
            return dict(zip(*ranked, strict=True))
    if not (before.keys() <= now.keys() or now.keys() <= before.keys()):
        return {}  # the numbers have moved, so equal paths may be chance
    once = {i.path: j for j, i in old.items() if before[i.path] == now[i.path] == 1}
    return {k: once[i.path] for k, i in new.items() if i.path in once}
