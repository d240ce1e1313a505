"""The arguments that every optimizer takes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from tf_optim._base import checks
from tf_optim._base.frozen import FrozenDict, FrozenList
from tf_optim._config import grouping
from tf_optim._config.formats import as_spec

DOC = """
Args:
    learning_rate: A number, a variable, a schedule, or a function without arguments.

Keyword Args:
    weight_decay: Decoupled weight decay: `p -= lr * weight_decay * p`, before the rule.
    clipnorm: Clips each variable's gradient to this L2 norm.
    clipvalue: Clips each element of the gradients to this magnitude.
    global_clipnorm: Clips all the gradients together to this L2 norm.
    use_ema: Keeps an EMA of the weights, at 4 bytes per parameter. `fit` ends by copying it into
        the model, except under `legacy`.
    ema_momentum: On each update, `ema += (1 - ema_momentum) * (p - ema)`.
    ema_overwrite_frequency: Overwrites the weights with their EMA once in this many updates.
    loss_scale_factor: A fixed loss scale: `scale_loss` multiplies by it, and the step divides.
    gradient_accumulation_steps: Updates once in this many calls (micro-steps), with their mean
        gradient. It takes 4 bytes per parameter.
    accumulate_locally: Replicas exchange gradients once per update, not once per micro-step. It
        does not go with `zero_infs`, `zero_nans`, `saturate` or `gradient_transformers`.
    name: The optimizer's name.
    jit_compile: As in tf_keras's optimizers.
    gradient_aggregator: A function that sums the gradients over the replicas, as in `OptimizerV2`.
    gradient_transformers: Functions that each map a list of (gradient, variable) pairs to
        another. They see summed, unscaled gradients, before accumulation and clipping.
    warmup_steps: Update t has `min(1, t / warmup_steps)` of its learning rate, whether that comes
        from a number, a schedule, a group or a callback. `learning_rate` itself does not change.
    groups: A list of `Group` objects, each with settings for some of the variables.
    lr_map: Maps regular expressions, searched in each variable's path, to multipliers of the
        learning rate. The first match wins, and `groups` come before it.
    include_in_weight_decay: Patterns of paths that decay even if they are excluded.
    exclude_from_weight_decay: Patterns of paths, variables or layers that do not decay, whatever
        their group says.
    decay: Divides every learning rate by `1 + decay * iterations`, as `OptimizerV2` does.
    zero_infs: Replaces infinite gradient elements by 0.
    zero_nans: Replaces NaN gradient elements by 0.
    saturate: Clamps the gradient to this magnitude, before any scaling. NaN passes. 0 is off.
    grad_scale: Multiplies the gradients.
    norm_scale: Multiplies the gradients too, but skips the step while it is 0.
    skip_nonfinite: Skips a step whose gradient has a NaN or an infinity. "auto" does so with
        `global_clipnorm`, with a loss scaler, under "mixed_float16", and for YellowFin.
    zero_grads: Treats a gradient of None as zeros. By default its variable is left alone.
    lazy: A sparse gradient updates only its own rows. The others keep their weights and moments,
        and do not decay. A dense gradient still updates every row.
    rowwise: Keeps one second moment per row, from the mean of the row's squared gradient. Only
        Adagrad, RMSprop, and Adam with its presets take it.
    gated: Skips the blocks of a `[blocks, b, b]` variable where its `gate` attribute is 0, as for
        `sparsity.BlockSparseDense`.
    state_dtype: The format of the moments: "float32", "bfloat16" or "int8". Variables with fewer
        than 4,096 elements keep float32.
    ema_dtype: "float32", "bfloat16" or "float16". None is each variable's own dtype.
    ema_warmup: Limits the EMA's momentum at update n to `(1 + n) / (10 + n)`.
    param_qspec: A `QuantizeSpec` to which the weights are rounded after each update.
    mean_qspec: Likewise for the first moment or the momentum.
    var_qspec: Likewise for the second moment or the accumulator.
    ema_qspec: Likewise for the EMA.
    seed: The seed of the stochastic rounding.
    backend: "native" runs the C++ or CUDA ops, and "portable" stock TensorFlow ops. "auto" falls
        back from the first to the second, where "native" would raise.
