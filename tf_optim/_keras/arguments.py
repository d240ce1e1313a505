"""Builds an optimizer class's signature, docstring and attributes from its rule and `Options`."""

import dataclasses
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tf_optim._base import checks
from tf_optim._rules.base import Rule
from tf_optim._spec import options as _options
from tf_optim._spec.options import Options

_POSITIONAL, _KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def signature_of(
    rule: type[Rule], defaults: Mapping[str, Any], leading: Sequence[str], trailing: Sequence[str]
) -> inspect.Signature:
    """Positional, as in Keras, are the rate, `leading`, the rule's own and `trailing`."""
    fields = (*dataclasses.fields(rule), *dataclasses.fields(Options))
    values: dict[str, Any] = {field.name: field.default for field in fields}
    values |= {"name": None, **defaults}
    own = [field.name for field in dataclasses.fields(rule) if not field.kw_only]
    positional = ["learning_rate", *leading, *own, *trailing]
    kinds: dict[str, Any] = dict.fromkeys(positional, _POSITIONAL)
    kinds |= {name: _KEYWORD for name in values if name not in kinds}
    return inspect.Signature(
        [inspect.Parameter(name, kind, default=values[name]) for name, kind in kinds.items()]
    )


def bind(
    owner: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments that were given, by name."""
    for name in sorted(kwargs.keys() - signature.parameters.keys()):
        hint = checks.suggestion("learning_rate" if name == "lr" else name, signature.parameters)
        raise UnknownArgumentError(f"{owner} has no argument `{name}`.{hint}")
    return dict(signature.bind(*args, **kwargs).arguments)


class UnknownArgumentError(TypeError, ValueError):
    """Keras 3 raises ValueError for this, and OptimizerV2 and Python TypeError."""


def docstring(summary: str, rule: type[Rule]) -> str:
    rate = "    learning_rate: A number, a schedule, or a function without arguments.\n"
    rule_text = inspect.cleandoc(rule.__doc__ or "").replace("Args:\n", "Args:\n" + rate)
    shared = textwrap.indent(textwrap.dedent(_options.DOC).strip(), "    ")
    return f"{inspect.cleandoc(summary)}\n\n{rule_text}\n{shared}\n"


class Setting:
    """An attribute that reads and changes a field of the engine's rule or options.

    The stock base class sets and reads its own defaults before there is an engine. They are lost.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        return optimizer._get_setting(self._name) if "_engine" in vars(optimizer) else None

    def __set__(self, optimizer: Any, value: Any) -> None:
        if "_engine" in vars(optimizer):
            optimizer._set_setting(self._name, value)
