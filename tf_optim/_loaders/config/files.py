"""Reads a YAML or JSON file into dicts and lists, with its numbers still as text."""

import json
import unicodedata
from typing import Any

from tf_optim._loaders.config import limits, yaml_tree

# Text that is pasted from a web page or a document brings these.
_LOOKALIKES = str.maketrans(
    {"\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None, "\N{BYTE ORDER MARK}": None}
)


def read(path: str) -> Any:
    with open(path, "rb") as file:
        data = file.read(limits.MAX_BYTES + 1)
    if len(data) > limits.MAX_BYTES:
        raise ValueError("It is too large: a config has at most 1 MB.")
    # Bytes of an older encoding do no harm in a comment, and are refused later in a value.
    text = data.decode(json.detect_encoding(data), errors="replace").translate(_LOOKALIKES)
    text = unicodedata.normalize("NFC", text).rstrip("\x1a")  # the end-of-file mark of DOS tools
    if not text.strip():
        return None
    return _parse_json(text) if path.lower().endswith(".json") else yaml_tree.parse(text)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=str, parse_float=str)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}, column {error.colno}: It is not valid JSON at "
            f"{text[error.pos : error.pos + 20]!r}: {error.msg}. JSON allows no comments and no "
            "comma after the last item; a .yaml file does."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"The key `{key}` is repeated.")
        mapping[key] = value
    return mapping
