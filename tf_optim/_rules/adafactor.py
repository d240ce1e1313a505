"""Adafactor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate, Live
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Reductions,
    Rule,
    Slot,
    Tensors,
    Update,
    lerp,
    lerp_positive,
)

_BETA_2_DECAY = -0.8


class Coefficients(NamedTuple):
    one_minus_decay: Scalar
    epsilon_1: Scalar
    rho: Scalar
    scale_by_parameter: Scalar
    epsilon_2: Scalar
    inverse_clip_threshold: Scalar
    one_minus_beta_1: Scalar


@dataclasses.dataclass(frozen=True)
class AdafactorRule(Rule, Reductions):
    """Adam's scaling from a second moment that is kept as two means.

    With q = g**2 + epsilon_1, the decay d at update t, and the factored axes i and j:

        R = d * R + (1 - d) * mean_j(q)
        C = d * C + (1 - d) * mean_i(q)
        x = g / sqrt(R / mean_i(R)) / sqrt(C)     # not factored: g / sqrt(v), v like R
        x /= max(1, rms(x) / clip_threshold)
        u = min(lr, 1 / sqrt(t)) * max(rms(p), epsilon_2) * x
        p -= u

    The defaults give Keras's results. A factored variable keeps only `row_moment`, which lacks axis
    j, and `column_moment`, which lacks axis i < j. For a `(3, 3, 16, 32)` kernel they are
    `(3, 3, 16)` and `(3, 3, 32)`. Any other variable keeps a full `v`.

    Gated-off blocks and the unused rows of a lazy variable enter the two moments as zero
    gradients. The two root mean squares leave them out.

    Args:
        beta_2_decay: d = 1 - t**beta_2_decay.
        epsilon_1: Added to each squared gradient.
        epsilon_2: The least parameter scale.
        clip_threshold: The largest root mean square of x. None is off.
        relative_step: Limits the learning rate to `1 / sqrt(t)`, before any group's scale.
        beta_1: If not 0, u is replaced by its running mean with this decay, at 4 bytes a weight.
        beta_2: If given, d = beta_2 * (1 - beta_2**(t - 1)) / (1 - beta_2**t), as in Adam.
        multiply_by_parameter_scale: False leaves out the factor `max(rms(p), epsilon_2)`.
        factored: False keeps a full second moment for every variable.
        factored_axes: "last" two axes, as in Keras and tensor2tensor, or the two "largest", as in
            Mesh TensorFlow, with ties to the earlier one. Other axes are batch axes.
        min_dim_size_to_factor: A variable is factored only if both axes are at least this long.
    """

    family = "adafactor"

    beta_2_decay: float
    epsilon_1: float
    epsilon_2: float
    clip_threshold: float | None
    relative_step: bool
    beta_1: Any
    beta_2: Any
    multiply_by_parameter_scale: bool
    factored: bool
    factored_axes: str
    min_dim_size_to_factor: int

    def __post_init__(self) -> None:
        self._check("beta_2_decay", checks.number, at_most=0)
        # Anything smaller is 0 in float32 once it is averaged, and a zero gradient gives 0 / 0.
        self._check("epsilon_1", checks.number, at_least=1e-37)
        self._check("epsilon_2", checks.number, at_least=0)
        self._check_if_given("clip_threshold", checks.number, above=0)
        self._check("beta_1", checks.hyperparameter, at_least=0, below=1)
        if self.beta_2 is not None:
            self._check("beta_2", checks.hyperparameter, at_least=0, below=1)
            if self.beta_2_decay != _BETA_2_DECAY:
                raise ValueError("`beta_2` and `beta_2_decay` are two decay schedules. Give one.")
        for name in ("relative_step", "multiply_by_parameter_scale", "factored"):
            self._check(name, checks.flag)
        checks.choice("factored_axes", self.factored_axes, ("last", "largest"))
        self._check("min_dim_size_to_factor", checks.integer, at_least=0)

    def _axes(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        if not self.factored or len(shape) < 2 or 0 in shape:
            return None
        axes = list(range(len(shape)))[::-1]
        if self.factored_axes == "largest":
            axes.sort(key=lambda axis: (-shape[axis], axis))
        i, j = sorted(axes[:2])
        return (i, j) if min(shape[i], shape[j]) >= self.min_dim_size_to_factor else None

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        axes = self._axes(shape)
        name = "adafactor" if axes else "adafactor_full"
        slots = () if axes else (Slot("v", signed=False),)
        if scalars.is_zero(self.beta_1):
            return Kernel(name, slots, Coefficients._fields, axes)
        return Kernel(
            name + "_momentum", (*slots, Slot("m", signed=True)), Coefficients._fields, axes
        )

    def coefficients(self, now: Update) -> Coefficients:
        if self.beta_2 is None:
            one_minus_decay = now.t**self.beta_2_decay
        else:
            beta_2 = now.setting("beta_2")
            one_minus_decay = (1 - beta_2) / (1 - beta_2**now.t)
        learning_rate = now.learning_rate
        if self.relative_step:
            limit = now.t**-0.5
            learning_rate = scalars.select(now.base_lr < limit, now.base_lr, limit) * now.scale
        return Coefficients(
            one_minus_decay,
            self.epsilon_1,
            learning_rate,
            float(self.multiply_by_parameter_scale),
            self.epsilon_2,
            1 / self.clip_threshold if self.clip_threshold else 0.0,
            1 - now.setting("beta_1"),
        )

    def terms(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> list[tf.Tensor]:
        squares = g * g
        if "v" in slots:
            squares /= _blend(c, slots["v"], squares)
        return [squares, p * p, tf.ones_like(p)]

    def prepare(self, c: Coefficients, sums: Sequence[tf.Tensor], decay: tf.Tensor) -> Coefficients:
        rho, count = c.rho, tf.maximum(sums[2], 1)
        if self.multiply_by_parameter_scale:
            rho *= tf.maximum(tf.sqrt(sums[1] / count) * tf.abs(1 - decay), c.epsilon_2)
        rho /= tf.maximum(tf.sqrt(sums[0] / count) * c.inverse_clip_threshold, 1)
        return c._replace(rho=rho)

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        if "v" in slots:
            slots["v"] = _blend(c, slots["v"], g * g)
            g /= tf.sqrt(slots["v"])
        u = c.rho * g
        if "m" in slots:
            u = slots["m"] = lerp(slots["m"], u, c.one_minus_beta_1)
        return p - u


def _blend(c: Coefficients, moment: tf.Tensor, squares: tf.Tensor) -> tf.Tensor:
    return lerp_positive(moment, squares + c.epsilon_1, c.one_minus_decay)


def factor(
    c: Coefficients, g: tf.Tensor, axes: tuple[int, int], rows: tf.Tensor, columns: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the gradient divided by its factored root mean square, and the two new moments."""
    i, j = axes
    rows = _blend(c, rows, tf.reduce_mean(g * g, j))
    columns = _blend(c, columns, tf.reduce_mean(g * g, i))
    row_factors = tf.math.rsqrt(rows) * tf.sqrt(tf.reduce_mean(rows, i, keepdims=True))
    column_factors = tf.math.rsqrt(columns)
    return g * tf.expand_dims(row_factors, j) * tf.expand_dims(column_factors, i), rows, columns


class Adafactor(Constructor):
    """Adafactor, in place of `keras.optimizers.Adafactor`.

    Examples:
        >>> mesh = tf_optim.Adafactor(0.01, factored_axes="largest", min_dim_size_to_factor=128)
        >>> fixed = tf_optim.Adafactor(5e-4, relative_step=False, multiply_by_parameter_scale=False)
        >>> model.compile(tf_optim.Adafactor(0.01), "mse")  # as in tensor2tensor

    References:
        - Shazeer and Stern 2018, Adafactor: Adaptive Learning Rates with Sublinear Memory Cost.
          arXiv:1804.04235
    """

    _rule: ClassVar[type[Rule]] = AdafactorRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_2_decay: float = _BETA_2_DECAY,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float | None = 1.0,
        relative_step: bool = True,
        *more: Any,
        beta_1: Live = 0.0,
        beta_2: Live | None = None,
        multiply_by_parameter_scale: bool = True,
        factored: bool = True,
        factored_axes: str = "last",
        min_dim_size_to_factor: int = 1,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())
