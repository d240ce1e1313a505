"""A griffe extension that gives mkdocstrings the public names as a user's `help` shows them.

The source alone will not do: names are resolved on first use, and an optimizer's signature and
docstring are put together when its class is bound to Keras. So this imports tf_optim.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import griffe

_SUBMODULES = ("addons", "callbacks", "constraints", "demo", "distribute", "layers")
_MODULES = ("tf_optim", *(f"tf_optim.{name}" for name in (*_SUBMODULES, "schedules", "sparsity")))
_SHARED = "\nKeyword Args:\n"  # the options of every optimizer, which only their base class shows
_OPTIONS = "    **options: The options that every `Optimizer` takes.\n"
_ARGUMENTS = re.compile(r"^Args:\n(?:    .*\n)*", re.MULTILINE)
# Keras has classes of the same names, which the text marks as "stock" or "Keras's".
_NAME = re.compile(r"(?<!stock )(?<!'s )`(?:tf_optim\.)?([\w.]+)(?:\(\w*\))?`")
_KINDS = dict(zip(type(inspect.Parameter.KEYWORD_ONLY), griffe.ParameterKind, strict=True))
_VARIADIC = {griffe.ParameterKind.var_positional: "()", griffe.ParameterKind.var_keyword: "{}"}


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("tf_optim.")


def _public() -> Iterator[tuple[str, Any]]:
    for module in _MODULES:
        live = importlib.import_module(module)
        for name in filter(lambda name: _is_ours(getattr(live, name)), live.__all__):
            yield f"{module}.{name}", getattr(live, name)


def _parameters(value: Any, text: str) -> griffe.Parameters:
    """With `**options` in place of the shared options that `text` does not describe."""
    given, shown = inspect.signature(value).parameters.values(), griffe.Parameters()
    has_gap = False  # after which a position would mislead
    for each in given:
        if each.name == "self":
            continue
        if "    **options:" in text and not re.search(rf"^    \**{each.name}:", text, re.MULTILINE):
            has_gap = True
            continue
        kind = _KINDS[each.KEYWORD_ONLY if has_gap else each.kind]
        default = None if each.default is each.empty else repr(each.default).replace("'", '"')
        default = _VARIADIC.get(kind, default)
        shown.add(griffe.Parameter(each.name, kind=kind, default=default))
    if has_gap:
        shown.add(griffe.Parameter("options", kind=griffe.ParameterKind.var_keyword, default="{}"))
    return shown


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **_: Any) -> None:
        self._loader, self._values = loader, dict(_public())
        for path, value in self._values.items():
            build = self._class if inspect.isclass(value) else self._function
            pkg.set_member(path.partition(".")[2], build(path, value))

    def _docstring(self, path: str, text: str) -> griffe.Docstring:
        """With links to the papers, and to the other public names."""

        def link(match: re.Match[str]) -> str:
            near = [] if ".distribute." in path else [f"{path.rpartition('.')[0]}.{match[1]}"]
            places = [f"tf_optim.{match[1]}", *near]
            found = next(filter(self._values.__contains__, places), path)
            return match[0] if found == path else f"[{match[0]}][{found}]"

        text = re.sub(r"arXiv:(\d+\.\d+)", r"[\g<0>](https://arxiv.org/abs/\1)", text)
        parser, options = self._loader.docstring_parser, self._loader.docstring_options
        return griffe.Docstring(_NAME.sub(link, text), parser=parser, parser_options=options)

    def _function(self, path: str, value: Any) -> griffe.Function:
        text = inspect.getdoc(value) or ""
        parameters, docstring = _parameters(value, ""), self._docstring(path, text)
        return griffe.Function(path.rpartition(".")[2], parameters=parameters, docstring=docstring)

    def _class(self, path: str, value: type) -> griffe.Class:
        text, is_optimizer, shared = f"{inspect.getdoc(value)}\n".partition(_SHARED)
        is_base = path == "tf_optim.Optimizer"
        if is_optimizer and "    **options:" not in text:
            more = shared if is_base else _OPTIONS
            text = _ARGUMENTS.sub(lambda own: own[0] + more, text, count=1)
        cls = griffe.Class(path.rpartition(".")[2], docstring=self._docstring(path, text))
        cls.set_member("__init__", griffe.Function("__init__", parameters=_parameters(value, text)))
        for owner in filter(_is_ours, reversed(value.__mro__)):
            for name, member in vars(owner).items():
                if name[0] != "_" and member.__doc__ != type(member).__doc__:
                    cls.set_member(name, self._member(f"{path}.{name}", value, member))
        return cls

    def _member(self, path: str, cls: type, member: Any) -> griffe.Object:
        name = path.rpartition(".")[2]
        if inspect.isfunction(getattr(cls, name)) or isinstance(member, classmethod):
            return self._function(path, getattr(cls, name))
        return griffe.Attribute(name, docstring=self._docstring(path, member.__doc__ or ""))
