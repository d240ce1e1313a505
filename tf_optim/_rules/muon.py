"""Muon: orthogonalised momentum for linear maps, and AdamW for the rest."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.frozen import FrozenList
from tf_optim._base.scalars import Scalar
from tf_optim._config import grouping, roles
from tf_optim._config.arguments import ArgumentsBesideStock, LearningRate, Live
from tf_optim._config.roles import Matrices
from tf_optim._rules import newton_schulz, sgd
from tf_optim._rules.adam import AdamRule
from tf_optim._rules.base import Constructor, Kernel, Rule, Slot, Tensors, Update

MOMENTUM = Slot("momentum", signed=True)
MATRIX_STATE_KIND, ADAM_STATE_KIND = "muon", "adam beside muon"
_QUINTIC = {"muon_a": 3.4445, "muon_b": -4.775, "muon_c": 2.0315}


class Coefficients(NamedTuple):
    learning_rate: Scalar
    momentum: Scalar
    muon_a: Scalar
    muon_b: Scalar
    muon_c: Scalar


@dataclasses.dataclass(frozen=True)
class MuonRule(Rule):
    """A kernel is flattened to a matrix of fan-in by fan-out. With its gradient g:

        a = momentum * a + g
        X = g + momentum * a                    # a itself without Nesterov
        X /= norm(X) + 1e-7
        repeat ns_steps times, with A = X @ X.T:
            X = (muon_a + muon_b * A + muon_c * A @ A) @ X
        p -= lr * rms_rate * sqrt(max(fan_in, fan_out)) * X

    Matrices and the kernels of Keras's convolutions and attention get this update. Every other
    variable gets AdamW, unless `muon_groups(model)` or a `Group` says what it is. On Dense layers
    the results are Keras's. `summary()` shows what each variable gets.
    The state is `momentum` for a matrix, 4 bytes per parameter, and `m` and `v` for the rest.

    Args:
        adam_beta_1: AdamW's `beta_1`.
        adam_beta_2: AdamW's `beta_2`.
        adam_weight_decay: The decay of the variables that get AdamW. `weight_decay` is that of the
            matrices. Each is multiplied by the learning rate without `adam_lr_ratio`.
        epsilon: AdamW's `epsilon`.
        exclude_layers: Patterns of paths that get AdamW. The output layer is usually one.
        exclude_embeddings: Gives AdamW to every path that contains "embedding".
        muon_a: A coefficient of the iteration.
        muon_b: Another.
        muon_c: The third.
        adam_lr_ratio: Multiplies the learning rate of the variables that get AdamW.
        momentum: The decay of a.
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Looks one step ahead.
        rms_rate: About the root mean square of a step at learning rate 1. None leaves X unscaled.
        ns_coefficients: "polar_express" gives each iteration its own coefficients, in place of
            `muon_a`, `muon_b` and `muon_c`. It suits any `ns_steps`.
        ns_dtype: Of the matrix products: "float32", "bfloat16" or "float16". "auto" is bfloat16 for
            matrices of 256 x 256 or more on a device that is faster with it, and else float32.
    """

    family = "muon"
    adjustable = ("momentum", "adam_beta_1", "adam_beta_2")
    routed_by = grouping.ROUTING
    pattern_settings = ("exclude_layers",)

    adam_beta_1: Any
    adam_beta_2: Any
    adam_weight_decay: Any
    epsilon: Any
    exclude_layers: Any
    exclude_embeddings: bool
    muon_a: Any
    muon_b: Any
    muon_c: Any
    adam_lr_ratio: Any
    momentum: Any
    ns_steps: int
    nesterov: bool
    rms_rate: float | None
    ns_coefficients: str | None
    ns_dtype: str

    def __post_init__(self) -> None:
        for name in ("adam_beta_1", "adam_beta_2"):
            self._check(name, checks.hyperparameter, at_least=0, below=1)
        for name in ("epsilon", "adam_lr_ratio"):
            self._check(name, checks.hyperparameter, at_least=0)
        self._check_if_given("ns_coefficients", checks.choice, allowed=["polar_express"])
        self._check("ns_dtype", checks.choice, allowed=["auto", "float32", "bfloat16", "float16"])
        for name, default in _QUINTIC.items():
            self._check(name, checks.hyperparameter)
            value = getattr(self, name)
            if self.ns_coefficients and not (checks.is_number(value) and value == default):
                raise ValueError(f"`{name}` has no effect beside `ns_coefficients`. Set only one.")
        for name in ("exclude_embeddings", "nesterov"):
            self._check(name, checks.flag)
        self._check_if_given("adam_weight_decay", checks.hyperparameter, at_least=0)
        self._check("exclude_layers", lambda *given: FrozenList(checks.regexes(*given)))
        self._check("momentum", checks.hyperparameter, at_least=0, at_most=1)
        self._check("ns_steps", checks.integer, at_least=0, at_most=100)
        self._check_if_given("rms_rate", checks.number, at_least=0)

    def for_variable(self, path: str, shape: tuple[int, ...], settings: Mapping[str, Any]) -> Rule:
        excluded = any(re.search(pattern, path) for pattern in self.exclude_layers)
        axes = settings.get("fan_in_axes")
        excluded |= not axes and self.exclude_embeddings and roles.is_embedding(path)
        axes = axes or roles.fan_in_axes(path, shape)
        if len(shape) < 2 or not settings.get("orthogonalize", axes and not excluded):
            return _ADAM
        axes = axes or tuple(range(len(shape) - 1))
        matrices = roles.flattened(path, shape, axes)
        own = self.ns_steps, self.nesterov, self.rms_rate, self.ns_coefficients, self.ns_dtype
        return MatrixRule(matrices, *own)

    # No variable has this rule itself. It stands for the one with the most state.

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return _ADAM.kernel(shape)

    def coefficients(self, now: Update) -> Any:
        return _ADAM.coefficients(now)

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return _ADAM.step(c, g, p, slots)


@dataclasses.dataclass(frozen=True)
class AdamBesideMuon(Rule):
    """It reads its settings from the MuonRule of its optimizer."""

    family = "muon"
    decay_setting = "adam_weight_decay"
    routed_by = grouping.ROUTING
    state_kind = ADAM_STATE_KIND
    part = "AdamW"

    _plain: ClassVar[AdamRule] = AdamRule(0.0, 0.0, 0.0, False, 0.0, True, False)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return self._plain.kernel(shape)

    def reported_lr(self, learning_rate: Scalar, setting: Callable[[str], Scalar]) -> Scalar:
        return learning_rate * setting("adam_lr_ratio")

    def coefficients(self, now: Update) -> Any:
        def setting(name: str) -> Scalar:
            if name == "clip_sigma":
                return 0.0
            return now.setting(name if name == "epsilon" else f"adam_{name}")

        learning_rate = self.reported_lr(now.learning_rate, now.setting)
        return self._plain.coefficients(
            dataclasses.replace(now, learning_rate=learning_rate, setting=setting)
        )

    def step(self, c: Any, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return self._plain.step(c, g, p, slots)


_ADAM = AdamBesideMuon()


@dataclasses.dataclass(frozen=True)
class MatrixRule(Rule):
    """Its kernel keeps the momentum. `_backends/muon.py` does the rest of the update."""

    family = "muon"
    routed_by = grouping.ROUTING
    state_kind = MATRIX_STATE_KIND
    part = "Muon"

    matrices: Matrices
    ns_steps: int
    nesterov: bool
    rms_rate: float | None
    ns_coefficients: str | None
    ns_dtype: str

    def describe(self) -> str:
        return f"Muon, {self.matrices}"

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        return Kernel("momentum", (MOMENTUM,), sgd.HeavyBall._fields)

    def coefficients(self, now: Update) -> Coefficients:
        return Coefficients(now.learning_rate, *map(now.setting, Coefficients._fields[1:]))

    def step(self, c: sgd.HeavyBall, g: tf.Tensor, p: tf.Tensor, slots: Tensors) -> tf.Tensor:
        return sgd.heavy_ball(c, g, p, slots)

    def weights(self, c: Coefficients) -> tuple[Scalar, Scalar]:
        """Those of the gradient and of the old momentum in X."""
        return (1 + c.momentum, c.momentum * c.momentum) if self.nesterov else (1.0, c.momentum)

    def rounds(self, c: Coefficients, dtype: tf.DType) -> Sequence[newton_schulz.Quintic]:
        if self.ns_coefficients is None:
            return [(c.muon_a, c.muon_b, c.muon_c)] * self.ns_steps
        return newton_schulz.polar_express(self.ns_steps, 0.02 if dtype == tf.bfloat16 else 0.01)

    @property
    def scale(self) -> float:
        return 1.0 if self.rms_rate is None else self.rms_rate * max(self.matrices[1:]) ** 0.5


class Muon(Constructor):
    """Muon, in place of `keras.optimizers.Muon`."""

    _rule: ClassVar[type[Rule]] = MuonRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        adam_beta_1: Live = 0.9,
        adam_beta_2: Live = 0.999,
        adam_weight_decay: Live | None = 0.004,
        epsilon: Live = 1e-7,
        weight_decay: Live | None = 0.004,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float | None = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        exclude_layers: Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: Live = 3.4445,
        muon_b: Live = -4.775,
        muon_c: Live = 2.0315,
        adam_lr_ratio: Live = 1,
        momentum: Live = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        *,
        ns_coefficients: str | None = None,
        ns_dtype: str = "auto",
        **options: Unpack[ArgumentsBesideStock],
    ) -> None:
        self._construct(locals())
