"""Turns PyYAML's nodes into dicts, lists, strings and None.

PyYAML's own loaders keep the last of two equal keys, and guess types by YAML 1.1's rules, under
which `1e-3` is text, `no` is False, `010` is 8 and `1:30` is 90. Here every scalar stays as it was
written until its key says what it should be. No tag constructs anything.
"""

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
            trees.append(_document(text.expandtabs(width)))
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


def _error(place: Any, message: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {message}")


class _Composer(yaml.composer.Composer, _PARSER):
    """Python's composer, since libyaml's cannot be stopped at a limit and overflows its stack."""

    def __init__(self, text: str) -> None:
        _PARSER.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._budget, self._depth = limits.Budget(), 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            if event.tag not in _HARMLESS_TAGS:
                raise _error(event, f"The tag `{event.tag}` is refused: a config holds only data.")
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again
        elif event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
            raise _error(event, f"The alias `*{event.anchor}` has no finished anchor above it.")
        self._budget.spend(None, self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _document(text: str) -> Any:
    composer, budget, tree = _Composer(text), limits.Budget(), None
    while composer.check_node():
        start = composer.peek_event()
        value = _value(composer.get_node(), budget, 0)
        if value is not None and tree is not None:
            raise _error(start, "A second document starts here, but a config is one.")
        tree = tree if value is None else value
    return tree


def _value(node: Any, budget: limits.Budget, depth: int) -> Any:
    """An alias is the node that it names, and so is counted each time."""
    is_scalar = isinstance(node, yaml.ScalarNode)
    budget.spend(node.value if is_scalar else None, depth)
    if is_scalar:
        return None if not node.style and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, budget, depth + 1) for item in node.value]
    mapping: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, part in node.value:
        key = name.value  # as it is written: `null` is a fine pattern
        if not isinstance(key, str):
            raise _error(name, "A key must be text. Put a pattern in single quotes.")
        if key in lines:
            raise _error(name, f"The key `{key}` is repeated from line {lines[key]}.")
        lines[key] = name.start_mark.line + 1
        budget.spend(key, depth + 1)
        value = _value(part, budget, depth + 1)
        if key != "<<":
            mapping[key] = value
            continue
        for merged in value if isinstance(value, list) else [value]:
            if not isinstance(merged, dict):
                raise _error(name, "`<<` merges a mapping, or a list of mappings.")
            mapping |= {other: each for other, each in merged.items() if other not in mapping}
    return mapping
