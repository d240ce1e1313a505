"""Makes the variables that a subclass creates part of the optimizer's state."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import compat, views
from tf_optim._checkpoint.restore import DeferredRestore
from tf_optim._state.state import EXTRA, Initial


class SubclassState:
    """A variable that was made for a weight follows that weight. Any other goes by its order."""

    def __init__(self, restore: DeferredRestore) -> None:
        self._restore = restore
        self._pending: list[tuple[Any, str, Any]] = []
        self._uses: collections.Counter[tuple[str, str]] = collections.Counter()
        self._free = 0
        self._seen = 0  # variables in the front end's own list
        self.is_building = False

    def add(self, weight: Any, name: str, variable: Any) -> None:
        key = views.key_of(weight), name
        self._uses[key] += 1
        suffix = f".{self._uses[key]}" if self._uses[key] > 1 else ""
        self._pending.append((weight, name.replace("/", ".") + suffix, variable))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Saved values arrive after this, so that a `build` cannot write over them."""
        before, self.is_building = self.is_building, True
        try:
            with compat.outside_traces():
                yield
        finally:
            self.is_building = before

    def collect(self, listed: Sequence[Any]) -> None:
        """`listed` is the front end's own list of the optimizer's variables."""
        if self.is_building or (not self._pending and len(listed) == self._seen):
            return
        state, added = self._restore.state, {}
        pending, self._pending, self._seen = self._pending, [], len(listed)
        for weight, name, variable in pending:
            var_state = state.find(weight)
            if var_state is not None:
                added[state.add_extra(var_state, name, views.unwrap(variable))] = var_state.variable
        known = {id(variable) for variable in state.variables.values()}
        for variable in map(views.unwrap, filter(views.is_variable, tf.nest.flatten(listed))):
            if id(variable) not in known:
                name, self._free = f"{EXTRA}{self._free}", self._free + 1
                state.share(name, variable)
                known.add(id(variable))
                added[name] = None
        with compat.outside_traces():
            for name, weight in added.items():
                state.set_initial(name, _as_it_started(state.variables[name], weight))
            self._restore.fill_extras(list(added))


def _as_it_started(variable: tf.Variable, weight: tf.Variable | None) -> Initial:
    """What a reset assigns. It keeps no copy of an array that is constant, or is the weights."""
    if not tf.executing_eagerly():
        return lambda: views.local(variable).initial_value
    value = tf.convert_to_tensor(views.local(variable))
    array = np.asarray(value)
    if array.size and np.all(array == array.flat[0]):
        return functools.partial(tf.fill, value.shape, tf.constant(array.flat[0], value.dtype))
    if weight is not None and np.array_equal(array, views.local(weight).numpy()):
        return lambda: tf.convert_to_tensor(views.local(weight))
    return lambda: value
