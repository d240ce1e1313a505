"""The state as a plain list, which is how tf_keras saves it to an .h5 file."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import replicas, views
from tf_optim._checkpoint import positional, saving, snapshot
from tf_optim._checkpoint.identity import VariableId
from tf_optim._keras.optimizer import Optimizer
from tf_optim._state.state import ITERATIONS, LEARNING_RATE


def listed_in(manifest: snapshot.Manifest) -> list[Any]:
    """The name, dtype and shape of each array in the list."""
    return [spec for spec in manifest.get("arrays", ()) if not spec[0].endswith(LEARNING_RATE)]


class WeightList(Optimizer):
    _slot_aliases: dict[str, str] = {}  # our slots' names in OptimizerV2, where they differ

    def _stored_name(self, slot_name: str) -> str:
        return {stock: ours for ours, stock in self._slot_aliases.items()}.get(slot_name, slot_name)

    def _weight_list(self) -> list[tf.Variable]:
        self._exchange_local_sums()
        return [v for name, v in self._saved_arrays().items() if not name.endswith(LEARNING_RATE)]

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assigns a value to each of `weights`, or raises and assigns none."""
        self._set_weights_and(list(weights), [])

    def _set_weights_and(self, weights: list[Any], more: list[tf.Variable]) -> None:
        """`more` are a wrapper's variables, whose values come last if they are there at all."""
        loading = any(type(value).__module__.startswith("h5py.") for value in weights)
        values, saved_groups = saving.as_arrays(weights), self._saved_groups
        names = [w.name.rpartition("/")[2].removesuffix(":0") for w in weights] if loading else []
        if "iter" in names and saved_groups is None and self._is_built:
            return self._load_stock_slots(names, values)
        if not self._is_built and len(values) in (0, len(more)):
            return
        # An .h5 file has a plain list, and the config beside it says what that is.
        manifest = saved_groups.config.get("state", {}) if saved_groups else {}
        listed = listed_in(manifest)
        is_described = listed and len(values) - len(listed) in (0, len(more))
        if not is_described or (self._is_built and not loading):
            return self._set_weights_in_order(values, more)
        arrays = {name: value for (name, _, _), value in zip(listed, values, strict=False)}
        shared = [name for name in manifest["shared"] if name in arrays]
        saved = snapshot.parse({**manifest, "arrays": listed, "shared": shared}, arrays)
        scale = list(zip(more, values[len(listed) :], strict=False))
        for variable, value in scale:
            snapshot.check_array(variable.name, value, variable.dtype, ())
        saved.weights_loaded = loading
        self._load(saved)
        return self._get_state().execute(op for pair in scale for op in replicas.assign(*pair))

    def _set_weights_in_order(self, values: list[Any], more: list[tf.Variable]) -> None:
        own = self._get_state().variables
        variables = [v for name, v in own.items() if not name.endswith(LEARNING_RATE)]
        has_scale = more and values and values[-1].dtype.kind == "i" and not values[-1].shape
        end = len(values) - (len(more) if has_scale else 0)
        positional.assign_with_training_weights(
            self._get_state(), variables, values[:end], list(zip(more, values[end:], strict=False))
        )

    def _has_state_to_describe(self) -> bool:
        """The counters alone are among `weights`, which an .h5 file lists without names."""
        return super()._has_state_to_describe() or (
            bool(self._restore.state.shared)
            and not (self._saved_groups and self._saved_groups.known)
        )

    def _state_in_config(self) -> dict[str, Any]:
        return self._manifest()

    def _load_stock_slots(self, names: list[str], values: list[Any]) -> None:
        """Takes the file of a stock OptimizerV2, whose names end in "iter" or in a slot's name."""
        by_slot: dict[str, list[Any]] = {}
        for name, value in zip(names, values, strict=True):
            by_slot.setdefault(self._stored_name(name), []).append(value)
        count, variables = by_slot.pop("iter")[0], self._get_state().candidates.variables
        shapes = [tuple(variable.shape) for variable in variables]
        for name, arrays in by_slot.items():
            if [array.shape for array in arrays] != shapes:
                raise ValueError(f"The saved slots '{name}' do not fit the model's variables.")
        records = [
            snapshot.Record(
                VariableId(None, None, key=views.key_of(variable)),
                None,
                {name: arrays[k] for name, arrays in by_slot.items()},
                snapshot.entries_from_the_start(None),
            )
            for k, variable in enumerate(variables)
        ]
        shared = {ITERATIONS: np.int64(count)}
        self._load(snapshot.of_stock(self._config.rule.family, shared, records))
