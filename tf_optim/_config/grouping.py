"""Settings for some of a model's variables."""

import dataclasses
import difflib
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tf_optim._base import checks, views

STATE_DTYPES = ("float32", "bfloat16", "int8")
RULE_SETTINGS = ("beta_1", "beta_2")  # the settings of a group that are fields of the rule
ROUTING = ("orthogonalize", "fan_in_axes")  # the settings of a group that only Muon takes


def check_learning_rate(name: str, value: Any) -> Any:
    return checks.hyperparameter(name, value, at_least=0)


class Candidates:
    """Variables, indexed once for any number of matches.

    With `warn`, each pattern or object that matches none is reported. The patterns in `ignored`
    match nothing.
    """

    def __init__(
        self, variables: Iterable[Any] = (), warn: bool = False, ignored: Collection[str] = ()
    ) -> None:
        self.variables: list[Any] = []
        self.paths: list[str] = []
        self.positions: dict[str, int] = {}  # by `views.key_of`
        self.warn, self.ignored = warn, ignored
        self.extend(variables)

    def extend(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            self.positions[views.key_of(variable)] = len(self.variables)
            self.variables.append(variable)
            self.paths.append(views.path_of(variable))


class FromModel(list[Any]):
    """Layers or variables that a recipe chose from a whole model, leaving none like them out."""


class Match:
    """A set of variables, given by regular expressions, layers, models and variables."""

    def __init__(self, match: Any) -> None:
        self.patterns: list[str] = []
        self.owners: list[Any] = []
        self.is_from_model = False
        self._add(match)

    def _add(self, match: Any) -> None:
        if isinstance(match, str | re.Pattern):
            self.patterns.append(checks.regex("match", match))
        elif isinstance(match, list | tuple):
            self.is_from_model |= isinstance(match, FromModel)
            for part in match:
                self._add(part)
        elif holds_variables(match):
            self.owners.append(match)
        else:
            raise ValueError(
                "`match` must be a regular expression, a layer, a model, a variable or a list of "
                f"these. Received: {match!r}"
            )

    def owned(self) -> list[Any]:
        """The variables that were given as objects, or that those objects hold now."""
        return [variable for owner in self.owners for variable in _variables_of(owner)]

    def finds(self, path: str) -> bool:
        return any(re.search(pattern, path) for pattern in self.patterns)

    def selects(self, candidates: Candidates) -> set[int]:
        """The positions of the matching variables."""
        paths, positions, warn = candidates.paths, candidates.positions, candidates.warn
        chosen: set[int] = set()
        for pattern in self.patterns:
            if pattern in candidates.ignored:
                continue
            hits = map(re.compile(pattern).search, paths)
            found = set(itertools.compress(itertools.count(), hits))
            if warn and not found:
                words = re.sub(r"[^\w/]", "", pattern)
                nearest = difflib.get_close_matches(words, paths, n=3, cutoff=0)
                warnings.warn(
                    f"The pattern '{pattern}' matches none of the optimizer's variables. "
                    f"The nearest paths are {nearest}.",
                    stacklevel=2,
                )
            chosen |= found
        # A slice of `model.layers` has layers without weights, which is no mistake.
        for owner in [owner for owner in self.owners if _variables_of(owner)] or self.owners:
            keys = map(views.key_of, _variables_of(owner))
            found = {positions[key] for key in keys if key in positions}
            is_frozen = _variables_of(owner) and not getattr(owner, "trainable", True)
            if warn and not found and not is_frozen:  # which may arrive later
                message = f"'{owner.name}' holds none of the optimizer's variables so far."
                warnings.warn(message, stacklevel=2)
            chosen |= found
        return chosen

    def as_patterns(self) -> list[str]:
        """The nearest equivalent that can be saved: objects become their variables' paths."""
        patterns = list(self.patterns)
        for owner in self.owners:
            paths = [re.escape(views.path_of(variable)) for variable in _variables_of(owner)]
            patterns.append(f"^({'|'.join(paths)})$" if paths else f"(^|/){re.escape(owner.name)}/")
        return patterns

    def __str__(self) -> str:
        names = [
            views.path_of(x) if views.is_variable(x) else getattr(x, "path", None) or x.name
            for x in self.owners
        ]
        parts = self.patterns + names
        return ", ".join(parts) if len(parts) <= 8 else f"{parts[0]} and {len(parts) - 1} more"


def holds_variables(value: Any) -> bool:
    return views.is_variable(value) or hasattr(type(value), "variables")


def _variables_of(owner: Any) -> list[Any]:
    if hasattr(type(owner), "variables"):  # a layer, a module or a sharded variable
        try:
            return list(owner.variables)
        except ValueError:  # tf_keras raises this for a model that is not built
            return []
    return [owner]


@dataclasses.dataclass(frozen=True, eq=False)
class Group(checks.Record):
    """Settings that replace the optimizer's for the variables that `match` selects.

    Each setting is resolved by itself: the first group that matches a variable and gives the
    setting wins. Multipliers never compound. A variable's groups are resolved once, when the
    optimizer first meets it.

    Args:
        match: A regular expression, searched in each variable's path; a layer, a model or a
            variable; or a list of these. A pattern that matches nothing causes a warning.
        lr_scale: Multiplies the learning rate, and with it the weight decay.
        learning_rate: An absolute learning rate or schedule, which callbacks do not move.
        weight_decay: A number. To schedule it or a beta, give the group an `optimizer`.
        beta_1: For optimizers that have one. The bias correction follows it.
        beta_2: Likewise.
        state_dtype: "float32", "bfloat16" or "int8".
        lazy: Updates only the rows that are in a sparse gradient, or that are not all zero in a
            dense one.
        rowwise: Keeps one second moment for each row, under Adagrad, RMSprop and Adam.
        gate_block: (rows, columns). Gives each variable of rank 2 or more a gate per block of
            its matrix view, `[prod(shape[:-1]), shape[-1]]`. See `Optimizer.gate`.
        orthogonalize: For Muon. True gives each variable of rank 2 or more Muon's own update, and
            False gives it AdamW's, whatever its role.
        fan_in_axes: For Muon. The neighbouring axes that make a matrix's rows. Later axes make its
            columns, and earlier ones count separate matrices. The variable then gets Muon's
            update, unless `exclude_layers` or `orthogonalize` says otherwise.
        optimizer: Another tf_optim optimizer, which gives these variables their rule, learning
            rate, weight decay and state format. Clipping, skipping, accumulation, the loss scale
            and the EMA stay with the outer optimizer. It inherits `warmup_steps`, `seed`,
            `backend`, `gated` and `param_qspec` unless it has its own.
        name: Labels the group in summaries and logs.

    Examples:
        >>> no_decay = tf_optim.Group("bias$", weight_decay=0.0)
        >>> fast_head = tf_optim.Group(model.get_layer("head"), lr_scale=10.0)
        >>> model.compile(tf_optim.AdamW(1e-4, groups=[no_decay, fast_head]), "mse")
    """

    match: Any
    _: dataclasses.KW_ONLY
    lr_scale: float | None = None
    learning_rate: Any = None
    weight_decay: float | None = None
    beta_1: float | None = None
    beta_2: float | None = None
    state_dtype: str | None = None
    lazy: bool | None = None
    rowwise: bool | None = None
    gate_block: tuple[int, int] | None = None
    orthogonalize: bool | None = None
    fan_in_axes: int | tuple[int, ...] | None = None
    optimizer: Any = None
    name: str | None = None

    def __post_init__(self) -> None:
        Match(self.match)
        for key, check in _CHECKS.items():
            self._check_if_given(key, check)


class Depth(Group):
    """One of the groups of `layerwise_decay`."""


class GroupOptimizer:
    """An optimizer that can serve a group."""


def _check_optimizer(name: str, value: Any) -> Any:
    if not isinstance(value, GroupOptimizer):
        raise ValueError(
            f"A group's `{name}` must be a tf_optim optimizer, with no loss-scaling wrapper. "
            f"`tf_optim.from_keras` converts a stock one. Received: {value!r}"
        )
    return value


def check_block(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"`{name}` must be (rows, columns). Received: {name}={value!r}")
    return tuple(checks.integer(name, extent, at_least=1) for extent in value)


def _check_axes(name: str, value: Any) -> tuple[int, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    axes = tuple(checks.integer(name, axis, at_least=0) for axis in listed)
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"`{name}` must be neighbouring axes, in order. Got: {name}={value!r}")
    return axes


def _check_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"A group's `{name}` must be a non-empty string. Received: {value!r}")
    return value


