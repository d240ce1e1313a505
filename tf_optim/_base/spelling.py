"""Names as people write and read them."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def find(kind: str, name: Any, known: Iterable[str]) -> str:
    """The known name that equals `name` but for letter case, spaces, hyphens and underscores."""
    by_fold = {_fold(spelling): spelling for spelling in known}
    folded = _fold(name) if isinstance(name, str) else ""
    if folded in by_fold:
        return by_fold[folded]
    nearest = difflib.get_close_matches(folded, by_fold, n=1)
    hint = f" Did you mean `{by_fold[nearest[0]]}`?" if nearest else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} There are: {', '.join(by_fold.values())}.")


def listing(names: Sequence[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(f"'{name}'" for name in names[:most]) + f" and {more} more" * (more > 0)
