"""Addons' RectifiedAdam and AdaBelief."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from tf_optim._base import checks, scalars
from tf_optim._base.scalars import Scalar, maximum, minimum, select
from tf_optim._config.arguments import AddonsArguments, LearningRate, Live
from tf_optim._rules.addons import adam
from tf_optim._rules.base import Constructor, Rule, Update, corrected_root

_TINY = 1e-37  # about the least that float32 holds


@dataclasses.dataclass(frozen=True)
class RectifiedRule(adam.AddonsAdamRule):
    """Adam that uses v only once its variance is small. With Adam's bias-corrected m and v:

        N = 2 / (1 - beta_2) - 1
        n = N - 2 * t * beta_2**t / (1 - beta_2**t)
        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        u = r * m / (sqrt(v) + epsilon)         # but u = m while n < sma_threshold
        p -= lr * (u + weight_decay * p)

    With a sparse gradient the moments of every row decay, but only its own rows move.
    The state is `m` and `v`: 8 bytes per parameter.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        weight_decay: Decoupled weight decay, as above.
        amsgrad: Divides by the root of `vhat`, the largest `v` so far.
        sma_threshold: At least 4, below which r is not a real number.
        total_steps: If positive, the learning rate warms up and decays linearly until this update.
        warmup_proportion: The share of `total_steps` in which it warms up.
        min_lr: The learning rate to which it decays.
    """

    title = "addons.RectifiedAdam"
    family = "rectified_adam"
    adjustable = ("beta_1", "beta_2", "weight_decay")

    sma_threshold: Any
    total_steps: float
    warmup_proportion: Any
    min_lr: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("sma_threshold", checks.hyperparameter, at_least=4)
        self._check("warmup_proportion", checks.hyperparameter, at_least=0)
        self._check("min_lr", checks.hyperparameter, at_least=0)
        checks.number("total_steps", self.total_steps, at_least=0)

    def scheduled_lr(
        self, learning_rate: Scalar, number: Scalar, setting: Callable[[str], Scalar]
    ) -> Scalar:
        if not self.total_steps:
            return learning_rate
        rising = setting("warmup_proportion") * self.total_steps
        fallen = minimum((number - rising) / maximum(self.total_steps - rising, 1.0), 1.0)
        falling = learning_rate + (setting("min_lr") - learning_rate) * fallen
        return select(number <= rising, learning_rate * number / maximum(rising, _TINY), falling)

    def _rectifier(self, now: Update) -> tuple[Any, Scalar]:
        """Whether v is trusted, and if so r."""
        beta_2 = now.setting("beta_2")
        limit, power = 2 / (1 - beta_2) - 1, beta_2**now.t
        n = limit - 2 * now.t * power / (1 - power)
        squared = (n - 4) * (n - 2) * limit / maximum((limit - 4) * (limit - 2) * n, _TINY)
        return n >= now.setting("sma_threshold"), maximum(squared, 0.0) ** 0.5

    def coefficients(self, now: Update) -> adam.Coefficients:
        beta_1, beta_2 = now.setting("beta_1"), now.setting("beta_2")
        trusted, r = self._rectifier(now)
        return adam.Coefficients(
            alpha=now.learning_rate * select(trusted, r, 1.0) / (1 - beta_1**now.t),
            one_minus_beta_1=1 - beta_1,
            one_minus_beta_2=1 - beta_2,
            root_gain=select(trusted, 1 / corrected_root(beta_2, now.t), 0.0),
            epsilon=select(trusted, now.setting("epsilon"), 1.0),
            least=0.0,
            decay=now.learning_rate * now.weight_decay,
            skips_unlisted_rows=adam.NO_STEP,
        )


@dataclasses.dataclass(frozen=True)
class BeliefRule(RectifiedRule):
    """`RectifiedAdam`, whose v follows the gradient's distance from its new mean:

        v = beta_2 * v + (1 - beta_2) * (g - m)**2 + epsilon

    The state is `m` and `v`: 8 bytes per parameter.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of v.
        epsilon: Is added to v, and again to its root.
        weight_decay: Decoupled weight decay, times the learning rate.
        amsgrad: Divides by the root of `vhat`, the largest `v` so far.
        rectify: False divides by the root of v from the first update, with r = 1.
        sma_threshold: As for `RectifiedAdam`.
        total_steps: If positive, the learning rate warms up and decays linearly until this update.
        warmup_proportion: The share of `total_steps` in which it warms up.
        min_lr: The learning rate to which it decays.
    """

    title = "addons.AdaBelief"
    family = "adabelief"

    rectify: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("epsilon", checks.hyperparameter, at_least=_TINY)
        self._check("rectify", checks.flag)

    def _rectifier(self, now: Update) -> tuple[Any, Scalar]:
        return super()._rectifier(now) if self.rectify else (True, 1.0)

    def coefficients(self, now: Update) -> adam.Coefficients:
        least = scalars.maximum(now.setting("epsilon"), _TINY)  # 0 would select Adam's v
        return super().coefficients(now)._replace(least=least)


class RectifiedAdam(Constructor):
    """Addons' RectifiedAdam. Inside `Lookahead` it is known as Ranger.

    Examples:
        >>> model.compile(tf_optim.addons.RectifiedAdam(total_steps=10_000, min_lr=1e-5), "mse")

    References:
        - Liu et al. 2019, On the Variance of the Adaptive Learning Rate and Beyond.
          arXiv:1908.03265
    """

    _rule: ClassVar[type[Rule]] = RectifiedRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        weight_decay: Live = 0.0,
        amsgrad: bool = False,
        sma_threshold: Live = 5.0,
        total_steps: int = 0,
        warmup_proportion: Live = 0.1,
        min_lr: Live = 0.0,
        name: str = "RectifiedAdam",
        **options: Unpack[AddonsArguments],
    ) -> None:
        self._construct(locals())


class AdaBelief(Constructor):
    """Addons' AdaBelief.

    Examples:
        >>> model.compile(tf_optim.addons.AdaBelief(1e-3, rectify=False), "mse")

    References:
        - Zhuang et al. 2020, AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
          Gradients. arXiv:2010.07468
    """

    _rule: ClassVar[type[Rule]] = BeliefRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-14,
        weight_decay: Live = 0.0,
        amsgrad: bool = False,
        rectify: bool = True,
        sma_threshold: Live = 5.0,
        total_steps: int = 0,
        warmup_proportion: Live = 0.1,
        min_lr: Live = 0.0,
        name: str = "AdaBelief",
        **options: Unpack[AddonsArguments],
    ) -> None:
        self._construct(locals())
