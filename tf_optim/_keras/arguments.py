"""A public optimizer's full signature and docstring."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tf_optim._base import checks, docstrings
from tf_optim._config import options
from tf_optim._config.options import Options
from tf_optim._rules.base import Rule

TRANSFORMERS = "gradient_transformers"
_POSITIONAL, _KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class UnknownArgumentError(TypeError, ValueError):
    """Keras 3 raises ValueError for this, and OptimizerV2 and Python TypeError."""


def shared_defaults(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Of the arguments that a constructor takes as `more` and `options`."""
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    return defaults | {"name": None, TRANSFORMERS: None, **extra}


class _Signature(inspect.Signature):
    """It has every argument, and `help` shows those that go by position. The docstring has all."""

    def __str__(self) -> str:
        shown = [
            p.replace(annotation=p.empty) for p in self.parameters.values() if p.kind is _POSITIONAL
        ]
        return f"({', '.join([*map(str, shown), '**options'])})"

    def format(self, **layout: Any) -> str:
        return str(self)


def spelt_out(init: Any, trailing: Sequence[str], shared: Mapping[str, Any]) -> Any:
    """A constructor whose signature lists what `init` takes as `more` and `options`."""
    init = inspect.unwrap(init)
    own = inspect.signature(init).parameters.values()
    named = {p.name: p for p in own if p.kind in (_POSITIONAL, _KEYWORD)}
    for name, default in shared.items():
        kind = _POSITIONAL if name in trailing else _KEYWORD
        named.setdefault(name, inspect.Parameter(name, kind, default=default))
    order = [p.name for p in own if p.kind is _POSITIONAL] + list(trailing) + list(named)

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)

    __init__.__signature__ = _Signature([named[name] for name in dict.fromkeys(order)])  # type: ignore[attr-defined]
    return __init__


def keyword_only(init: Any) -> set[str]:
    return {p.name for p in inspect.signature(init).parameters.values() if p.kind is _KEYWORD}


def gather(
    owner: str, given: Mapping[str, Any], trailing: Sequence[str], shared: Collection[str]
) -> dict[str, Any]:
    """The shared arguments among a constructor's locals, by name."""
    values = dict(given["options"]) | {name: given[name] for name in shared if name in given}
    positions, more = [name for name in trailing if name not in given], given.get("more", ())
    if len(more) > len(positions):
        raise TypeError(f"{owner} got {len(more) - len(positions)} positional arguments too many.")
    for name, value in zip(positions, more, strict=False):
        if name in values:
            raise TypeError(f"{owner} got two values for `{name}`.")
        values[name] = value
    for name in sorted(values.keys() - {*shared, "resolved"}):
        known = {*shared, *given} - {"self", "more", "options"}
        hint = checks.suggestion("learning_rate" if name == "lr" else name, known)
        raise UnknownArgumentError(f"{owner} has no argument `{name}`.{hint}")
    return values


def docstring(own: str | None, rule: type[Rule] | None, init: Any) -> str:
    """A class's own text, its rule's, and that of the shared options which `init` takes."""
    names = [*inspect.signature(init).parameters, "**options"]
    return docstrings.merged(own, rule.__doc__ if rule else None, options.DOC, names=names)
