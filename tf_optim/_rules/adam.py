"""Adam and AMSGrad."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar, is_zero
from tf_optim._rules.base import Kernel, Moment, Rule, Slot, Tensors, approach, clamp


@dataclasses.dataclass
class Adam(Rule):
    """At update t, with gradient g and weights p:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        p -= rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    As in Keras, and unlike the paper and PyTorch, epsilon is added to the uncorrected root.
    The state is `m` and `v`: 8 bytes per parameter, 4 in bfloat16 and 2.02 in int8.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        amsgrad: Divides by the root of `vhat`, the largest `v` so far.
        clip_sigma: Clamps the g that enters `m` to this many times `sqrt(v)`. 0 is off.
        bias_correction: False leaves out the factor with the powers of t, as BERT does.
    """

    family = "adam"
    adjustable = ("beta_1", "beta_2")

    beta_1: Any = 0.9
    beta_2: Any = 0.999
    epsilon: Any = 1e-7
    amsgrad: bool = False
    _: dataclasses.KW_ONLY
    clip_sigma: Any = 0.0
    bias_correction: bool = True

    def __post_init__(self) -> None:
        self.beta_1 = checks.hyperparameter("beta_1", self.beta_1, at_least=0, below=1)
        self.beta_2 = checks.hyperparameter("beta_2", self.beta_2, at_least=0, below=1)
        self.epsilon = checks.hyperparameter("epsilon", self.epsilon, at_least=0)
        self.amsgrad = checks.flag("amsgrad", self.amsgrad)
        self.clip_sigma = checks.hyperparameter("clip_sigma", self.clip_sigma, at_least=0)
        self.bias_correction = checks.flag("bias_correction", self.bias_correction)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        slots = (Slot("m", signed=True), Slot("v", signed=False))
        if self.amsgrad:
            return Kernel("amsgrad", (*slots, Slot("vhat", signed=False)))
        return Kernel("adam", slots)

    def coefficients(self, now: Moment) -> list[Scalar]:
        beta_1, beta_2 = now.setting("beta_1"), now.setting("beta_2")
        alpha = now.rate
        if self.bias_correction:
            alpha = alpha * ((1 - beta_2**now.t) ** 0.5 / (1 - beta_1**now.t))
        return [alpha, 1 - beta_1, 1 - beta_2, now.setting("epsilon"), now.setting("clip_sigma")]

    def step(self, c: Sequence[tf.Tensor], g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        alpha, one_minus_beta_1, one_minus_beta_2, epsilon, clip_sigma = c
        v = slots["v"] = approach(slots["v"], g * g, one_minus_beta_2)
        if not is_zero(self.clip_sigma):
            g = tf.where(clip_sigma != 0, clamp(g, clip_sigma * tf.sqrt(v)), g)
        m = slots["m"] = approach(slots["m"], g, one_minus_beta_1)
        if self.amsgrad:
            v = slots["vhat"] = tf.maximum(v, slots["vhat"])
        return p - alpha * m / (tf.sqrt(v) + epsilon)
