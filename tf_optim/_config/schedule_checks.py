"""Checks of the arguments of learning rate schedules, ours and Keras's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tf_optim._base import checks


def check_amount(name: str, value: Any) -> float:
    return checks.number(name, value, at_least=0)


def check_step(name: str, value: Any, at_least: int = 0) -> int:
    """Also takes a whole float, since people write 1e5 steps."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return checks.integer(name, value, at_least=at_least, at_most=2**53)


def check_length(name: str, value: Any) -> int:
    return check_step(name, value, at_least=1)


def check_each(check: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    def check_all(name: str, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple):
            raise ValueError(f"`{name}` must be a list. Received: {name}={values!r}")
        return tuple(check(name, value) for value in values)

    return check_all


def check_boundaries(boundaries: Sequence[int]) -> None:
    if any(first >= second for first, second in itertools.pairwise(boundaries)):
        raise ValueError(f"`boundaries` must increase. Received: {list(boundaries)}")
