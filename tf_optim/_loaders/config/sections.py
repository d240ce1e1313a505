"""Checks that every mapping in a config shares, with errors that say where they arose."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tf_optim._base import checks, spelling

# Names from other libraries, which are too far from ours for a search by spelling.
_FOREIGN = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "wd": "weight_decay",
    "max_grad_norm": "global_clipnorm",
    "clip_grad_norm": "global_clipnorm",
    "pattern": "match",
    "regex": "match",
    "params": "match",
    "schedule": "learning_rate",
    "scheduler": "learning_rate",
}


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{place}: {error}") from None


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected `key: value` pairs. Received: {value!r:.200}")
    return dict(value)


def parameters(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def check_keys(section: Mapping[str, Any], known: Collection[str]) -> None:
    for key in section:
        if key not in known:
            word = str(key).strip().lower()
            hint = checks.suggestion(_FOREIGN.get(word, word), known)
            raise ValueError(f"Unknown key `{key}`.{hint or ' There are: ' + ', '.join(known)}")


def arguments_for(function: Any, value: Any) -> dict[str, Any]:
    """`value`, if it is a mapping that `function` can be called with."""
    section, known = mapping(value), parameters(function)
    check_keys(section, known)
    require(section, [name for name, p in known.items() if p.default is p.empty])
    return section


def require(section: Mapping[str, Any], names: Collection[str]) -> None:
    for name in names:
        if section.get(name) is None:
            raise ValueError(f"The key `{name}` is missing or empty.")


def pop_class(section: dict[str, Any], key: str, classes: Mapping[str, type]) -> type:
    """The class that `key` names. Where that is absent, `name` does."""
    source = key if key in section else "name"
    if source not in section:
        near = [str(other) for other in section if checks.suggestion(str(other).lower(), [key])]
        hint = f" Is `{near[0]}` meant to be it?" if near else ""
        raise ValueError(
            f"The key `{key}` is missing.{hint} It names one of: {', '.join(classes)}."
        )
    name = section.pop(source)
    if isinstance(name, Mapping):
        raise ValueError(f"`{source}` must be a name. Its arguments go beside it, not below it.")
    with located(source):
        return classes[spelling.find(key, name, classes)]
