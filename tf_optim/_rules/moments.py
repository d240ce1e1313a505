"""What the rules that keep Adam's two moments have in common."""

import dataclasses
from typing import Any, ClassVar

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._rules.base import Rule, Slot, Tensors, lerp

SLOTS = Slot("m", signed=True), Slot("v", signed=False)
AMSGRAD_SLOTS = *SLOTS, Slot("vhat", signed=False)


@dataclasses.dataclass(frozen=True)
class MomentRule(Rule):
    adjustable: ClassVar[tuple[str, ...]] = ("beta_1", "beta_2")

    beta_1: Any
    beta_2: Any
    epsilon: Any

    def __post_init__(self) -> None:
        for name in ("beta_1", "beta_2"):
            self._check(name, checks.hyperparameter, at_least=0, below=1)
        self._check("epsilon", checks.hyperparameter, at_least=0)


def advance(c: Any, g: tf.Tensor, slots: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
    """Replaces and returns `m` and `v`."""
    slots["m"] = lerp(slots["m"], g, c.one_minus_beta_1)
    slots["v"] = lerp(slots["v"], g * g, c.one_minus_beta_2)
    return slots["m"], slots["v"]
