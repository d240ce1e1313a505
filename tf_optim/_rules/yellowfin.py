"""YellowFin: momentum SGD that tunes its own learning rate and momentum."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Unpack

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import Arguments, LearningRate
from tf_optim._config.options import Options
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Observation,
    Rule,
    Slot,
    Tensors,
    Tuner,
    Update,
    lerp,
)
from tf_optim._rules.sgd import heavy_ball

_EPSILON = 1e-6
_FIRST_CLIP_LEVEL = 1e15
_AVERAGES = ("density", "h_min", "h_max", "squared_norm", "norm", "distance")


class Coefficients(NamedTuple):
    momentum: Scalar
    gradient_gain: Scalar
    velocity_gain: Scalar
    nesterov: Scalar
    observed_scale: Scalar
    one_minus_beta: Scalar


@dataclasses.dataclass(frozen=True)
class YellowFinRule(Rule, Tuner):
    """Heavy-ball momentum, with the learning rate and momentum that suit a noisy quadratic.

    Each update estimates the range of curvatures [h_min, h_max], the gradient's variance C and
    the distance D to the optimum, and then sets:

        x = the root in (0, 1) of D**2 * h_min**2 / (2 * C) * x = (1 - x)**3
        momentum = max(x**2, ((sqrt(k) - 1) / (sqrt(k) + 1))**2), with k = h_max / h_min
        lr = (1 - sqrt(momentum))**2 / h_min

    `callbacks.OptimizerLogger` reports the tuned values. A group may set `lr_scale`, but not
    `learning_rate`. A non-finite gradient is always skipped, and an all-zero one does not enter the
    estimates. A lazy variable's running mean covers only the rows in use, which overstates the
    variance a little.

    The state is `momentum`, and `mean`, which stays float32: 8 bytes per parameter.

    Args:
        learning_rate: A number, where the tuning starts. A callback that later halves it halves
            the tuned learning rate. Give a schedule as `lr_factor`.
        momentum: The momentum of the first update.
        clip_thresh: Clips the global norm of the gradient, before the estimates.
        beta: The decay of the running estimates.
        curv_win_width: The number of recent updates from which h_min and h_max come.
        zero_debias: Corrects the estimates for starting at 0.
        delta_mu: Added to the tuned momentum.
        sparsity_debias: Corrects the estimates for the share of zeros in the gradient.
        use_nesterov: Uses Nesterov's momentum.
        use_unsmoothed_lr_mu: Uses each new learning rate and momentum, not their running means.
        h_max_log_smooth: Averages the logarithm of h_max.
        h_min_log_smooth: Averages the logarithm of h_min.
        use_adapt_grad_clip: Clips the gradient's norm to the last `sqrt(h_max)`.
        stat_protect_fac: The estimates see the gradient clipped to `sqrt(this * h_max)`.
        lr_factor: Multiplies the tuned learning rate. A number, a variable or a schedule.
        rate_warmup: Raises the learning rate linearly over the first `10 * curv_win_width` updates.
        tune_first: False makes each update use the values that the one before it tuned.
    """

    family = "yellowfin"
    fixed = ("momentum",)

    momentum: float
    clip_thresh: float | None
    beta: float
    curv_win_width: int
    zero_debias: bool
    delta_mu: float
    sparsity_debias: bool
    use_nesterov: bool
    use_unsmoothed_lr_mu: bool
    h_max_log_smooth: bool
    h_min_log_smooth: bool
    use_adapt_grad_clip: bool
    stat_protect_fac: float
    lr_factor: Any
    rate_warmup: bool
    tune_first: bool

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool:
                self._check(field.name, checks.flag)
        self._check("momentum", checks.number, at_least=0, below=1)
        self._check_if_given("clip_thresh", checks.number, above=0)
        self._check("beta", checks.number, above=0, below=1)
        self._check("curv_win_width", checks.integer, at_least=1, at_most=1_000_000)
        self._check("delta_mu", checks.number, above=-1, below=1)
        self._check("stat_protect_fac", checks.number, above=0)
        self._check("lr_factor", checks.hyperparameter, at_least=0)

    def check(self, learning_rate: Any, options: Options) -> None:
        if not checks.is_number(learning_rate) or learning_rate <= 0:
            raise ValueError(
                "YellowFin's `learning_rate` is only where the tuning starts, and must be a "
                f"positive number. Give a schedule as `lr_factor`. Received: {learning_rate!r}"
            )
        if any(group.learning_rate is not None for group in options.groups):
            raise ValueError(
                "YellowFin tunes the learning rate, so a group can only set `lr_scale`."
            )
        if options.skip_nonfinite is False:
            raise ValueError("YellowFin needs `skip_nonfinite`: one NaN would ruin its estimates.")

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        slots = (Slot("momentum", signed=True), Slot("mean", signed=True, exact=True))
        return Kernel("yellowfin", slots, Coefficients._fields)

    def initial_scalars(self, learning_rate: Any) -> dict[str, np.ndarray]:
        learning_rate = np.float32(learning_rate)  # as Keras holds it, so that their ratio is 1
        values = dict.fromkeys(("count", *_AVERAGES), 0.0) | {
            "first_rate": learning_rate,
            "rate": learning_rate,
            "momentum": self.momentum,
            "clip_level": _FIRST_CLIP_LEVEL,
            "window": np.zeros(self.curv_win_width),
        }
        return {name: np.asarray(value, np.float64) for name, value in values.items()}

    def started(self, tuner: Tensors, learning_rate: Any) -> Tensors:
        first, zeroed = self.initial_scalars(learning_rate), tf.equal(tuner["first_rate"], 0)
        names = "first_rate", "rate", "clip_level"
        values = {name: tf.where(zeroed, first[name], tuner[name]) for name in names}
        values["momentum"] = tf.where(
            tf.equal(tuner["count"], 0), first["momentum"], tuner["momentum"]
        )
        return tuner | values

    def terms(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> list[tf.Tensor]:
        return [
            slots["mean"] * g,
            slots["mean"] * slots["mean"],
            tf.cast(tf.not_equal(g, 0), g.dtype),
        ]

    def tune(self, tuner: Tensors, seen: Observation) -> Tensors:
        norm = tf.sqrt(tf.reduce_sum(seen.squares * seen.clip_scale**2))
        limit = self.clip_thresh or math.inf
        observed_limit = applied_limit = scalars.tensor(limit)
        if self.use_adapt_grad_clip:
            protection = tuner["clip_level"] * math.sqrt(self.stat_protect_fac)
            observed_limit = tf.minimum(observed_limit, protection)
            applied_limit = tf.minimum(observed_limit, tuner["clip_level"])
        observed = scalars.select(norm > observed_limit, observed_limit / norm, 1.0)
        applied = scalars.select(norm > applied_limit, applied_limit / norm, 1.0)

        # The squared norm of the next running mean, beta * b + (1 - beta) * observed * g.
        q, gain = (observed * norm) ** 2, 1 - self.beta
        cross = observed * tf.reduce_sum(seen.rule_sums[:, 0] * seen.clip_scale)
        _, old_mean, nonzeros = tf.unstack(tf.reduce_sum(seen.rule_sums, 0))
        mean = self.beta**2 * old_mean + 2 * self.beta * gain * cross + gain**2 * q

        proposed = self._retune(tuner, q, mean, nonzeros / tf.maximum(scalars.tensor(seen.size), 1))
        new = {name: tf.where(q > 0, proposed.get(name, old), old) for name, old in tuner.items()}
        used = new if self.tune_first else tuner
        return new | {
            "used_rate": used["rate"],
            "used_momentum": used["momentum"],
            "applied_scale": applied,
            "observed_scale": observed,
            "mean_gain": scalars.select(q > 0, gain, 0.0),
        }

    def _retune(self, old: Tensors, q: tf.Tensor, mean: tf.Tensor, density: tf.Tensor) -> Tensors:
        """The scalars after a gradient of squared norm `q`, whose running mean's is `mean`."""
        t = old["count"] + 1
        new = {"count": t}
        debias = 1 - self.beta**t if self.zero_debias else 1.0

        def average(name: str, value: tf.Tensor) -> tf.Tensor:
            new[name] = lerp(old[name], value, 1 - self.beta)
            return new[name] / debias

        def curvature(name: str, value: tf.Tensor, in_logs: bool) -> tf.Tensor:
            if in_logs:
                return tf.exp(average(name, tf.math.log(value + _EPSILON)))
            return average(name, value)

        # The first value fills the whole window, which leaves its extremes as they should be.
        shifted = tf.concat([old["window"][1:], [q + _EPSILON]], 0)
        window = new["window"] = tf.where(tf.equal(t, 1), q + _EPSILON, shifted)
        r = average("density", density) if self.sparsity_debias else 1.0
        h_min = r * curvature("h_min", tf.reduce_min(window), self.h_min_log_smooth)
        h_max = r * curvature("h_max", tf.reduce_max(window), self.h_max_log_smooth)
        squared_norm = average("squared_norm", q)
        variance = r * tf.maximum(squared_norm - mean / debias**2, _EPSILON)
        distance = average("distance", average("norm", tf.sqrt(q)) / (squared_norm + _EPSILON))
        if self.sparsity_debias:
            distance /= tf.sqrt(r) + _EPSILON

        learning_rate, momentum = _solve(
            *(x + _EPSILON for x in (h_min, h_max, variance, distance))
        )
        if self.rate_warmup:
            learning_rate *= tf.minimum(t / (10 * self.curv_win_width), 1)
        for name, value in (("rate", learning_rate), ("momentum", momentum)):
            if not self.use_unsmoothed_lr_mu:
                value = lerp(old[name], value, 1 - self.beta)
            new[name] = tf.where(tf.equal(t, 1), old[name], value)
        new["clip_level"] = tf.sqrt(h_max)
        return new

    def base_lr(
        self, learning_rate: Scalar, tuned: Tensors, setting: Callable[[str], Scalar]
    ) -> Scalar:
        tuned_lr = tuned.get("used_rate", tuned["rate"])
        return tuned_lr * (learning_rate / tuned["first_rate"]) * setting("lr_factor")

    def coefficients(self, now: Update) -> Coefficients:
        tuned = now.tuned
        return Coefficients(
            momentum=tuned["used_momentum"] + self.delta_mu,
            gradient_gain=tuned["applied_scale"],
            velocity_gain=-now.learning_rate,
            nesterov=float(self.use_nesterov),
            observed_scale=tuned["observed_scale"],
            one_minus_beta=tuned["mean_gain"],
        )

    def step(self, c: Coefficients, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        slots["mean"] = lerp(slots["mean"], c.observed_scale * g, c.one_minus_beta)
        return heavy_ball(c, g, p, slots)

    def logs(self, tuner: Tensors) -> dict[str, float]:
        return {f"tuned_{name}": float(tuner[name]) for name in ("rate", "momentum")}


def _solve(
    h_min: tf.Tensor, h_max: tf.Tensor, variance: tf.Tensor, distance: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The best learning rate and momentum. This form of the root neither overflows nor cancels."""
    p = (distance * h_min) ** 2 / (2 * variance)
    x = 1 - 2 * tf.sqrt(p / 3) * tf.sinh(tf.asinh(1.5 * tf.sqrt(3 / p)) / 3)
    root = tf.sqrt(tf.maximum(h_max / h_min, 1 + _EPSILON))
    momentum = tf.maximum(x**2, ((root - 1) / (root + 1)) ** 2)
    return (1 - tf.sqrt(momentum)) ** 2 / h_min, momentum


# Each argument's default in the presets "original" and "tensor2tensor".
_PRESETS = ("original", "tensor2tensor")
_PRESET_DEFAULTS = {
    "learning_rate": (1e-4, 1.0),
    "sparsity_debias": (False, True),
    "use_unsmoothed_lr_mu": (True, False),
    "use_adapt_grad_clip": (True, False),
    "rate_warmup": (True, False),
    "tune_first": (True, False),
}


class YellowFin(Constructor):
    """Momentum SGD that tunes its own learning rate and momentum.

    Args:
        preset: Sets the arguments that are None. In "original" the learning rate starts at 1e-4,
            and of the five flags only `sparsity_debias` is off. In "tensor2tensor" it starts at 1,
            and only `sparsity_debias` is on.

    Examples:
        >>> model.compile(tf_optim.YellowFin(preset="tensor2tensor"), "mse")

    References:
        - Zhang and Mitliagkas 2017, YellowFin and the Art of Momentum Tuning. arXiv:1706.03471
    """

    _rule: ClassVar[type[Rule]] = YellowFinRule

    def __init__(
        self,
        learning_rate: float | None = None,
        momentum: float = 0.0,
        *more: Any,
        clip_thresh: float | None = None,
        beta: float = 0.999,
        curv_win_width: int = 20,
        zero_debias: bool = True,
        delta_mu: float = 0.0,
        sparsity_debias: bool | None = None,
        use_nesterov: bool = False,
        use_unsmoothed_lr_mu: bool | None = None,
        h_max_log_smooth: bool = True,
        h_min_log_smooth: bool = True,
        use_adapt_grad_clip: bool | None = None,
        stat_protect_fac: float = 100.0,
        lr_factor: LearningRate = 1.0,
        rate_warmup: bool | None = None,
        tune_first: bool | None = None,
        preset: str = "original",
        **options: Unpack[Arguments],
    ) -> None:
        given, column = dict(locals()), _PRESETS.index(checks.choice("preset", preset, _PRESETS))
        defaults = {
            name: row[column] for name, row in _PRESET_DEFAULTS.items() if given[name] is None
        }
        self._construct(given | defaults)
