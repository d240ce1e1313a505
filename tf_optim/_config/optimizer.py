"""An optimizer's settings, as one immutable value."""

import dataclasses
from typing import TYPE_CHECKING, Any

from tf_optim._base import checks
from tf_optim._config import grouping
from tf_optim._config import options as shared
from tf_optim._config.options import Options
from tf_optim._config.selection import Exclusions

if TYPE_CHECKING:
    from tf_optim._rules.base import Rule

# A group's optimizer takes these from the outer one, unless it has its own.
INHERITED = ("seed", "backend", "gated", "param_qspec", "warmup_steps")


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerConfig:
    """The current learning rate is not part of it: that is an input of each step."""

    class_name: str
    rule: "Rule"
    options: Options
    initial_lr: Any
    exclusions: Exclusions = dataclasses.field(default_factory=Exclusions)

    def names(self) -> list[str]:
        return checks.field_names(self.rule) + checks.field_names(self.options)

    def get(self, name: str) -> Any:
        return getattr(self.rule if name in checks.field_names(self.rule) else self.options, name)

    def with_setting(self, name: str, value: Any) -> "OptimizerConfig":
        change = {name: value}
        if name in checks.field_names(self.rule):
            return dataclasses.replace(self, rule=dataclasses.replace(self.rule, **change))
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **change))

    def without_variables(self) -> "OptimizerConfig":
        """A copy that holds no layer or variable of a model."""
        groups = [grouping.as_dict(group) for group in self.options.groups]
        return dataclasses.replace(self.with_setting("groups", groups), exclusions=Exclusions())

    def options_within(self, outer: Options, may_clip: bool) -> Options:
        """The options of its variables, as the optimizer of a group in one with `outer`."""
        given = self.options.in_use()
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
