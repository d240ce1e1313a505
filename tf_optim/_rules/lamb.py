"""LAMB, as Keras has it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules import moments
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Reductions,
    Rule,
    Tensors,
    Update,
    corrected_root,
)


class Coefficients(NamedTuple):
    learning_rate: Scalar
    correction: Scalar
    one_minus_beta_1: Scalar
    one_minus_beta_2: Scalar
    epsilon: Scalar
    inner_decay: Scalar
    adapts: Scalar


@dataclasses.dataclass(frozen=True)
class LambRule(moments.MomentRule, Reductions):
    """Adam's direction, scaled to the variable's norm. With Adam's bias-corrected m and v:

        u = m / (sqrt(v) + epsilon)
        p -= lr * norm(p) / norm(u) * u       # this trust ratio is 1 if either norm is 0

    As in Keras, weight decay comes before this. `addons.LAMB` has it inside u, as the paper does.
    The state is `m` and `v`: 8 bytes per parameter. The norms take a second pass over the gradient.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
    """

    family = "lamb"
    adapts: ClassVar[bool] = True

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("lamb", moments.SLOTS, Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        beta_1, beta_2 = now.setting("beta_1"), now.setting("beta_2")
        root = corrected_root(beta_2, now.t)
        return Coefficients(
            now.learning_rate,
            root / (1 - beta_1**now.t),
            1 - beta_1,
            1 - beta_2,
            now.setting("epsilon") * root,
            now.weight_decay if self.owns_decay else 0.0,
            float(self.adapts),
        )

    def terms(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> list[tf.Tensor]:
        return [tf.square(_direction(c, g, p, dict(slots))), p * p]

    def prepare(self, c: Coefficients, sums: Sequence[tf.Tensor], decay: tf.Tensor) -> Coefficients:
        direction, weights = tf.sqrt(sums[0]), tf.sqrt(sums[1]) * tf.abs(1 - decay)
        adapts = tf.not_equal(c.adapts, 0) & (direction > 0) & (weights > 0)
        return c._replace(
            learning_rate=tf.where(adapts, c.learning_rate * (weights / direction), c.learning_rate)
        )

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return p - c.learning_rate * _direction(c, g, p, slots)


def _direction(c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
    m, v = moments.advance(c, g, slots)
    return c.correction * m / (tf.sqrt(v) + c.epsilon) + c.inner_decay * p


class Lamb(Constructor):
    """LAMB, in place of `keras.optimizers.Lamb`.

    Examples:
        >>> model.compile(tf_optim.Lamb(2e-3, warmup_steps=100), "mse")

    References:
        - You et al. 2019, Large Batch Optimization for Deep Learning: Training BERT in 76 minutes.
          arXiv:1904.00962
    """

    _rule: ClassVar[type[Rule]] = LambRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        *more: Any,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
