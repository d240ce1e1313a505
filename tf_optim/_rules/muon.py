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

    Every variable that is no linear map gets AdamW. At the default `rms_rate`, AdamW's learning
    rate and weight decay are a good start, and on Dense layers the results are Keras's. A variable
    does not know its layer, so pass `groups=muon_groups(model)`. `summary()` shows what each gets.

    | variable | matrix | without `muon_groups` |
    |---|---|---|
    | Dense and recurrent kernels | as it is | the same |
    | convolution `[k..., in, out]` | `k * in` by `out` | the same, but see below |
    | query, key, value `[d, heads, size]` | `d` by `heads * size` | the same |
    | attention output `[heads, size, d]` | `heads * size` by `d` | the same |
    | any other `EinsumDense` | by its equation | AdamW |
    | stacked experts `[experts, in, out]` | `in` by `out` for each | AdamW |
    | biases, gains, class tokens, depthwise filters, embeddings | none: AdamW | the same |

    Without the groups, a `Conv1D` with no "conv" in its name gets AdamW, as does a path with
    "embedding". To route a variable by hand, list a `Group` with `orthogonalize` or `fan_in_axes`
    first.

    The state is `momentum` for a matrix, 4 bytes per parameter, and `m` and `v` for the rest, 8.
    Unlike the other optimizers, Muon allocates an array the size of each kernel in every step, and
    its last bits depend on the backend, on XLA and on the processor. On a CPU, a float32 matrix
    over 1.5 times as long as wide runs up to three iterations at a time on its small Gram matrix.

    Args:
        adam_beta_1: AdamW's `beta_1`.
        adam_beta_2: AdamW's `beta_2`.
        adam_weight_decay: The weight decay of the variables that get AdamW. It is multiplied by
            the learning rate without `adam_lr_ratio`.
        weight_decay: The weight decay of the matrices.
        epsilon: AdamW's `epsilon`.
        exclude_layers: Patterns of paths that get AdamW. As in Keras, the output layer gets Muon
            unless it is here. Write `(^|/)head/`: a bare `head` matches `multi_head_attention` too.
        exclude_embeddings: Gives AdamW to every path that contains "embedding".
        muon_a: The iteration's linear coefficient.
        muon_b: Its cubic coefficient.
        muon_c: Its quintic coefficient.
        adam_lr_ratio: Multiplies the learning rate of the variables that get AdamW.
        momentum: The decay of a.
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Uses Nesterov's momentum.
        rms_rate: About the root mean square of a step at learning rate 1. None leaves X unscaled.
        ns_coefficients: "polar_express" gives each iteration its own coefficients, in place of
            `muon_a`, `muon_b` and `muon_c`. It suits any `ns_steps`.
        ns_dtype: The dtype of the matrix products: "float32", "bfloat16" or "float16". "auto" is
            bfloat16 if both sides are 256 or more, on a GPU of sm_80 or later or a CPU with AMX
            outside a cluster. Otherwise it is float32, or float64 for float64 weights. bfloat16
            changes a step by a few percent, and is slow on a CPU that lacks it.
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
    state_kind = "adam beside muon"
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
    """Muon, in place of `keras.optimizers.Muon`.

    Examples:
        >>> groups = tf_optim.muon_groups(model)
        >>> model.compile(tf_optim.Muon(4e-3, exclude_layers=["(^|/)head/"], groups=groups), "mse")

    References:
        - Jordan et al. 2024, Muon: An optimizer for hidden layers in neural networks.
        - Liu et al. 2025, Muon is Scalable for LLM Training, for `rms_rate`. arXiv:2502.16982
        - Amsel et al. 2025, The Polar Express. arXiv:2505.16932
    """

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
