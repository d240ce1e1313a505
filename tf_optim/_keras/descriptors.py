"""The attributes through which an optimizer's settings and results are read and set."""

from collections.abc import Callable
from typing import Any


class Setting:
    """An attribute that reads and changes a field of the optimizer's rule or options.

    The stock base class sets and reads its own defaults before ours are resolved. They are lost.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        held = vars(optimizer)
        if self._name in held:  # see `own_attributes.py`
            return held[self._name]
        return optimizer._get_setting(self._name) if "_resolver" in held else None

    def __set__(self, optimizer: Any, value: Any) -> None:
        if optimizer._is_own_attribute(self._name):
            vars(optimizer)[self._name] = value
        elif "_resolver" in vars(optimizer):
            optimizer._set_setting(self._name, value)


class SettingAndMethod(Setting):
    """A method of the stock base class that has the name of a setting, which assigning changes."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(method.__name__)
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self._method
        return vars(optimizer).get(self._name) or self._method.__get__(optimizer, owner)


class Result(Setting):
    """A read-only property that the stock class lacks, so a subclass may have its own."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        super().__init__(read.__name__)
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        return (
            vars(optimizer)[self._name] if self._name in vars(optimizer) else self._read(optimizer)
        )

    def __set__(self, optimizer: Any, value: Any) -> None:
        if not optimizer._may_be_own(self._name):
            raise AttributeError(f"`{self._name}` cannot be set.")
        vars(optimizer)[self._name] = value
