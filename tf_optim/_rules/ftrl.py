"""Follow the regularized leader."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import Constructor, Kernel, Rule, Slot, Tensors, Update, clamp


class Coefficients(NamedTuple):
    inverse_rate: Scalar
    power: Scalar
    l1: Scalar
    twice_l2: Scalar
    twice_shrinkage: Scalar


@dataclasses.dataclass(frozen=True)
class FtrlRule(Rule):
    """With k = -learning_rate_power, the accumulator n and the linear term z:

        n_new = n + g**2
        z += g + 2 * l2_shrinkage * p - (n_new**k - n**k) / lr * p
        p = (clip(z, -l1, l1) - z) / ((n_new**k + beta) / lr + 2 * l2)

    The state is `accumulator` and `linear`: 8 bytes per parameter. The weights are computed from
    z, so `linear` stays float32 whatever `state_dtype` is.

    Args:
        learning_rate_power: How the learning rate falls with the accumulator. 0 keeps it fixed.
        initial_accumulator_value: Where n starts.
        l1_regularization_strength: l1 above. It sets small weights to exactly 0.
        l2_regularization_strength: l2 above.
        l2_shrinkage_regularization_strength: l2_shrinkage above: an L2 penalty that n leaves out.
        beta: beta above. It damps the first updates.
    """

    family = "ftrl"
    adjustable = (
        "learning_rate_power",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "beta",
    )
    fixed = ("initial_accumulator_value",)

    learning_rate_power: Any
    initial_accumulator_value: float
    l1_regularization_strength: Any
    l2_regularization_strength: Any
    l2_shrinkage_regularization_strength: float
    beta: Any

    def __post_init__(self) -> None:
        for name in checks.field_names(self):
            bound = {"at_most" if name == "learning_rate_power" else "at_least": 0}
            live = name in self.adjustable
            self._check(name, checks.hyperparameter if live else checks.number, **bound)

    @property
    def _takes_roots(self) -> bool:
        return checks.is_number(self.learning_rate_power) and self.learning_rate_power == -0.5

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        slots = (
            Slot("accumulator", signed=False, fill=self.initial_accumulator_value),
            Slot("linear", signed=True, exact=True),
        )
        return Kernel("ftrl" if self._takes_roots else "ftrl_power", slots, Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        inverse_rate = tf.math.reciprocal_no_nan(scalars.tensor(now.learning_rate))
        power, l1, l2, beta = map(now.setting, self.adjustable)
        shrinkage = self.l2_shrinkage_regularization_strength
        return Coefficients(inverse_rate, -power, l1, 2 * l2 + beta * inverse_rate, 2 * shrinkage)

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        def root_of(n: tf.Tensor) -> tf.Tensor:
            return tf.sqrt(n) if self._takes_roots else n**c.power

        old_root = root_of(slots["accumulator"])
        slots["accumulator"] += g * g
        root = root_of(slots["accumulator"])
        slots["linear"] += g + c.twice_shrinkage * p - (root - old_root) * c.inverse_rate * p
        z, quadratic = slots["linear"], root * c.inverse_rate + c.twice_l2
        return tf.where(tf.not_equal(quadratic, 0), (clamp(z, c.l1) - z) / quadratic, p)


class Ftrl(Constructor):
    """FTRL-Proximal, in place of `keras.optimizers.Ftrl`.

    Examples:
        >>> model.compile(tf_optim.Ftrl(0.05, l1_regularization_strength=1e-3), "mse")

    References:
        - McMahan et al. 2013, Ad Click Prediction: a View from the Trenches.
    """

    _rule: ClassVar[type[Rule]] = FtrlRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        learning_rate_power: Live = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Live = 0.0,
        l2_regularization_strength: Live = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: Live = 0.0,
        *more: Any,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
