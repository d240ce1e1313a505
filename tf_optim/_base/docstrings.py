"""Joins Google-style docstrings, so that text which several classes share is written once."""

import inspect
import re
from collections.abc import Iterable

_TITLES = ("Args", "Examples", "References", "Keyword Args")
_HEADING = re.compile(rf"^({'|'.join(_TITLES)}):\n", re.MULTILINE)
_ARGUMENT = re.compile(r"^(    ([*\w]+):.*\n(?:        .*\n)*)", re.MULTILINE)


def merged(*texts: str | None, names: Iterable[str] | None = None) -> str:
    """The prose of each text in turn, and then their sections of the same title as one.

    The first description of an argument wins. `names` selects and orders the arguments.
    """
    prose, sections = [], dict.fromkeys(_TITLES, "")
    arguments: dict[str, tuple[str, str]] = {}
    for text in texts:
        start, *rest = _HEADING.split(inspect.cleandoc(text or "") + "\n")
        prose.append(start.strip("\n"))
        for title, body in zip(rest[::2], rest[1::2], strict=True):
            if title.endswith("Args"):
                for entry, name in _ARGUMENT.findall(body):
                    arguments.setdefault(name, (title, entry))
            else:
                sections[title] += body.rstrip() + "\n"
    for name in filter(arguments.__contains__, arguments if names is None else names):
        title, entry = arguments[name]
        sections[title] += entry
    titled = (f"{title}:\n{body.rstrip()}" for title, body in sections.items() if body)
    return "\n\n".join(filter(None, [*prose, *titled])) + "\n"
