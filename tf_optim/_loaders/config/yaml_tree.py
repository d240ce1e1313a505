"""Turns PyYAML's events into dicts, lists, strings and None.

PyYAML's own loaders keep the last of two equal keys, and guess types by YAML 1.1's rules, under
which `1e-3` is text, `no` is False, `010` is 8 and `1:30` is 90. Here every scalar stays as it was
written until its key says what it should be. No tag constructs anything.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from tf_optim._loaders.config import limits

_PARSER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml reaches the limits sooner
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
_HARMLESS_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in _TAGS))


def parse(text: str) -> Any:
    """YAML forbids tabs, but editors insert them. They pass if their width makes no difference."""
    trees, errors = [], []
    for width in (2, 4, 8) if "\t" in text else (2,):
        try:
            trees.append(_Builder(text.expandtabs(width)).document())
        except yaml.YAMLError as error:
            errors.append(error)
    if not trees:
        raise ValueError(_explain(errors[0], text))
    if any(tree != trees[0] for tree in trees):
        raise ValueError("Its meaning depends on the width of a tab. Use spaces.")
    return trees[0]


def _explain(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"It is not valid YAML: {str(error).splitlines()[0]}."
    index = error.problem_mark.line
    line = "".join(text.splitlines()[index : index + 1]).strip()[:60]
    message = f"line {index + 1}: {line!r} is not valid YAML: {error.problem}."
    if "escape" in str(error.problem):
        return f"{message} Put a regular expression in single quotes."
    return f"{message} Indent with spaces, not tabs." if "\t" in text else message


def _error(event: Any, message: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {message}")


class _Builder:
    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _PARSER)
        self._anchors: dict[str, Any] = {}
        self._budget = limits.Budget()

    def document(self) -> Any:
        tree = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if value is not None and tree is not None:
                    raise _error(event, "A second document starts here, but a config is one.")
                tree = tree if value is None else value
        return tree

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error(event, f"The alias `*{event.anchor}` has no finished anchor above it.")
            self._budget.spend(self._anchors[event.anchor], depth)
            return self._anchors[event.anchor]
        if event.tag not in _HARMLESS_TAGS:
            raise _error(event, f"The tag `{event.tag}` is refused: a config holds only data.")
        self._budget.spend(getattr(event, "value", None), depth)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = None if not event.style and event.value in _NULLS else event.value
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth)
            key = getattr(event, "value", key)  # `null` is a fine pattern
            if not isinstance(key, str):
                raise _error(event, "A key must be text. Put a pattern in single quotes.")
            if key in lines:
                raise _error(event, f"The key `{key}` is repeated from line {lines[key]}.")
            lines[key] = event.start_mark.line + 1
            value = self._value(next(self._events), depth)
            if key != "<<":
                mapping[key] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise _error(event, "`<<` merges a mapping, or a list of mappings.")
                mapping |= {name: part for name, part in merged.items() if name not in mapping}
        return mapping
