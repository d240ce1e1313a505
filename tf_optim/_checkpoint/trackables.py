"""An optimizer's state in a `tf.train.Checkpoint`.

Its arrays and its manifest hang below one node. Each variable that is in the same checkpoint also
gets an empty slot on that node, which records whose state is whose. A restore does not assign by
name: a `Receiver` reads all of it, and hands it to the same code that loads any other file.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import tensorflow as tf

from tf_optim._base import compat, views
from tf_optim._checkpoint import messages, snapshot
from tf_optim._checkpoint.snapshot import MANIFEST, Links, Manifest, Record, Snapshot
from tf_optim._state.state import OptimizerState

PREFIX = "tf_optim_"  # of the node's name, which ends in the rule's family


class Saveable(Protocol):
    """An optimizer."""

    def _get_state(self) -> OptimizerState: ...

    def _saved_arrays(self) -> dict[str, tf.Variable]: ...

    def _manifest(self) -> Manifest: ...

    def _exchange_local_sums(self) -> None: ...

    def _load(self, saved: Snapshot, restore: compat.Restore | None = None) -> None: ...


class _Text(tf.train.experimental.PythonState):
    """A checkpoint restores Python state before any tensor, so an error here changes nothing."""

    def __init__(self, write: Callable[[], str], read: Callable[[Any], None]) -> None:
        self._write, self._read = write, read

    def serialize(self) -> str:
        return self._write()

    def deserialize(self, string_value: str | bytes) -> None:
        self._read(string_value)


class Fixed(compat.Branch):
    """A node with given children."""

    def __init__(self, children: Callable[[], dict[str, Any]], lookup: Any = None) -> None:
        self._children, self._find = children, lookup

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        return self._children()

    def restored_child(self, name: str, children: Mapping[str, Any]) -> Any:
        return self._find(name, children) if self._find else children.get(name)


class Node(compat.Branch):
    def __init__(self, owner: Saveable) -> None:
        self._owner = owner
        self._manifest = _Text(self._serialize, lambda text: None)
        self._exported = compat.ExportedText(lambda: snapshot.dumps(owner._manifest()))
        self._linked: list[int] = []  # for each slot, its variable's position
        self.restore: compat.Restore | None = None  # the latest
        # TensorFlow cannot load the slots of anything but its own optimizers from a SavedModel.
        self.for_export = Fixed(lambda: self.checkpoint_children(True))
        self._receiver: Receiver | None = None

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        children = {
            MANIFEST: self._exported if exporting else self._manifest,
            **self._owner._saved_arrays(),
        }
        if self.restore is not None:
            self.restore.count_as_restored(children.values())
        return children

    def get_slot_names(self) -> list[str]:
        self._linked = []
        return ["state"]

    def get_slot(self, trackable: Any, name: str) -> Any:
        var_state = self._owner._get_state().find(trackable) if _has_key(trackable) else None
        if var_state is None:
            return None
        self._linked.append(var_state.spec.index)
        return compat.Trackable()

    def _serialize(self) -> str:
        # A checkpoint serializes Python state before it reads any variable.
        self._owner._exchange_local_sums()
        return snapshot.dumps(self._owner._manifest() | {"linked": self._linked})

    def stock_counter(self) -> Any:
        """Stands for the counter of a stock optimizer in the checkpoint that is being restored.

        A stock loss-scaling wrapper has one too, beside the state of ours that it holds.
        """
        before = self.restore

        def warn_unless_restored() -> None:
            if self.restore is before:
                messages.skipping("it was saved by another optimizer")

        self._probe = compat.RestoreProbe(warn_unless_restored)
        return self._probe

    def receiver(self) -> "Receiver":
        self._receiver = Receiver(self._owner, self)  # a restore holds its objects weakly
        return self._receiver


class Receiver(compat.Branch):
    def __init__(self, owner: Saveable, node: Node) -> None:
        self._owner, self._node = owner, node
        self._manifest = _Text(str, self._receive)

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        return {MANIFEST: self._manifest}

    def _receive(self, text: str | bytes) -> None:
        manifest, restore = snapshot.loads(text), compat.Restore(self)
        saved = snapshot.parse(manifest, restore.read())
        records = dict(enumerate(saved.records))
        pairs = zip(manifest.get("linked", ()), restore.slot_owners, strict=False)
        nodes = {node: records[position] for position, node in pairs if position in records}
        saved.links = _LinkReader(restore.objects, nodes)
        self._owner._load(saved, restore)
        self._node.restore = restore


def _has_key(trackable: Any) -> bool:
    return views.is_variable(trackable) and not compat.is_sharded(trackable)


class _LinkReader:
    """A restore goes on binding objects as they are created, so the links may grow."""

    def __init__(self, objects: Mapping[int, Any], records: Mapping[int, Record]) -> None:
        self._objects, self._records = objects, records
        self._count, self._links = -1, Links()

    def __call__(self) -> Links:
        if self._count != len(self._objects):
            self._count = len(self._objects)
            owners = ((self._objects.get(node), record) for node, record in self._records.items())
            found = [(owner, record) for owner, record in owners if _has_key(owner)]
            paths = {record: views.path_of(owner) for owner, record in found}
            self._links = Links({views.key_of(owner): record for owner, record in found}, paths)
        return self._links
