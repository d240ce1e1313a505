"""Checks of arguments, whose errors name the argument and the value."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

BACKENDS = ("auto", "native", "portable")


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def number(
    name: str,
    value: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> float:
    """Returns `value` as a finite float within the given bounds."""
    if not is_number(value):
        raise ValueError(f"`{name}` must be a number. Received: {name}={value!r}")
    if not (at_least <= value <= at_most and above < value < below):
        bounds = {">=": at_least, ">": above, "<=": at_most, "<": below}
        wanted = "".join(f" and {s} {b:g}" for s, b in bounds.items() if math.isfinite(b))
        raise ValueError(f"`{name}` must be finite{wanted}. Received: {name}={value!r}")
    return float(value)


def limit(name: str, value: Any) -> float:
    """A bound on gradients, where 0 and infinity are none. The kernels hold it in float32."""
    if is_number(value) and value == math.inf:
        return math.inf
    bound = number(name, value, at_least=0)
    if 0 < bound < np.finfo(np.float32).tiny:
        raise ValueError(
            f"`{name}` is too small for float32, where it would be 0, which is off. "
            f"Received: {name}={value!r}"
        )
    return bound


def is_live(value: object) -> bool:
    """Whether `value` is read on each step: a tensor, a variable or a function."""
    return callable(value) or (hasattr(value, "dtype") and not isinstance(value, np.generic))


def hyperparameter(name: str, value: Any, **bounds: float) -> Any:
    """Like `number`, but lets a scalar that is read on each step pass as it is."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not is_live(value):
        return number(name, value, **bounds)
    if len(getattr(value, "shape", ())) != 0:
        raise ValueError(f"`{name}` must be a scalar. Received one of shape {value.shape}")
    return value


def integer(name: str, value: Any, *, at_least: int, at_most: int = 2**32 - 1) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not at_least <= value <= at_most:
        raise ValueError(
            f"`{name}` must be an integer from {at_least} to {at_most}. Received: {name}={value!r}"
        )
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def flag_or(name: str, value: Any, default: bool) -> bool:
    return default if value is None else flag(name, value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Also takes a dtype object for its name."""
    text = getattr(value, "name", None) or getattr(value, "__name__", value)
    if not isinstance(text, str) or text not in allowed:
        raise ValueError(f"`{name}` must be one of {list(allowed)}. Received: {name}={value!r}")
    return text


def regex(name: str, value: Any) -> str:
    """Returns a valid pattern as text, with a compiled one's flags written into it."""
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        letters = {"a": re.A, "i": re.I, "m": re.M, "s": re.S, "x": re.X}
        flags = "".join(letter for letter, bit in letters.items() if value.flags & bit)
        return f"(?{flags}){value.pattern}" if flags else value.pattern
    if not isinstance(value, str):
        raise ValueError(f"`{name}` needs a regular expression. Received: {value!r}")
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(
            f"`{name}` has a broken regular expression '{value:.200}': {cause}"
        ) from None
    return value


def regexes(name: str, values: Any) -> list[str]:
    """Takes None, one pattern or several."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return [regex(name, value) for value in values]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


class Record:
    """A base for frozen dataclasses that check and normalise their own fields."""

    def _check(self, name: str, check: Callable[..., Any], **bounds: Any) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name), **bounds))

    def _check_if_given(self, name: str, check: Callable[..., Any], **bounds: Any) -> None:
        if getattr(self, name) is not None:
            self._check(name, check, **bounds)


def field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]
