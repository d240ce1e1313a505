"""Puts an optimizer back as it was, whatever has been built, set or trained since."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, views

_CONTAINERS = (list, dict, set)


@contextlib.contextmanager
def afterwards(roots: Sequence[Any]) -> Iterator[None]:
    """On leaving, `roots` have their attributes back, and so have their parts and variables.

    The values of the variables wait in main memory. Layers and the like are not looked into.
    """
    containers, variables = _reachable(roots)
    contents = [(each, _kind(each)(each)) for each in containers]
    values = [(variable, copy.copy(variable.numpy())) for variable in variables]
    try:
        yield
    finally:
        for container, content in contents:
            # The methods of the base class, since Keras's subclasses act on what is added.
            kind: Any = type(content)
            kind.clear(container)
            (list.extend if kind is list else kind.update)(container, content)
        for variable, value in values:
            variable.assign(value, read_value=False)


def _kind(value: Any) -> Any:
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def _reachable(roots: Sequence[Any]) -> tuple[list[Any], list[tf.Variable]]:
    containers, variables = [], []
    pending, seen = list(roots), dict[int, Any]()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if views.is_keras3_variable(value):
            pending.append(views.unwrap(value))
        elif views.is_mirrored(value):
            pending.extend(value.values)
        elif isinstance(value, tf.Variable):
            variables.append(value)
        elif isinstance(value, (*_CONTAINERS, tuple)):
            containers += [value] * bool(_kind(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
        if _is_part(value):
            pending.append(vars(value))
    return containers, variables


def _is_part(value: Any) -> bool:
    is_ours = type(value).__module__.startswith("tf_optim.")
    return (is_ours or compat.is_part_of_an_optimizer(value)) and hasattr(value, "__dict__")
