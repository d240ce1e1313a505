"""Addons' AdamW and SGDW, whose weight decay does not follow the learning rate."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Unpack

from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._config.arguments import AddonsArguments, LearningRate, Live
from tf_optim._rules import sgd
from tf_optim._rules.addons import adam
from tf_optim._rules.base import Constructor, Rule, Update, corrected_root

# At an LR of 0 the weights keep their bits. This stands in for it where they must still decay.
_LEAST_LR = 1e-30


class _Decoupled:
    def scheduled_lr(
        self, learning_rate: Scalar, number: Scalar, setting: Callable[[str], Scalar]
    ) -> Scalar:
        decays = scalars.unequal(setting("weight_decay"), 0)
        return scalars.select(decays, scalars.maximum(learning_rate, _LEAST_LR), learning_rate)

    def decay_per_lr(self, weight_decay: Scalar, base_lr: Scalar, warmup_factor: Scalar) -> Scalar:
        return weight_decay / (scalars.maximum(base_lr, _LEAST_LR) * warmup_factor)


@dataclasses.dataclass(frozen=True)
class AdamWRule(_Decoupled, adam.AddonsAdamRule):
    """The decay, and then the update of `tf_optim.Adam`:

        p -= weight_decay * p
        p -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    With a sparse gradient every row moves, but only the gradient's own rows decay.
    `apply_gradients` takes a `decay_var_list`, and so does `minimize` under tf_keras.
    The state is `m` and `v`: 8 bytes per parameter.

    Args:
        weight_decay: The share of each weight that an update removes. Unlike Keras's, it is not
            multiplied by the learning rate, so a schedule or a warm-up of that leaves it at full
            strength. It may be a schedule itself. A group's `lr_scale` scales it.
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        amsgrad: Divides by the root of `vhat`, the largest `v` so far.
    """

    title = "addons.AdamW"
    family = "adam"
    adjustable = ("beta_1", "beta_2", "weight_decay")

    def coefficients(self, now: Update) -> adam.Coefficients:
        beta_1, beta_2 = now.setting("beta_1"), now.setting("beta_2")
        return adam.Coefficients(
            alpha=now.learning_rate * (corrected_root(beta_2, now.t) / (1 - beta_1**now.t)),
            one_minus_beta_1=1 - beta_1,
            one_minus_beta_2=1 - beta_2,
            root_gain=1.0,
            epsilon=now.setting("epsilon"),
            least=0.0,
            decay=now.learning_rate * now.weight_decay,
            skips_unlisted_rows=adam.NO_DECAY,
        )


@dataclasses.dataclass(frozen=True)
class SGDWRule(_Decoupled, sgd.SGDRule):
    """The decay, and then the update of `tf_optim.SGD`:

        p -= weight_decay * p
        a = momentum * a - lr * g
        p += a

    A sparse gradient moves and decays only its own rows. With momentum, the state is `momentum`:
    4 bytes per parameter.

    Args:
        weight_decay: As for `addons.AdamW`, like `decay_var_list`: the learning rate does not
            multiply it.
        momentum: The decay of the velocity a.
        nesterov: Uses Nesterov's momentum.
        rate_in_velocity: As for `SGD`.
    """

    title = "addons.SGDW"
    adjustable = ("momentum", "weight_decay")


class AdamW(Constructor):
    """Addons' AdamW, whose first argument is the decay.

    Examples:
        >>> model.compile(tf_optim.addons.AdamW(weight_decay=1e-5, learning_rate=1e-3), "mse")

    References:
        - Loshchilov and Hutter 2017, Decoupled Weight Decay Regularization. arXiv:1711.05101
    """

    _rule: ClassVar[type[Rule]] = AdamWRule

    def __init__(
        self,
        weight_decay: Live,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        amsgrad: bool = False,
        name: str = "AdamW",
        **options: Unpack[AddonsArguments],
    ) -> None:
        self._construct(locals())


class SGDW(Constructor):
    """Addons' SGDW, whose first argument is the decay.

    Examples:
        >>> model.compile(tf_optim.addons.SGDW(1e-5, 0.1, momentum=0.9), "mse")

    References:
        - Loshchilov and Hutter 2017, Decoupled Weight Decay Regularization. arXiv:1711.05101
    """

    _rule: ClassVar[type[Rule]] = SGDWRule
    _defaults = {"lazy": True}

    def __init__(
        self,
        weight_decay: Live,
        learning_rate: LearningRate = 1e-3,
        momentum: Live = 0.0,
        nesterov: bool = False,
        name: str = "SGDW",
        *,
        rate_in_velocity: bool = True,
        **options: Unpack[AddonsArguments],
    ) -> None:
        self._construct(locals())
