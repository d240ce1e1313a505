"""The settings of a wrapper: those of the optimizer inside, and its own for the average."""

import dataclasses
from typing import Any

from tf_optim._base import checks
from tf_optim._config.options import Options
from tf_optim._rules.recipe import OptimizerConfig, RateOwner


def own_names(kind: type[Options]) -> list[str]:
    shared = checks.field_names(Options)
    return [name for name in checks.field_names(kind) if name not in shared or "ema" in name]


def _of_inner(name: str) -> Any:
    def write(self: "WrappedRecipe", value: Any) -> None:
        setattr(self.inner._recipe, name, value)

    return property(lambda self: getattr(self.inner._recipe, name), write)


class WrappedRecipe(OptimizerConfig):
    """A change through either optimizer reaches both."""

    rule, exclusions, initial_lr = map(_of_inner, ("rule", "exclusions", "first_rate"))
    variables, users = map(_of_inner, ("variables", "users"))

    def __init__(
        self, owner: RateOwner, inner: Any, kind: type[Options], own: dict[str, Any]
    ) -> None:
        self.owner, self.inner = owner, inner
        self._combined: Options = kind(**own)
        self._source: Options | None = None  # the inner options that `_combined` has

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self._combined, name) for name in own_names(type(self._combined))}
        return vars(self) | {"_combined": type(self._combined)(**own), "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def without_variables(self) -> OptimizerConfig:
        return self

    def _shared_in(self, options: Options) -> dict[str, Any]:
        own = own_names(type(self._combined))
        return {n: getattr(options, n) for n in checks.field_names(Options) if n not in own}

    @property
    def options(self) -> Options:
        source = self.inner._recipe.options
        if source is not self._source:
            if source.use_ema:
                raise ValueError("`use_ema` cannot be set: the wrapper has the step's one average.")
            self._combined = dataclasses.replace(self._combined, **self._shared_in(source))
            self._source = source
        return self._combined

    @options.setter
    def options(self, options: Options) -> None:
        recipe = self.inner._recipe
        recipe.options = dataclasses.replace(recipe.options, **self._shared_in(options))
        self._combined, self._source = options, None
