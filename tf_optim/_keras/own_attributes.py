"""Keeps a subclass's attributes apart from tf_optim's.

A subclass was written for the stock class, so a name that the stock class lacks is its own, even if
a setting of ours has that name. Ours are the constructor's keyword-only arguments. Only the
subclass's constructor and `build` are known to be its code, so any other first assignment is
refused. So is the use of one of our private names, whose value it would overwrite.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from tf_optim._keras import arguments, descriptors
from tf_optim._keras.extension_points import Points, is_ours
from tf_optim._keras.subclass_state import SubclassState


class OwnAttributes:
    _points: ClassVar[Points]
    _stock_settings: ClassVar[tuple[str, ...]]  # those of ours that the stock base has too
    _added_settings: ClassVar[set[str]]  # the others
    _private_names: ClassVar[set[str]]
    _subclass_state: SubclassState
    _in_subclass_init = False

    @classmethod
    def _list_names(cls) -> None:
        if is_ours(cls):
            members = (item for base in cls.__mro__ for item in vars(base).items())
            results = {name for name, member in members if isinstance(member, descriptors.Result)}
            added = arguments.keyword_only(cls.__init__) - {*cls._stock_settings}
            cls._added_settings = added | results
            cls._private_names = _private_names_of(cls) - cls._points.all
            return
        for name in sorted(cls._private_names.intersection(vars(cls)) - {"_overrides"}):
            raise _taken(cls, name)
        if "__init__" in vars(cls):
            type.__setattr__(cls, "__init__", _marked(cls.__init__))

    def _may_be_own(self, name: str) -> bool:
        return name in self._added_settings and not is_ours(type(self))

    def _is_own_attribute(self, name: str) -> bool:
        """For an assignment to the name of a setting."""
        if not self._may_be_own(name):
            return False
        if name in vars(self) or self._in_subclass_init or self._subclass_state.is_building:
            return True
        raise AttributeError(
            f"`{name}` could be {type(self).__name__}'s own attribute, or tf_optim's setting. For "
            "the first, also assign it in `__init__`. For the second, pass it to the constructor."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._private_names:
            raise _taken(type(self), name)
        held = inspect.getattr_static(type(self), name, None)
        is_setting = isinstance(held, descriptors.Setting) and not self._may_be_own(name)
        if is_setting or isinstance(held, property):
            object.__setattr__(self, name, value)  # Keras would wrap lists and dicts
        else:
            super().__setattr__(name, value)


def _private_names_of(cls: type) -> set[str]:
    ours = list(filter(is_ours, cls.__mro__))
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    stock = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    return {name for name in names - stock if name[0] == "_" and name[1] != "_"}


def _taken(cls: type, name: str) -> TypeError:
    return TypeError(
        f"{cls.__name__} has its own `{name}`, but tf_optim uses that name. Rename it."
    )


def _marked(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: OwnAttributes, /, *args: Any, **kwargs: Any) -> None:
        before, vars(self)["_in_subclass_init"] = self._in_subclass_init, True
        try:
            init(self, *args, **kwargs)
        finally:
            vars(self)["_in_subclass_init"] = before

    return __init__
