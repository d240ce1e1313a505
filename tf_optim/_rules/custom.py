"""The place of the rule in an optimizer that is written in Python."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_optim._config.options import Options
from tf_optim._rules.base import Kernel, Rule, Tensors, Update
from tf_optim._rules.sgd import Plain


@dataclasses.dataclass(frozen=True)
class CustomRule(Rule):
    """It keeps no slots of its own: the subclass creates its state, and updates each variable."""

    family = "custom"

    def check(self, learning_rate: Any, options: Options) -> None:
        if options.backend == "native" and not any(group.optimizer for group in options.groups):
            raise ValueError('`backend="native"` needs a built-in rule, not one written in Python.')
        for name, default in (("state_dtype", "float32"), ("lazy", False), ("rowwise", False)):
            holders = options, *(group for group in options.groups if group.optimizer is None)
            if any(getattr(holder, name) not in (None, default) for holder in holders):
                raise ValueError(
                    f"`{name}` needs a built-in rule. An optimizer that is written in Python keeps "
                    "its state and treats sparse rows as its own code does."
                )

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("", (), Plain._fields)

    def coefficients(self, now: Update) -> Plain:
        return Plain(now.learning_rate)

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        raise NotImplementedError(
            "A subclass of `tf_optim.Optimizer` must define its update: `update_step`, or "
            "under `legacy`, `_resource_apply_dense` and `_resource_apply_sparse`."
        )