_CHECKS: dict[str, Any] = {
    "lr_scale": lambda name, value: checks.number(name, value, at_least=0),
    "learning_rate": check_learning_rate,
    "weight_decay": lambda name, value: checks.number(name, value, at_least=0),
    "beta_1": lambda name, value: checks.number(name, value, at_least=0, at_most=1),
    "beta_2": lambda name, value: checks.number(name, value, at_least=0, at_most=1),
    "state_dtype": lambda name, value: checks.choice(name, value, STATE_DTYPES),
    "lazy": checks.flag,
    "rowwise": checks.flag,
    "gate_block": check_block,
    "orthogonalize": checks.flag,
    "fan_in_axes": _check_axes,
    "optimizer": _check_optimizer,
    "name": _check_name,
}


def _given(group: Group) -> dict[str, Any]:
    return {key: getattr(group, key) for key in _CHECKS if getattr(group, key) is not None}


def settings_of(group: Group) -> dict[str, Any]:
    return {key: value for key, value in _given(group).items() if key != "name"}


def label_of(group: Group) -> str:
    return group.name or str(Match(group.match))


def as_dict(group: Group) -> dict[str, Any]:
    """What `as_group` takes. A schedule and an optimizer stay objects."""
    return {"match": Match(group.match).as_patterns(), **_given(group)}


def as_group(value: Any) -> Group:
    if isinstance(value, Group):
        return value
    if not isinstance(value, Mapping) or "match" not in value:
        raise ValueError(f"`groups` must hold `Group`s, or dicts with a `match`. Got: {value!r}")
    for key in value.keys() - {"match", *_CHECKS}:
        raise ValueError(f"A group has no setting `{key}`.{checks.suggestion(str(key), _CHECKS)}")
    return Group(**value)


def as_groups(name: str, value: Any) -> tuple[Group, ...]:
    groups = value if isinstance(value, list | tuple) else [value]
    return tuple(as_group(group) for group in groups if group is not None)
