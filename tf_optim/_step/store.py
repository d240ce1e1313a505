"""Owns an optimizer's variables by name, and saves and restores them as a whole."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._rules.base import Rule, Tensors
from tf_optim._state.layout import Layout
from tf_optim._step import manifest, replicas

Initial = Callable[[], tf.Tensor]
MANIFEST = "manifest"
LEARNING_RATE = "learning_rate"  # a variable only while the rate is a number


def warn_afresh(reason: str) -> None:
    warnings.warn(f"Skipping the optimizer's state, because {reason}.", stacklevel=2)


class _ManifestInCheckpoint(tf.train.experimental.PythonState):
    """A checkpoint restores Python state before any tensor, so this can still refuse it."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    def serialize(self) -> str:
        self._store.warn_if_incomplete()
        return manifest.dumps(self._store.manifest)

    def deserialize(self, string_value: str | bytes) -> None:
        self._store.admit(manifest.loads(string_value))


class Store(tf.__internal__.tracking.Trackable):
    def __init__(self, rule: Rule) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.manifest = manifest.describe(rule, None)
        self._paths: list[str] = []
        self._resets: dict[str, Initial] = {}
        # What was loaded before the optimizer was built.
        self._awaited: manifest.Manifest | None = None
        self._held: dict[str, np.ndarray] = {}
        self.inherited: dict[str, Tensors] | None = None  # from `from_keras`, by variable's key
        self.optional = {LEARNING_RATE}  # what saved state may lack
        self._track_trackable(_ManifestInCheckpoint(self), MANIFEST)

    @property
    def built(self) -> bool:
        return self.manifest["variables"] is not None

    def add(self, name: str, variable: tf.Variable, initial: Initial | None = None) -> tf.Variable:
        self.variables[name] = variable
        if initial is not None:
            self._resets[name] = initial
        if name in self._held:
            replicas.assign(variable, self._held.pop(name))
        self._track_trackable(variable, name, overwrite=True)  # runs any deferred restore
        return variable

    def begin_build(self, rule: Rule, layouts: Sequence[Layout]) -> None:
        """Raises if state that was loaded earlier does not fit these layouts."""
        described, paths = manifest.describe(rule, layouts), [layout.path for layout in layouts]
        if self._awaited is not None:
            _refuse_difference(self._awaited, described, paths)
        self.manifest, self._paths, self._awaited = described, paths, None

    def warn_if_incomplete(self) -> None:
        restored = self._awaited is not None and self._awaited["variables"] is not None
        if self.inherited or restored:
            origin = "that were loaded" if restored else "that `from_keras` took over"
            warnings.warn(
                f"The slots {origin} are left out, because the optimizer is not "
                "built. Call `optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )

    def admit(self, saved: manifest.Manifest) -> None:
        """Raises if the saved state does not fit, and otherwise gets ready to receive it."""
        _refuse_difference(saved, self.manifest, self._paths)
        if not self.built:
            self._awaited, self._held, self.inherited = saved, {}, None
        elif saved["variables"] is None:  # saved before the first step
            for name, initial in self._resets.items():
                self.variables[name].assign(initial())

    def save(self, target: Any) -> None:
        """Writes to anything that takes arrays by name."""
        if not self._held:
            self.warn_if_incomplete()
        described = self._awaited if self._awaited and self._held else self.manifest
        target[MANIFEST] = np.frombuffer(manifest.dumps(described).encode(), np.uint8)
        for name, variable in self.variables.items():
            target[name] = variable.numpy()
        for name, value in self._held.items():
            target[name] = value

    def load(self, source: Mapping[str, Any]) -> None:
        """Reads what `save` wrote: all of it, or after an error or a warning none of it."""
        names = list(source.keys())
        if MANIFEST not in names:
            return warn_afresh("it was saved by another optimizer" if names else "none was saved")
        saved = manifest.loads(np.asarray(source[MANIFEST]).tobytes())
        if saved.get("family") != self.manifest["family"]:
            return warn_afresh(f"it was saved by another optimizer ({saved.get('family')})")
        _refuse_difference(saved, self.manifest, self._paths)
        values = {name: np.asarray(source[name]) for name in names if name != MANIFEST}
        for name, variable in self.variables.items():
            if name in values:
                check_array(name, values[name], variable)
            elif name not in self.optional and saved["variables"] is not None:
                raise ValueError(f"The saved optimizer state is damaged: it lacks '{name}'.")
        self.admit(saved)
        for name, value in values.items():
            if name in self.variables:
                self.variables[name].assign(value)
            elif not self.built and name != LEARNING_RATE:
                self._held[name] = value
        return None


def check_array(name: str, value: np.ndarray, variable: tf.Variable) -> None:
    is_format = variable.dtype != tf.float32 or value.dtype.kind != "f"
    if value.shape != tuple(variable.shape) or (
        is_format and value.dtype != variable.dtype.as_numpy_dtype
    ):
        raise ValueError(
            f"The optimizer's '{name}' is {variable.dtype.name} of shape {tuple(variable.shape)}, "
            f"but the value for it is {value.dtype} of shape {value.shape}. Nothing was loaded."
        )


def _refuse_difference(
    saved: manifest.Manifest, current: manifest.Manifest, paths: Sequence[str]
) -> None:
    difference = manifest.difference(saved, current, paths)
    if difference:
        raise ValueError(
            f"The saved optimizer state does not fit: {difference}. Load it into an optimizer "
            "with the same variables and settings, or load the weights without the optimizer."
        )
