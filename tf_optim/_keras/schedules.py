"""tensor2tensor's learning-rate schedule: a product of named factors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._config.hparams import HParams
from tf_optim._config.schedule_checks import (
    check_amount,
    check_boundaries,
    check_each,
    check_length,
    check_step,
)

_DECAY = ("decay_steps", "decay_rate", "decay_staircase")
# The arguments that each factor reads, and those that each scheme of "legacy" adds.
_FACTORS = {
    "constant": ("constant",),
    "linear_warmup": ("warmup_steps",),
    "linear_decay": ("train_steps", "decay_steps"),
    "cosdecay": ("warmup_steps", "decay_steps"),
    "single_cycle_cos_decay": ("warmup_steps", "train_steps"),
    "multi_cycle_cos_decay": ("warmup_steps", "decay_steps"),
    "rsqrt_decay": ("warmup_steps",),
    "rsqrt_normalized_decay": ("warmup_steps",),
    "rsqrt_hidden_size": ("hidden_size",),
    "exp_decay": ("warmup_steps", *_DECAY),
    "legacy": ("learning_rate", "optimizer", "decay_scheme", "warmup_steps"),
}
_SCHEMES = {
    "none": (),
    "noam": ("hidden_size",),
    "exp": _DECAY,
    "sqrt": (),
    "cosine": ("cosine_cycle_steps",),
    "cyclelinear10x": (),
    "piecewise": ("boundaries", "multiples"),
}
_NEED_WARMUP = ("rsqrt_normalized_decay", "noam", "cyclelinear10x")
_UNPREFIXED_HPARAMS = ("learning_rate", "optimizer", "train_steps", "hidden_size")


@dataclasses.dataclass(eq=False)
class FactorSchedule:
    """A learning rate that is the product of named factors, as in tensor2tensor.

    With s updates done, W = `warmup_steps`, D = `decay_steps`, T = `train_steps` and
    u = max(s - W, 0), the factors are:

        constant                  `constant`
        linear_warmup             min(1, s / W)
        linear_decay              (T - s) / D, clamped to [0, 1]
        cosdecay                  1 up to W, then (1 + cos(pi * s / D)) / 2
        single_cycle_cos_decay    (1 + cos(pi * u / (T - W))) / 2
        multi_cycle_cos_decay     (1 + cos(pi * u / D)) / 2
        rsqrt_decay               1 / sqrt(max(s, W, 1))
        rsqrt_normalized_decay    sqrt(W / max(s, W))
        rsqrt_hidden_size         1 / sqrt(hidden_size)
        exp_decay                 decay_rate ** (u / D)
        legacy                    `learning_rate` times the curve of `decay_scheme`

    Except for "noam", that curve is 0.01 ** ((W - s) / W) while s < W, and then:

        none                      1
        noam                      5000 / sqrt(hidden_size) * min((s + 1) / W**1.5, 1 / sqrt(s + 1))
        exp                       decay_rate ** (u / D)
        sqrt                      500 / sqrt(max(u, 1))
        cosine                    (1 + cos(pi * s / cosine_cycle_steps)) / 2
        cyclelinear10x            3 * (1.1 - abs(s % (2 * W) - W) / W)
        piecewise                 1, then multiples[i] once s exceeds boundaries[i]

    s counts updates, so it is not divided by the number of accumulated batches. Changing an
    argument that none of the factors reads is an error.

    Args:
        factors: Names joined by "*".
        constant: The factor of that name.
        warmup_steps: W above.
        decay_steps: D above.
        decay_rate: The base of the exponential decays.
        decay_staircase: Rounds their exponent down.
        train_steps: T above.
        hidden_size: The model's width.
        learning_rate: The base learning rate of "legacy".
        optimizer: "legacy" is 500 times smaller if this contains "adam", in any letter case.
        decay_scheme: The curve of "legacy".
        cosine_cycle_steps: Half the period of "cosine".
        boundaries: The steps at which "piecewise" changes, in increasing order.
        multiples: One for each boundary.

    Examples:
        >>> factors = "linear_warmup*rsqrt_decay"
        >>> schedule = tf_optim.schedules.FactorSchedule(factors, warmup_steps=4)
        >>> [float(schedule(step)) for step in (2, 4, 64)]
        [0.25, 0.5, 0.125]

    References:
        - Vaswani et al. 2018, Tensor2Tensor for Neural Machine Translation. arXiv:1803.07416
    """

    factors: str
    _: dataclasses.KW_ONLY
    constant: float = 1.0
    warmup_steps: int = 100
    decay_steps: int = 5000
    decay_rate: float = 1.0
    decay_staircase: bool = False
    train_steps: int | None = None
    hidden_size: int | None = None
    learning_rate: float = 0.1
    optimizer: str = "adam"
    decay_scheme: str = "none"
    cosine_cycle_steps: int = 250_000
    boundaries: Sequence[int] = ()
    multiples: Sequence[float] = ()

    def __post_init__(self) -> None:
        used = _arguments_of(self.factors, self.decay_scheme)
        for name, check in _CHECKS.items():
            value, default = getattr(self, name), getattr(FactorSchedule, name)
            if value is None and name in used:
                raise ValueError(f"The schedule '{self.factors}' needs `{name}`.")
            if value is not None or default is not None:
                setattr(self, name, check(name, value))
            if name not in used and getattr(self, name) != default:
                raise ValueError(f"No factor of '{self.factors}' uses `{name}`. Got: {value!r}")
        self._check_combination()

    def _check_combination(self) -> None:
        names = [*_split(self.factors), self.decay_scheme]
        for name in names:
            if name in _NEED_WARMUP and self.warmup_steps == 0:
                raise ValueError(f"'{name}' needs `warmup_steps` of at least 1. Received: 0")
        if "single_cycle_cos_decay" in names and (self.train_steps or 0) <= self.warmup_steps:
            raise ValueError(
                "'single_cycle_cos_decay' needs `train_steps` above `warmup_steps`. Received: "
                f"train_steps={self.train_steps}, warmup_steps={self.warmup_steps}"
            )
        check_boundaries(self.boundaries)
        if len(self.boundaries) != len(self.multiples):
            raise ValueError(
                f"`boundaries` and `multiples` must be equally long. Received: {self.boundaries} "
                f"and {self.multiples}"
            )

    @classmethod
    def from_hparams(cls, hparams: Any) -> Self:
        """The schedule that tensor2tensor's `learning_rate_*` hparams describe.

        The factors are `learning_rate_schedule`, or "legacy". `learning_rate`, `optimizer`,
        `train_steps` and `hidden_size` keep their names, and the other arguments take the prefix.

        Args:
            hparams: A mapping, or an object with attributes.
        """
        values = HParams(hparams)
        hparam_of = {"factors": "learning_rate_schedule"} | {
            name: name if name in _UNPREFIXED_HPARAMS else f"learning_rate_{name}"
            for name in _CHECKS
        }
        values.warn_of_unknown("learning_rate_", hparam_of.values())
        factors = values.get("learning_rate_schedule", "legacy")
        with values.blamed(hparam_of):
            used = _arguments_of(factors, values.get("learning_rate_decay_scheme", "none"))
            given = {name: values.get(hparam_of[name], getattr(cls, name)) for name in used}
            return cls(factors, **given)

    def get_config(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("factors", *_CHECKS)}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in values.items()}

    def __call__(self, step: Any) -> tf.Tensor:
        # float32 cannot tell steps apart beyond 2**24, and 1 + cos(x) cancels near pi.
        s = tf.cast(tf.convert_to_tensor(step), tf.float64)
        rate = tf.ones_like(s)
        for name in _split(self.factors):
            rate *= self._factor(name, s)
        return tf.cast(rate, tf.float32)

    def _factor(self, name: str, s: tf.Tensor) -> Any:
        w, d, t = self.warmup_steps, self.decay_steps, self.train_steps or 0
        formulas: dict[str, Callable[[], Any]] = {
            "constant": lambda: self.constant,
            "linear_warmup": lambda: tf.minimum(s / w, 1) if w else 1.0,
            "linear_decay": lambda: tf.clip_by_value((t - s) / d, 0, 1),
            "cosdecay": lambda: tf.where(s <= w, tf.ones_like(s), _cosine(s / d)),
            "single_cycle_cos_decay": lambda: _cosine(tf.maximum(s - w, 0) / (t - w)),
            "multi_cycle_cos_decay": lambda: _cosine(tf.maximum(s - w, 0) / d),
            "rsqrt_decay": lambda: tf.math.rsqrt(tf.maximum(s, max(w, 1))),
            "rsqrt_normalized_decay": lambda: tf.sqrt(w / tf.maximum(s, w)),
            "rsqrt_hidden_size": lambda: (self.hidden_size or 1) ** -0.5,
            "exp_decay": lambda: self._exponential(s),
            "legacy": lambda: self._legacy(s),
        }
        return formulas[name]()

    def _exponential(self, s: tf.Tensor) -> tf.Tensor:
        steps = tf.maximum(s - self.warmup_steps, 0)
        if self.decay_staircase:
            # XLA divides by multiplying with the reciprocal, which can land just under a stair.
            return self.decay_rate ** tf.floor((tf.floor(steps) + 0.5) / self.decay_steps)
        return self.decay_rate ** (steps / self.decay_steps)

    def _legacy(self, s: tf.Tensor) -> tf.Tensor:
        w = self.warmup_steps
        base = self.learning_rate * (0.002 if "adam" in self.optimizer.lower() else 1.0)
        if self.decay_scheme == "noam":
            curve = tf.minimum((s + 1) * w**-1.5, tf.math.rsqrt(s + 1))
            return base * 5000 * self._factor("rsqrt_hidden_size", s) * curve
        formulas: dict[str, Callable[[], tf.Tensor]] = {
            "none": lambda: tf.ones_like(s),
            "exp": lambda: self._exponential(s),
            "sqrt": lambda: 500 * tf.math.rsqrt(tf.maximum(s - w, 1)),
            "cosine": lambda: _cosine(s / self.cosine_cycle_steps),
            "cyclelinear10x": lambda: 3 * (1.1 - tf.abs(s % (2 * w) - w) / w),
            "piecewise": lambda: self._piecewise(s),
        }
        return base * tf.where(s < w, 0.01 ** ((w - s) / max(w, 1)), formulas[self.decay_scheme]())

    def _piecewise(self, s: tf.Tensor) -> tf.Tensor:
        value = tf.ones_like(s)
        for boundary, multiple in zip(self.boundaries, self.multiples, strict=True):
            value = tf.where(s > boundary, tf.constant(multiple, s.dtype), value)
        return value


def _cosine(x: tf.Tensor) -> tf.Tensor:
    return (1 + tf.cos(math.pi * x)) / 2


def _split(factors: Any) -> list[str]:
    names = [name.strip() for name in _text("factors", factors).split("*")]
    for name in names:
        if name not in _FACTORS:
            hint = checks.suggestion(name.lower(), _FACTORS) or f" There are: {list(_FACTORS)}"
            raise ValueError(f"`factors` has an unknown factor '{name}'.{hint}")
    return names


def _arguments_of(factors: Any, scheme: Any) -> set[str]:
    used = {argument for name in _split(factors) for argument in _FACTORS[name]}
    if "decay_scheme" in used:
        used.update(_SCHEMES[checks.choice("decay_scheme", scheme, _SCHEMES)])
    return used


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be a string. Received: {name}={value!r}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "constant": check_amount,
    "warmup_steps": check_step,
    "decay_steps": check_length,
    "decay_rate": check_amount,
    "decay_staircase": checks.flag,
    "train_steps": check_length,
    "hidden_size": check_length,
    "learning_rate": check_amount,
    "optimizer": _text,
    "decay_scheme": _text,
    "cosine_cycle_steps": check_length,
    "boundaries": check_each(check_step),
    "multiples": check_each(check_amount),
}
