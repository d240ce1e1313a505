"""Decides, by their names, which variable something that was saved belongs to.

A path and a shape decide. Keras numbers its automatic names anew in each model, so paths that
differ only by those numbers are paired where the whole list agrees. Values break a tie that the
names leave open, or show that the whole list was loaded as it was saved. Whatever could still
belong to either of two variables goes to neither.
"""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tf_optim._checkpoint.identity import VariableId

_LEAST_AGREEMENT = 0.85  # of the signs of weights that are taken for the saved ones
_Class = tuple[list[int], list[int]]  # positions among the saved, and among the current


class Evidence(NamedTuple):
    whole_list: bool = False  # the current variables are the first that the saved ones meet
    by_values: bool = False  # values may pair different paths, which is never so for settings
    weights_loaded: bool = False  # the weights came from the same file
    same_order: bool = False  # equal paths are in their saved order


class Pairing(NamedTuple):
    pairs: dict[int, int]  # position among the current -> position among the saved
    ambiguous: set[int]  # current ones that something saved might have belonged to
    renumbering: "Renumbering"


def unnumbered(path: str | None) -> str:
    return _numbered_parts(path or "")[-1][0]


def _numbered_parts(path: str) -> list[tuple[str, int]]:
    """ "a_2/b" has the parts ("a", 2) and ("a/b", 0)."""
    parts, stem = [], ""
    for part in path.split("/"):
        number = re.search(r"_(\d{1,9})$", part)
        stem += "/" + (part[: number.start()] if number else part)
        parts.append((stem, int(number[1]) if number else 0))
    return parts


def _without_model_name(paths: list[str], others: list[str]) -> list[str]:
    """tf_keras starts a subclassed model's paths with its name, except when it loads the model."""
    if len({path.partition("/")[0] for path in paths}) != 1 or not others:
        return paths
    shorter = [path.partition("/")[2] for path in paths]
    own, wanted = set(map(unnumbered, shorter)), set(map(unnumbered, others))
    fits = all("/" in path for path in shorter) and (own <= wanted or wanted <= own)
    return shorter if fits and wanted.isdisjoint(map(unnumbered, paths)) else paths


class Renumbering:
    """By how much the numbers of automatic names have moved, as far as earlier pairs show."""

    def __init__(self, offsets: dict[str, frozenset[int]] | None = None) -> None:
        self._offsets = offsets or {}

    def __or__(self, other: "Renumbering") -> "Renumbering":
        return Renumbering(self._offsets | other._offsets)

    def with_pairs(self, paths: Iterable[tuple[str, str]]) -> "Renumbering":
        offsets = dict(self._offsets)
        for old, new in (map(_numbered_parts, pair) for pair in paths):
            if old[-1][0] == new[-1][0]:
                for (stem, before), (_, now) in zip(old, new, strict=True):
                    offsets[stem] = offsets.get(stem, frozenset()) | {now - before}
        return Renumbering(offsets)

    @property
    def has_moved(self) -> bool:
        return any(any(offsets) for offsets in self._offsets.values())

    @property
    def is_consistent(self) -> bool:
        return all(len(offsets) == 1 for offsets in self._offsets.values())

    def now(self, path: str) -> tuple[tuple[str, int], ...] | None:
        """The parts of a saved path in the present model, if every layer's offset is known."""
        *layers, leaf = _numbered_parts(path)
        offsets = [self._offsets.get(stem, frozenset()) for stem, _ in layers]
        if not layers or any(len(each) != 1 for each in offsets):
            return None
        pairs = zip(layers, offsets, strict=True)
        return (*((stem, number + min(each)) for (stem, number), each in pairs), leaf)

    def present_path(self, path: str | None) -> str | None:
        parts = self.now(path) if path and self.has_moved else None
        names = (stem.rpartition("/")[2] + f"_{n}" * (n != 0) for stem, n in parts or ())
        return "/".join(names) or path


def pair(
    saved: Sequence[VariableId],
    current: Sequence[VariableId],
    evidence: Evidence,
    renumbering: Renumbering,
) -> Pairing:
    return _Matcher(saved, current, evidence, renumbering).run()


