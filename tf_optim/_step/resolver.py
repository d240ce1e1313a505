"""Works out what an optimizer's groups, and their optimizers, give each variable."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from tf_optim._base import scalars, views
from tf_optim._config import grouping, selection
from tf_optim._config.grouping import Group
from tf_optim._config.options import Options
from tf_optim._config.selection import Membership
from tf_optim._rules.custom import CustomRule
from tf_optim._rules.recipe import OptimizerConfig
from tf_optim._state.spec import VariableConfig, check_qspecs, rule_with

Memberships = tuple[Membership, ...]


class GroupResolver:
    """An optimizer's recipe and those of its groups, checked against each other."""

    def __init__(self, own: OptimizerConfig) -> None:
        self.groups = own.options.all_groups
        lenders = [group.optimizer for group in self.groups if group.optimizer is not None]
        self.recipes = [own, *dict.fromkeys(lender._recipe for lender in lenders)]
        for lender in lenders:
            _check_lender(lender, own)
        lent = [r.options_within(own.options, own.rule.only_groups) for r in self.recipes[1:]]
        self.options = [own.options, *lent]
        self._own_groups = [options.all_groups for options in self.options]
        self._terms: dict[Memberships, VariableConfig] = {}
        self.selectors = self._selectors()  # all that memberships depend on
        for number, recipe in enumerate(self.recipes):
            self._check(number, recipe)

    def _number(self, group: Group) -> int:
        return 0 if group.optimizer is None else self.recipes.index(group.optimizer._recipe)

    def _check(self, number: int, recipe: OptimizerConfig) -> None:
        rule, options = recipe.rule, self.options[number]
        # A group without an optimizer may yet be meant for the variables of another's.
        groups = [g for g in self.groups if self._number(g) == number]
        groups = [g for g in groups if number or len(self.recipes) == 1]
        groups += self._own_groups[number] if number else ()
        rule.check(recipe.initial_lr, dataclasses.replace(options, groups=groups))
        for group in groups:
            rule_with(rule, grouping.settings_of(group))
        check_qspecs(rule, options, groups)
        if options.rowwise or any(group.rowwise for group in groups):
            rule.rowwise_kernel((1, 1))

    @property
    def patterns(self) -> list[list[str]]:
        return [part for options in self.options for part in selection.patterns_of(options)]

    def _selectors(self) -> Any:
        parts: list[Any] = [[self._number(group) for group in self.groups]]
        for recipe, options in zip(self.recipes, self.options, strict=True):
            patterns = options.include_in_weight_decay, options.exclude_from_weight_decay
            matches = [id(group.match) for group in options.groups]
            parts.append((matches, list(options.lr_map or ()), patterns, recipe.exclusions))
        return parts

    def resolve(self, variables: Sequence[Any], warn: bool) -> list[Memberships]:
        outer = selection.resolve(variables, self.options[0], self.recipes[0].exclusions, warn)
        found: list[Memberships] = [(membership,) for membership in outer]
        numbers = [self._recipe_of(membership) for membership in outer]
        for variable, membership in zip(variables, outer, strict=True):
            served = {self._number(self.groups[k]) for k in membership.groups} - {0}
            if len(served) > 1 and self.recipes[0].rule.only_groups:
                path = views.path_of(variable)
                raise ValueError(f"Variable '{path}' belongs to the layers of two optimizers.")
        for number in set(numbers) - {0}:
            own = [k for k, each in enumerate(numbers) if each == number]
            options, exclusions = self.options[number], self.recipes[number].exclusions
            inner = selection.resolve([variables[k] for k in own], options, exclusions, warn)
            for k, membership in zip(own, inner, strict=True):
                found[k] += (membership,)
        return found

    def _recipe_of(self, membership: Membership) -> int:
        return next(filter(None, (self._number(self.groups[k]) for k in membership.groups)), 0)

    def terms(self, memberships: Memberships) -> VariableConfig:
        if memberships not in self._terms:
            self._terms[memberships] = self._combine(memberships)
        return self._terms[memberships]

    def _combine(self, memberships: Memberships) -> VariableConfig:
        number, labels = self._recipe_of(memberships[0]), []
        settings: dict[str, Any] = {}
        levels = zip(memberships, (self.groups, self._own_groups[number]), strict=False)
        groups = [own[k] for membership, own in levels for k in membership.groups]
        for group in groups:
            given = grouping.settings_of(group)
            if not given.keys() <= settings.keys():
                labels.append(grouping.label_of(group))
            settings = given | settings
        if not all(membership.decays for membership in memberships):
            settings["weight_decay"] = 0.0
        recipe, options = self.recipes[number], self.options[number]
        if len(self.recipes) > 1:
            own = Group("", **{name: x for name, x in settings.items() if name != "optimizer"})
            recipe.rule.check(recipe.initial_lr, dataclasses.replace(options, groups=[own]))
            if own.rowwise:
                recipe.rule.rowwise_kernel((1, 1))
        names = tuple(dict.fromkeys(group.name for group in groups if group.name))
        return VariableConfig(
            number, recipe.rule, options, settings, tuple(labels), memberships, names
        )


def _check_lender(lender: Any, own: OptimizerConfig) -> None:
    name = type(lender).__name__
    if lender._recipe is own:
        raise ValueError("An optimizer cannot be the optimizer of one of its own groups.")
    if lender._front_end is not own.owner._front_end:  # type: ignore[attr-defined]
        raise ValueError(f"A group's optimizer, {name}, must be from the same front end.")
    if isinstance(lender._recipe.rule, CustomRule) or lender._overrides:
        raise ValueError(
            f"A group's optimizer lends only a built-in rule, but {name} overrides "
            f"{', '.join(lender._overrides) or 'its update'}. Make it the outer optimizer."
        )
    for setting in ("gradient_transformers", "gradient_aggregator"):
        if lender._has_own(setting):
            raise ValueError(
                f"A group's optimizer has `{setting}`, but that belongs to the whole step. "
                "Set it on the optimizer that has the group."
            )


def warn_of_micro_steps(options: Options, learning_rate: Any) -> None:
    scheduled = scalars.is_schedule(learning_rate) or any(
        map(grouping.has_schedule, options.groups)
    )
    if scheduled and options.micro_steps > 1:
        warnings.warn(
            f"With gradient_accumulation_steps={options.micro_steps}, tf_optim gives a "
            "schedule the number of updates, where Keras gives it the number of micro-steps.",
            stacklevel=5,
        )
