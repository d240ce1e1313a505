"""An optimizer's settings as they stand: its own, or those that it lends to another's group."""

import copy
import dataclasses
import weakref
from typing import Any, Protocol

import tensorflow as tf

from tf_optim._base import checks, scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._config import grouping
from tf_optim._config import options as shared
from tf_optim._config.options import Options
from tf_optim._config.selection import Exclusions
from tf_optim._rules.base import Rule

# A group's optimizer takes these from the outer one, unless it has its own.
INHERITED = ("seed", "backend", "gated", "param_qspec", "warmup_steps")


class RateOwner(Protocol):
    def _rate_source(self) -> Any:
        """The optimizer's rate: a variable, a schedule or a function."""

    def _rate_variable(self) -> tf.Variable | None:
        """The variable that holds the rate, if one does."""

    def _update_counter(self) -> tf.Variable: ...

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor: ...


class User(Protocol):
    @property
    def is_traced(self) -> bool: ...

    def refresh(self) -> None:
        """Takes up changed settings, or raises and stays as it was."""


class StateChangeError(ValueError):
    """A change would need other state than a user of the recipe has."""


class OptimizerConfig:
    def __init__(self, owner: RateOwner, rule: Rule, options: Options, initial_lr: Any) -> None:
        self.owner, self.rule, self.options, self.initial_lr = owner, rule, options, initial_lr
        self.exclusions = Exclusions()
        self.variables: dict[str, tf.Variable] = {}  # that hold numbers of `rule` or `options`
        self.users: weakref.WeakSet[User] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"users": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, users=weakref.WeakSet())

    def without_variables(self) -> "OptimizerConfig":
        """A copy that holds no layer or variable of a model."""
        recipe = copy.copy(self)
        groups = [grouping.as_dict(group) for group in self.options.groups]
        recipe.options = dataclasses.replace(self.options, groups=groups)
        recipe.exclusions = Exclusions()
        return recipe

    def names(self) -> list[str]:
        return checks.field_names(self.rule) + checks.field_names(self.options)

    def _part(self, name: str) -> str:
        return "rule" if name in checks.field_names(self.rule) else "options"

    def holder(self, name: str) -> Any:
        return getattr(self, self._part(name))

    def get(self, name: str) -> Any:
        return getattr(self.holder(name), name)

    def set(self, name: str, value: Any) -> None:
        try:
            self.replace(self._part(name), dataclasses.replace(self.holder(name), **{name: value}))
        except StateChangeError:
            raise ValueError(
                f"`{name}` decides which state is kept, or how it starts, so it cannot change now "
                "that the state exists."
            ) from None

    def replace(self, part: str, value: Any) -> None:
        """Changes "rule", "options" or "exclusions" for every user, or for none."""
        before = getattr(self, part)
        setattr(self, part, value)
        try:
            self.refresh_users()
        except Exception:
            setattr(self, part, before)
            self.refresh_users()
            raise

    def refresh_users(self) -> None:
        for user in list(self.users):
            user.refresh()

    def read(self, name: str, iterations: tf.Tensor | None = None) -> Scalar:
        """A setting's value in this step. A schedule gets `iterations`, or else the owner's."""
        value = self.get(name)
        if scalars.is_schedule(value):
            if iterations is None:
                iterations = tf.convert_to_tensor(self.owner._update_counter())
            return self.evaluate(value, iterations)
        if name not in self.variables:
            return scalars.read(value)
        # The variable is float32, as OptimizerV2's users expect. 1 - beta needs more digits, so the
        # number itself serves for as long as the variable holds its rounding.
        variable = self.variables[name]
        if tf.compat.v1.executing_eagerly_outside_functions():
            held = scalars.read(variable)
        else:  # no checkpoint has it, so a session that was restored may not have initialized it
            read, unset = (lambda: scalars.read(variable)), (lambda: scalars.tensor(value))
            held = tf.cond(views.local(variable).is_initialized(), read, unset)
        return scalars.select(scalars.equal(held, scalars.as_float32(value)), value, held)

    def evaluate(self, learning_rate: Any, iterations: tf.Tensor) -> Scalar:
        if scalars.is_schedule(learning_rate):
            learning_rate = self.owner._call_schedule(learning_rate, iterations)
        return scalars.read(learning_rate)

    def options_within(self, outer: Options, may_clip: bool) -> Options:
        """The options of the variables that this recipe serves in an optimizer with `outer`."""
        given = self.options.off_default()
        own_clips = shared.CLIPS if may_clip and self.options.clips and not outer.clips else ()
        for name in given:
            if name not in (*shared.PER_VARIABLE, *own_clips):
                raise ValueError(
                    f"A group's optimizer has `{name}={self.get(name)!r}`, but that belongs to the "
                    "whole step. Set it on the optimizer that has the group."
                )
        if any(group.optimizer is not None for group in self.options.groups):
            raise ValueError("A group's optimizer cannot have groups with optimizers of their own.")
        names = [name for name in shared.PER_VARIABLE if name in given or name not in INHERITED]
        return dataclasses.replace(outer, **{n: self.get(n) for n in (*names, *own_clips)})
