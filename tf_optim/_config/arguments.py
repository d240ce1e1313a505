"""The shared arguments, as editors and type checkers see them. `options.py` says what they do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from re import Pattern
from typing import Any, Protocol, TypeAlias, TypedDict

from tf_optim._config.formats import QuantizeSpec
from tf_optim._config.grouping import Group


class _Tensor(Protocol):
    @property
    def dtype(self) -> Any: ...


# A number, or what is read on each step: a variable, a tensor, a function without arguments or a
# schedule.
Live: TypeAlias = float | _Tensor | Callable[[], Any] | Callable[[Any], Any]
LearningRate: TypeAlias = Live
Pairs: TypeAlias = list[tuple[Any, Any]]  # of a gradient and its variable
_Patterns: TypeAlias = str | Pattern[str] | Iterable[str | Pattern[str]] | None
_Format: TypeAlias = QuantizeSpec | Mapping[str, Any] | str | None


class _Step(TypedDict, total=False):
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float | None
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    accumulate_locally: bool


class _Stock(_Step, total=False):
    name: str | None


class _Own(TypedDict, total=False):
    gradient_transformers: Sequence[Callable[[Pairs], Iterable[tuple[Any, Any]]]] | None
    groups: Group | Sequence[Group | Mapping[str, Any]] | None
    lr_map: Mapping[Any, float] | None
    include_in_weight_decay: _Patterns
    exclude_from_weight_decay: _Patterns | Sequence[Any]
    decay: Live | None
    zero_infs: bool
    zero_nans: bool
    saturate: float
    grad_scale: Live
    norm_scale: Live | None
    skip_nonfinite: bool | str
    zero_grads: bool
    lazy: bool
    rowwise: bool
    gated: bool
    state_dtype: Any  # a name or a dtype
    ema_dtype: Any
    ema_warmup: bool
    param_qspec: _Format
    mean_qspec: _Format
    var_qspec: _Format
    ema_qspec: _Format
    seed: int
    backend: str
    resolved: Mapping[str, Any] | None  # what `get_config` adds
    # Only the classes for tf_keras take these.
    jit_compile: bool
    lr: LearningRate
    gradient_aggregator: Callable[[Pairs], Pairs] | None


class ArgumentsBesideWarmup(_Stock, _Own, total=False):
    weight_decay: Live | None


class ArgumentsBesideStock(_Own, total=False):
    warmup_steps: int


class AddonsArguments(_Step, ArgumentsBesideStock, total=False): ...


class ArgumentsBesideDecay(_Stock, ArgumentsBesideStock, total=False): ...


class Arguments(ArgumentsBesideDecay, total=False):
    weight_decay: Live | None
