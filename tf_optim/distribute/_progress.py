"""What a `fit` has built up beside the weights and the optimizer, as named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_COUNTS = ("best", "best_epoch", "wait", "cooldown_counter")  # each has some of these


def _variables(model: Any) -> dict[str, Any]:
    """The metrics, and the states of the random layers."""
    known = set(map(id, model.weights + model.metrics_variables))
    seeds = [variable for variable in model.variables if id(variable) not in known]
    return {f"variable {k}": v for k, v in enumerate(seeds + model.metrics_variables)}


def _monitors(callbacks: Sequence[Any]) -> dict[str, Any]:
    monitors = [callback for callback in callbacks if isinstance(callback, _MONITORS)]
    return {f"{type(each).__name__} {k} ": each for k, each in enumerate(monitors)}


def read(model: Any, callbacks: Sequence[Any]) -> dict[str, Any]:
    """Every worker must call this, since a metric is summed over them all."""
    values = {name: variable.numpy() for name, variable in _variables(model).items()}
    for prefix, callback in _monitors(callbacks).items():
        held = vars(callback)
        values |= {prefix + name: held[name] for name in _COUNTS if held.get(name) is not None}
        weights = held.get("best_weights") or ()
        values |= {f"{prefix}weight {k}": np.asarray(w) for k, w in enumerate(weights)}
    return values


def fits(values: Mapping[str, Any], model: Any) -> bool:
    saved = {name: value.shape for name, value in values.items() if name.startswith("variable")}
    return saved == {name: tuple(variable.shape) for name, variable in _variables(model).items()}


def write(values: Mapping[str, Any], model: Any, callbacks: Sequence[Any]) -> None:
    for name, variable in _variables(model).items():
        variable.assign(values[name])
    for prefix, callback in _monitors(callbacks).items():
        for name in _COUNTS:
            if prefix + name in values:
                setattr(callback, name, values[prefix + name].item())
        if f"{prefix}weight 0" in values:
            # HDF5 has no bfloat16, and reads it back as two opaque bytes.
            callback.best_weights = [
                np.asarray(values[f"{prefix}weight {k}"]).view(tf.as_dtype(w.dtype).as_numpy_dtype)
                for k, w in enumerate(model.weights)
            ]
