"""Gives each scalar of a config its type, by its key and its spelling, whatever its quotes."""

import re
from collections.abc import Mapping
from typing import Any

# Under these keys `10`, `no` and `1e3` are text.
_TEXT_KEYS = frozenset(
    (
        *("exclude_from_weight_decay", "include_in_weight_decay", "logfile", "match", "matches"),
        *("name", "exclude_layers", "exclude_from_layer_adaptation", "weights"),
    )
)
_WORDS = (
    dict.fromkeys(("true", "yes", "on"), True)
    | dict.fromkeys(("false", "no", "off"), False)
    | dict.fromkeys(("null", "none"))
)
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?\d+)?")
_SUSPECTS = {
    "[\x00-\x08\x0b\x0c\x0e-\x1f]": (
        "a control character. Between double quotes, write each backslash twice"
    ),
    "\N{REPLACEMENT CHARACTER}": "bytes that are not UTF-8. Save the file as UTF-8",
    "[\u2018\u2019\u201c\u201d\u201e]": "typographic quotes. Use straight ones",
}


def typed(value: Any, key: str = "") -> Any:
    """A copy of a tree. Objects that a caller's dict holds, such as layers, pass as they are."""
    if isinstance(value, Mapping):
        return value if key == "resolved" else _typed_mapping(value, key)
    if isinstance(value, list | tuple):
        return [typed(part, key) for part in value]
    if key in _TEXT_KEYS:
        return _text(value, key)
    if isinstance(value, str):
        return _guess(_text(value, key).strip(), key)
    # 1e4 steps are an integer, and every argument that takes a float takes an integer too.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _typed_mapping(mapping: Mapping[Any, Any], key: str) -> dict[Any, Any]:
    result = {}
    for name, value in mapping.items():
        name = _text(name, key or str(name))
        if name in result:
            raise ValueError(f"The key `{name}` is repeated.")
        # The keys of `lr_map` are patterns, and say nothing about their values.
        result[name] = typed(value, key if key == "lr_map" else name)
    return result


def _text(value: Any, key: str) -> Any:
    if type(value) is int:
        return str(value)
    for pattern, problem in _SUSPECTS.items():
        if isinstance(value, str) and re.search(pattern, value):
            raise ValueError(f"`{key}` has {value!r}, which holds {problem}.")
    return value


def _guess(text: str, key: str) -> Any:
    word = text.lower().replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(word):
        return typed(float(word))
    if (key, word) == ("decay_scheme", "none"):  # a scheme's name
        return word
    return _WORDS.get(word, text)
