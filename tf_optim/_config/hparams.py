"""Reads hyperparameters from a mapping or from an object's attributes."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tf_optim._base import checks


class HParams:
    """A read-only view of `source`, in which `fixed` takes precedence."""

    def __init__(self, source: Any, **fixed: Any) -> None:
        if isinstance(source, str | bytes | os.PathLike | list | tuple | int | float) and not (
            hasattr(source, "_fields")  # a named tuple has attributes
        ):
            raise ValueError(
                f"`hparams` must be a mapping, or an object with attributes. Received: {source!r}"
            )
        if isinstance(source, HParams):
            source, fixed = source._source, source._fixed | fixed
        self._source: Any = {} if source is None else source
        self._fixed: dict[str, Any] = fixed

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._fixed:
            return self._fixed[name]
        if isinstance(self._source, Mapping):
            return self._source.get(name, default)
        return getattr(self._source, name, default)

    def warn_of_unknown(self, prefix: str, known: Iterable[str]) -> None:
        """Other hparams belong to the model, but these are most likely misspelt."""
        known = list(known)
        names = self._source if isinstance(self._source, Mapping) else dir(self._source)
        for name in map(str, names):
            if name.startswith(prefix) and name not in known:
                hint = checks.suggestion(name, known)
                warnings.warn(f"The unknown hparam `{name}` has no effect.{hint}", stacklevel=3)

    @staticmethod
    @contextlib.contextmanager
    def blamed(hparam_of: Mapping[str, str]) -> Iterator[None]:
        """Makes an error about a constructor's argument name the hparam that it came from."""
        try:
            yield
        except ValueError as error:
            for argument, hparam in hparam_of.items():
                if f"`{argument}`" in str(error):
                    raise ValueError(f"hparam `{hparam}`: {error}") from None
            raise