"""

_FLAGS = (
    "use_ema",
    "zero_infs",
    "zero_nans",
    "zero_grads",
    "lazy",
    "gated",
    "ema_warmup",
    "rowwise",
)
# The options that concern each variable by itself. The others belong to the step as a whole, so an
# optimizer that serves a group cannot have its own.
PER_VARIABLE = (
    *("weight_decay", "include_in_weight_decay", "exclude_from_weight_decay", "groups", "lr_map"),
    *("decay", "lazy", "gated", "state_dtype", "param_qspec", "mean_qspec", "var_qspec"),
    *("rowwise", "seed", "backend", "warmup_steps"),
)
EMA_DTYPES = ("float32", "bfloat16", "float16")
CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


@dataclasses.dataclass(frozen=True)
class Options(checks.Record):
    """See DOC. Construction validates and normalises."""

    weight_decay: Any = None
    clipnorm: float | None = None
    clipvalue: float | None = None
    global_clipnorm: float | None = None
    use_ema: bool = False
    ema_momentum: Any = 0.99
    ema_overwrite_frequency: int | None = None
    loss_scale_factor: float | None = None
    gradient_accumulation_steps: int | None = None
    accumulate_locally: bool = False
    warmup_steps: int = 0
    groups: Any = ()
    lr_map: Any = None
    include_in_weight_decay: Any = None
    exclude_from_weight_decay: Any = None
    decay: float = 0.0
    zero_infs: bool = False
    zero_nans: bool = False
    saturate: float = 0.0
    grad_scale: Any = 1.0
    norm_scale: Any = None
    skip_nonfinite: bool | str = "auto"
    zero_grads: bool = False
    lazy: bool = False
    rowwise: bool = False
    gated: bool = False
    state_dtype: str = "float32"
    ema_dtype: str | None = None
    ema_warmup: bool = False
    param_qspec: Any = None
    mean_qspec: Any = None
    var_qspec: Any = None
    ema_qspec: Any = None
    seed: int = 0
    backend: str = "auto"

    def __post_init__(self) -> None:
        for name in _FLAGS:
            self._check(name, checks.flag)
        for name in ("param_qspec", "mean_qspec", "var_qspec", "ema_qspec"):
            self._check_if_given(name, as_spec)
        self._check_gradient_options()
        self._check_average_options()
        self._check_if_given("weight_decay", checks.hyperparameter, at_least=0)
        self._check("state_dtype", checks.choice, allowed=grouping.STATE_DTYPES)
        for name in ("include_in_weight_decay", "exclude_from_weight_decay"):
            self._check(name, lambda *given: FrozenList(checks.regexes(*given)) or None)
        self._check("groups", grouping.as_groups)
        self._check_if_given("lr_map", _check_map)
        self._check("decay", lambda name, x: checks.hyperparameter(name, x or 0.0, at_least=0))
        self._check("warmup_steps", checks.integer, at_least=0)
        self._check("seed", checks.integer, at_least=0)
        self._check("backend", checks.choice, allowed=checks.BACKENDS)

    def _check_gradient_options(self) -> None:
        for name in CLIPS:
            self._check_if_given(name, checks.limit)
        if self.clipnorm and self.global_clipnorm:
            raise ValueError(
                "Only one of `clipnorm` and `global_clipnorm` can be set. Received: "
                f"clipnorm={self.clipnorm}, global_clipnorm={self.global_clipnorm}"
            )
        self._check_if_given("loss_scale_factor", checks.number, above=0)
        self._check_if_given("gradient_accumulation_steps", checks.integer, at_least=0)
        self._check_if_given("norm_scale", checks.hyperparameter, at_least=0)
        self._check("grad_scale", checks.hyperparameter)
        self._check("saturate", checks.limit)
        if self.skip_nonfinite != "auto":
            self._check("skip_nonfinite", checks.flag)
        self._check("accumulate_locally", checks.flag)
        if self.accumulate_locally and self.gradient_accumulation_steps is None:
            raise ValueError("`accumulate_locally=True` needs `gradient_accumulation_steps`.")
        for name in ("zero_infs", "zero_nans", "saturate"):
            if getattr(self, name):
                self.check_micro_steps_are_summed(f"`{name}`")

    def check_micro_steps_are_summed(self, needed_by: str) -> None:
        if self.accumulate_locally:
            raise ValueError(
                f"{needed_by} needs each micro-step's gradient summed over the replicas, so it "
                "does not go with `accumulate_locally=True`."
            )

    def _check_average_options(self) -> None:
        if self.use_ema or self.ema_momentum is not None:
            self._check("ema_momentum", checks.number, at_least=0, at_most=1)
        self._check_if_given("ema_overwrite_frequency", checks.integer, at_least=0)
        self._check_if_given("ema_dtype", checks.choice, allowed=EMA_DTYPES)
        for name in ("ema_dtype", "ema_warmup", "ema_qspec"):
            if getattr(self, name) and not self.use_ema:
                raise ValueError(f"`{name}={getattr(self, name)!r}` needs `use_ema=True`.")

    def bound(self, name: str) -> float:
        """A clipping option, or 0 if it is off."""
        value = getattr(self, name)
        return 0.0 if value in (None, math.inf) else value

    def off_default(self) -> list[str]:
        pairs = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return [f.name for f, value in pairs if checks.is_live(value) or value != f.default]

    def in_use(self) -> list[str]:
        """Those that are off their defaults, without an EMA's if there is none."""
        return [name for name in self.off_default() if self.use_ema or not name.startswith("ema_")]

    @property
    def clips(self) -> bool:
        return any(map(self.bound, CLIPS))

    @property
    def micro_steps(self) -> int:
        return self.gradient_accumulation_steps or 1

    @property
    def sums_locally(self) -> bool:
        return self.accumulate_locally and self.micro_steps > 1

    @functools.cached_property
    def all_groups(self) -> tuple[grouping.Group, ...]:
        mapped = (self.lr_map or {}).items()
        return (*self.groups, *(grouping.Group(key, lr_scale=scale) for key, scale in mapped))


def _check_map(name: str, value: Any) -> FrozenDict:
    if not isinstance(value, Mapping):
        raise ValueError(f"`{name}` must map patterns to multipliers. Got: {value!r}")
    return FrozenDict(
        (checks.regex(name, key), checks.number(f"{name}['{key}']", scale, at_least=0))
        for key, scale in value.items()
    )
