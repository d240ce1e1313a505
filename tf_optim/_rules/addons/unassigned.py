"""The place of the rule in Addons' MultiOptimizer, whose groups each bring their own."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Rule, Tensors, Update
from tf_optim._rules.sgd import Plain


@dataclasses.dataclass(frozen=True)
class UnassignedRule(Rule):
    """Each optimizer gives its layers their rule, learning rate, weight decay, state format and
    clipping. A global norm there covers those layers alone. Accumulation, skipping and the EMA are
    options of the MultiOptimizer. A variable in no set is not trained, with a warning, and one in
    two sets is an error.

    It has no learning rate of its own: set that of an optimizer inside, or use `set_lr_scale`. It
    warns if those have state from earlier steps, which only `from_keras` takes over.

    Args:
        optimizers_and_layers: Pairs of an optimizer and a layer, a model or a list of layers. A
            stock optimizer is converted, as by `from_keras`.
        optimizer_specs: In place of those, dicts with an "optimizer" and the names of its
            "weights".
    """

    title = "addons.MultiOptimizer"
    family = "multi"
    only_groups = True

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("sgd", (), Plain._fields)

    def scheduled_lr(self, learning_rate: Scalar, number: Scalar, setting: Any) -> Scalar:
        return 0.0

    def coefficients(self, now: Update) -> Plain:
        return Plain(now.learning_rate)

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return p
