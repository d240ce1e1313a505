"""Resolves an optimizer's groups, and their optimizers, to the config of each variable."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tf_optim._base import checks, scalars, views
from tf_optim._config import grouping, selection
from tf_optim._config.averaging import Averaging
from tf_optim._config.grouping import Group
from tf_optim._config.optimizer import OptimizerConfig
from tf_optim._config.options import Options
from tf_optim._config.selection import Membership

if TYPE_CHECKING:
    from tf_optim._rules.base import Rule

# In the optimizer's groups, and then in those of the variable's group optimizer, if it has one.
Memberships = tuple[Membership, ...]


class VariableConfig(NamedTuple):
    """The resolved hyperparameters of one variable."""

    optimizer_index: int  # 0 is the optimizer itself, and the others are those of its groups
    optimizer: OptimizerConfig
    rule: "Rule"
    options: Options
    averaging: Averaging | None
    settings: dict[str, Any]  # those that its groups give
    labels: tuple[str, ...]  # of the groups that gave them
    memberships: Memberships
    names: tuple[str, ...]  # of the named groups that match, whether or not they set anything


class GroupResolver:
    """An optimizer's config and those of its groups' optimizers, checked against each other."""

    def __init__(self, own: OptimizerConfig, averaging: Averaging | None) -> None:
        self.averaging, self.groups = averaging, own.options.all_groups
        others = [group.optimizer for group in self.groups if group.optimizer is not None]
        self.group_optimizers = list(dict.fromkeys(others))
        self.configs: list[OptimizerConfig] = [own, *(o._config for o in self.group_optimizers)]
        within = [c.options_within(own.options, own.rule.only_groups) for c in self.configs[1:]]
        self.options = [own.options, *within]
        indices = {optimizer: k for k, optimizer in enumerate(self.group_optimizers, 1)}
        self._indices = [indices.get(group.optimizer, 0) for group in self.groups]
        self._resolved: dict[Memberships, VariableConfig] = {}
        for index in range(len(self.configs)):
            self._check(index)

    def _check(self, index: int) -> None:
        config, options = self.configs[index], self.options[index]
        groups = [g for g, own in zip(self.groups, self._indices, strict=True) if own == index]
        if index:
            groups += options.all_groups
        elif self.group_optimizers:  # such a group may be meant for another optimizer's variables
            groups = []
        config.rule.check(config.initial_lr, dataclasses.replace(options, groups=groups))
        rules = [config.rule.with_group(grouping.settings_of(group)) for group in groups]
        _check_qspecs([config.rule, *rules], options)
        if options.rowwise or any(group.rowwise for group in groups):
            config.rule.rowwise_kernel((1, 1))

    @functools.cached_property
    def dynamic_settings(self) -> list[dict[str, Any]]:
        """For each config, the settings that are read on each step."""
        found = [{name: config.get(name) for name in config.names()} for config in self.configs]
        if self.averaging is not None:
            found[0] |= {n: getattr(self.averaging, n) for n in checks.field_names(self.averaging)}
        return [{name: x for name, x in own.items() if checks.is_live(x)} for own in found]

    @functools.cached_property
    def dynamic_group_lrs(self) -> list[Any]:
        values = (group.learning_rate for options in self.options for group in options.groups)
        return list({id(x): x for x in values if checks.is_live(x)}.values())

    @property
    def patterns(self) -> list[list[str]]:
        return [part for options in self.options for part in selection.patterns_of(options)]

    def matches_like(self, other: "GroupResolver") -> bool:
        """Whether both give every variable the same memberships."""
        return self._selectors() == other._selectors()

    def _selectors(self) -> Any:
        parts: list[Any] = [self._indices]
        for config, options in zip(self.configs, self.options, strict=True):
            patterns = options.include_in_weight_decay, options.exclude_from_weight_decay
            matches = [id(group.match) for group in options.groups]
            parts.append((matches, list(options.lr_map or ()), patterns, config.exclusions))
        return parts

    def memberships(
        self, variables: Sequence[Any], warn: bool, ignored: Collection[str] = ()
    ) -> list[Memberships]:
        """The patterns in `ignored` match nothing."""

        def within(index: int, own: Sequence[Any]) -> list[Membership]:
            candidates = grouping.Candidates(own, warn, ignored)
            return selection.resolve(
                candidates, self.options[index], self.configs[index].exclusions
            )

        outer = within(0, variables)
        for variable, membership in zip(variables, outer, strict=True):
            optimizers = {self._indices[k] for k in membership.groups} - {0}
            if len(optimizers) > 1 and self.configs[0].rule.only_groups:
                path = views.path_of(variable)
                raise ValueError(f"Variable '{path}' belongs to the layers of two optimizers.")
        found: list[Memberships] = [(membership,) for membership in outer]
        indices = [self._optimizer_index(membership) for membership in outer]
        for index in set(indices) - {0}:
            own = [k for k, each in enumerate(indices) if each == index]
            for k, membership in zip(own, within(index, [variables[k] for k in own]), strict=True):
                found[k] += (membership,)
        return found

    def _optimizer_index(self, membership: Membership) -> int:
        return next(filter(None, (self._indices[k] for k in membership.groups)), 0)

    def fits(self, memberships: Memberships) -> bool:
        """Whether saved memberships name only groups that exist."""
        if not set(memberships[0].groups) <= set(range(len(self.groups))):
            return False
        index = self._optimizer_index(memberships[0])
        inner = {k for membership in memberships[1:] for k in membership.groups}
        return inner <= set(range(len(self.options[index].all_groups)))

    def config_of(self, memberships: Memberships) -> VariableConfig:
        if memberships not in self._resolved:
            self._resolved[memberships] = self._combine(memberships)
        return self._resolved[memberships]

    def _combine(self, memberships: Memberships) -> VariableConfig:
        index, labels = self._optimizer_index(memberships[0]), []
        config, options = self.configs[index], self.options[index]
        levels = zip(memberships, (self.groups, options.all_groups), strict=False)
        groups = [own[k] for membership, own in levels for k in membership.groups]
        settings: dict[str, Any] = {}
        for group in groups:
            given = grouping.settings_of(group)
            if not given.keys() <= settings.keys():
                labels.append(grouping.label_of(group))
            settings = given | settings
        if not all(membership.decays for membership in memberships):
            settings["weight_decay"] = 0.0
        if self.group_optimizers:
            own = Group("", **{name: x for name, x in settings.items() if name != "optimizer"})
            config.rule.check(config.initial_lr, dataclasses.replace(options, groups=[own]))
            if own.rowwise:
                config.rule.rowwise_kernel((1, 1))
        return VariableConfig(
            optimizer_index=index,
            optimizer=config,
            rule=config.rule,
            options=options,
            averaging=self.averaging,
            settings=settings,
            labels=tuple(labels),
            memberships=memberships,
            names=tuple(dict.fromkeys(group.name for group in groups if group.name)),
        )


def _check_qspecs(rules: Sequence["Rule"], options: Options) -> None:
    """Raises if a simulated format is given for a moment that none of the rules has."""
    for name, moment in (("mean_qspec", "first moment"), ("var_qspec", "second moment")):
        if getattr(options, name) is None:
            continue
        if options.state_dtype == "int8":
            raise ValueError(f"`{name}` cannot be simulated in the format of state_dtype='int8'.")
        if not any(name in rule.kernel((1,)).qspec_options().values() for rule in rules):
            raise ValueError(
                f"`{name}` is given, but with these settings {type(rules[0]).__name__} keeps no "
                f"{moment} that can be rounded."
            )


def warn_of_micro_steps(options: Options, learning_rate: Any) -> None:
    sources = [learning_rate, *(group.learning_rate for group in options.groups)]
    if options.micro_steps > 1 and any(map(scalars.is_schedule, sources)):
        warnings.warn(
            f"With gradient_accumulation_steps={options.micro_steps}, tf_optim gives a "
            "schedule the number of updates, where Keras gives it the number of micro-steps.",
            stacklevel=5,
        )
