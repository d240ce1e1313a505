"""Follow the regularized leader."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors, clamp


@dataclasses.dataclass
class Ftrl(Rule):
    """With k = -learning_rate_power, the accumulator n and the linear term z:

        n_new = n + g**2
        z += g + 2 * l2_shrinkage * p - (n_new**k - n**k) / rate * p
        p = (clip(z, -l1, l1) - z) / ((n_new**k + beta) / rate + 2 * l2)

    The weights are computed from z, so `linear` stays float32 whatever `state_dtype` is.

    Args:
        learning_rate_power: How the rate falls with the accumulator. 0 keeps it fixed.
        initial_accumulator_value: Where n starts.
        l1_regularization_strength: l1 above.
        l2_regularization_strength: l2 above.
        l2_shrinkage_regularization_strength: An L2 penalty that does not enter n.
        beta: beta above.
    """

    family = "ftrl"

    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self)):
            bound = {"at_most" if name == "learning_rate_power" else "at_least": 0}
            setattr(self, name, checks.number(name, getattr(self, name), **bound))

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        slots = (
            Slot("accumulator", signed=False, fill=self.initial_accumulator_value),
            Slot("linear", signed=True, exact=True),
        )
        return Kernel("ftrl" if self.learning_rate_power == -0.5 else "ftrl_power", slots)

    def coefficients(self, now: Moment) -> list[Scalar]:
        inverse_rate = tf.math.reciprocal_no_nan(scalars.tensor(now.rate))
        return [
            inverse_rate,
            -self.learning_rate_power,
            self.l1_regularization_strength,
            2 * self.l2_regularization_strength + self.beta * inverse_rate,
            2 * self.l2_shrinkage_regularization_strength,
        ]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        inverse_rate, power, l1, twice_l2, twice_shrinkage = c

        def root_of(n: tf.Tensor) -> tf.Tensor:
            return tf.sqrt(n) if self.learning_rate_power == -0.5 else n**power

        old_root = root_of(slots["accumulator"])
        slots["accumulator"] += g * g
        root = root_of(slots["accumulator"])
        slots["linear"] += g + twice_shrinkage * p - (root - old_root) * inverse_rate * p
        z, quadratic = slots["linear"], root * inverse_rate + twice_l2
        return tf.where(quadratic != 0, (clamp(z, l1) - z) / quadratic, p)