class _Matcher:
    def __init__(
        self,
        saved: Sequence[VariableId],
        current: Sequence[VariableId],
        evidence: Evidence,
        renumbering: Renumbering,
    ) -> None:
        self._saved, self._current = saved, current
        self._evidence, self._renumbering = evidence, renumbering
        self._old_paths = [identity.path or "" for identity in saved]
        self._new_paths = [identity.path or "" for identity in current]
        self._old_paths = _without_model_name(self._old_paths, self._new_paths)
        self._new_paths = _without_model_name(self._new_paths, self._old_paths)
        self._old, self._new = (
            [tuple(_numbered_parts(path)) for path in paths]
            for paths in (self._old_paths, self._new_paths)
        )
        self._certain: set[int] = set()  # saved ones whose present path is known, and in `_old`
        self._pairs: dict[int, int] = {}
        self._rename()

    def run(self) -> Pairing:
        if self._evidence.by_values:
            self._add(self._by_position())
            self._add(self._by_moved_numbers())
            self._add(self._by_exchanged_numbers())
        self._add(self._by_name())
        if self._evidence.by_values:
            self._add(self._by_values())
        self._add(self._by_order())
        self._add(self._by_equal_paths())
        self._add(self._renamed())
        by_path = self._classes(lambda parts, identity: (parts, identity.shape))
        ambiguous = {k for _, new in by_path + self._open_classes() for k in new}
        return Pairing(self._pairs, ambiguous, self._renumbering)

    def _add(self, found: dict[int, int]) -> None:
        """Each new pair may show how other names have moved."""
        while found:
            self._pairs |= found
            paths = ((self._old_paths[j], self._new_paths[k]) for k, j in found.items())
            self._renumbering = self._renumbering.with_pairs(paths)
            self._rename()
            found = self._by_name()

    def _rename(self) -> None:
        for j, path in enumerate(self._old_paths):
            parts = self._renumbering.now(path)
            self._old[j] = parts or tuple(_numbered_parts(path))
            (self._certain.add if parts else self._certain.discard)(j)

    def _classes(
        self, key: Callable[[tuple[tuple[str, int], ...], VariableId], Hashable], open: bool = False
    ) -> list[_Class]:
        """The unpaired that have the same key, where there are both saved and current ones."""
        found: dict[Hashable, _Class] = collections.defaultdict(lambda: ([], []))
        excluded = {*self._pairs.values(), *(self._certain if open else ())}
        for j, identity in enumerate(self._saved):
            if j not in excluded and identity.path is not None:
                found[key(self._old[j], identity)][0].append(j)
        for k, identity in enumerate(self._current):
            if k not in self._pairs:
                found[key(self._new[k], identity)][1].append(k)
        return [both for both in found.values() if all(both)]

    def _open_classes(self) -> list[_Class]:
        """Those whose paths may differ by their numbers."""
        return self._classes(lambda parts, identity: (parts[-1][0], identity.shape), open=True)

    def _by_position(self) -> dict[int, int]:
        """Keras loads weights by position, whatever the names. This shows that it has done so."""
        before, now = (
            [(each.shape, each.fingerprint) for each in side]
            for side in (self._saved, self._current)
        )
        told = [each.fingerprint for each in self._saved if each.has_distinct_values]
        is_same = before == now and 0 < len(told) == len(set(told))
        has_loaded = self._evidence.weights_loaded and self._evidence.whole_list
        return {k: k for k in range(len(now))} if is_same and has_loaded else {}

    def _by_name(self) -> dict[int, int]:
        # Where each side has numbers that the other lacks, equal paths may be chance.
        doubtful: set[int] = set()
        for old, new in self._open_classes():
            before, now = {self._old[j] for j in old}, {self._new[k] for k in new}
            if not (before <= now or now <= before):
                doubtful.update(old)
        classes = self._classes(lambda parts, identity: (parts, identity.shape))
        classes = [(old, new) for old, new in classes if old[0] not in doubtful]
        found = {new[0]: old[0] for old, new in classes if len(old) == len(new) == 1}
        return found | self._among_equal_paths([c for c in classes if len(c[0] + c[1]) > 2])

    def _among_equal_paths(self, classes: list[_Class]) -> dict[int, int]:
        """By values; then beside a pair in one layer, as a bias is to its kernel; then by order."""
        found = {k: j for old, new in classes for k, j in self._equal_values(old, new)}
        class_of = {k: set(old) for old, new in classes for k in new}
        used, anchors = set(found.values()), list(found.items())
        layers = [path.rpartition("/")[0] for path in self._old_paths]
        for k, j in anchors:
            for step in (-1, 1):
                is_open = k + step not in found and j + step in class_of.get(k + step, set()) - used
                if is_open and layers[j] and layers[j] == layers[j + step]:
                    found[k + step] = j + step
                    used.add(j + step)
                    anchors.append((k + step, j + step))
        if self._evidence.same_order and not found:
            even = [(old, new) for old, new in classes if len(old) == len(new)]
            found = {k: j for old, new in even for k, j in zip(new, old, strict=True)}
        return found

    def _equal_values(self, old: list[int], new: list[int]) -> Iterator[tuple[int, int]]:
        sides: dict[str | None, _Class] = collections.defaultdict(lambda: ([], []))
        for j in old:
            if self._saved[j].has_distinct_values:
                sides[self._saved[j].fingerprint][0].append(j)
        for k in new:
            sides[self._current[k].fingerprint][1].append(k)
        return (
            (now[0], before[0]) for before, now in sides.values() if len(before) == len(now) == 1
        )

    def _by_values(self) -> dict[int, int]:
        return {k: j for old, new in self._open_classes() for k, j in self._equal_values(old, new)}

    def _by_moved_numbers(self) -> dict[int, int]:
        """Equal paths are chance if the values show one shift, and the names fit that as well."""
        found = self._by_values()
        paths = ((self._old_paths[j], self._new_paths[k]) for k, j in found.items())
        shifted = self._renumbering.with_pairs(paths)
        if not (shifted.has_moved and shifted.is_consistent):
            return {}
        present = {(parts, now.shape) for parts, now in zip(self._new, self._current, strict=True)}
        gain = sum(
            ((shifted.now(path) or parts, saved.shape) in present)
            - ((parts, saved.shape) in present)
            for path, parts, saved in zip(self._old_paths, self._old, self._saved, strict=True)
        )
        return found if gain >= 0 else {}

    def _by_exchanged_numbers(self) -> dict[int, int]:
        """Keras may give the same automatic names out in another order when it loads a model."""
        if not (self._evidence.weights_loaded and self._evidence.whole_list):
            return {}
        found: dict[int, int] = {}
        for old, new in self._open_classes():
            pairs = dict(self._equal_values(old, new))
            is_exchanged = any(self._new[k] != self._old[j] for k, j in pairs.items())
            found |= pairs if is_exchanged and len(pairs) == len(old) == len(new) else {}
        return found

    def _by_order(self) -> dict[int, int]:
        """Renumbered paths, where each class has as many saved as current."""
        classes = self._open_classes()
        if not (self._evidence.whole_list or self._renumbering.has_moved):
            return {}
        found: dict[int, int] = {}
        for old, new in classes:
            is_ordered = self._evidence.same_order or len({self._old[j] for j in old}) == len(old)
            if len(old) != len(new) or not is_ordered:
                return {}
            ranked = sorted(new, key=self._new.__getitem__), sorted(old, key=self._old.__getitem__)
            found |= dict(zip(*ranked, strict=True))
        # Once other pairs have shown that the numbers moved, a whole list needs no more proof.
        is_whole = len(self._pairs | found) == len(self._saved) == len(self._current)
        is_proven = is_whole and self._renumbering.has_moved
        return found if is_proven or not self._are_other_weights(found) else {}

    def _by_equal_paths(self) -> dict[int, int]:
        """The numbers have not moved after all: some layers were frozen, and others unfrozen."""
        classes = self._classes(lambda parts, identity: (parts, identity.shape))
        found = {new[0]: old[0] for old, new in classes if len(old) == len(new) == 1}
        return {} if self._are_other_weights(found) else found

    def _renamed(self) -> dict[int, int]:
        """Names say nothing of what is left, but it is the same list of weights."""
        used = set(self._pairs.values())
        old = [j for j in range(len(self._saved)) if j not in used and not self._saved[j].key]
        new = [k for k in range(len(self._current)) if k not in self._pairs]
        before = [(self._saved[j].shape, self._saved[j].fingerprint) for j in old]
        now = [(self._current[k].shape, self._current[k].fingerprint) for k in new]
        is_known = any(self._saved[j].has_distinct_values for j in old)
        if not (self._evidence.whole_list and self._evidence.by_values and is_known):
            return {}
        if collections.Counter(before) != collections.Counter(now):
            return {}
        told = [self._saved[j].fingerprint for j in old if self._saved[j].has_distinct_values]
        is_ordered = before == now and (self._evidence.same_order or len(set(told)) == len(told))
        return dict(zip(new, old, strict=True) if is_ordered else self._equal_values(old, new))

    def _are_other_weights(self, pairs: dict[int, int]) -> bool:
        """Tells layers that are numbered anew from other layers of the same shapes."""
        if not self._evidence.weights_loaded:
            return False
        agreements: list[bool] = []
        for old, new in ((self._saved[j], self._current[k]) for k, j in pairs.items()):
            if old.signs and new.signs:
                signs = zip(old.signs, new.signs, strict=False)
                agreements += [a == b for a, b in signs if "0" not in (a, b)]
            elif old.has_distinct_values and new.has_distinct_values:  # saved by release 0.2
                agreements.append(old.fingerprint == new.fingerprint)
        return sum(agreements) < _LEAST_AGREEMENT * len(agreements)
