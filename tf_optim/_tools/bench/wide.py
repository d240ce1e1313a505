"""Every rule, option and dtype beside its fastest peer, to find where we are slowest."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import tf_optim
from tf_optim._base import front_ends
from tf_optim._tools.bench import timing, workloads
from tf_optim._tools.bench.contenders import pytorch, tensorflow
from tf_optim._tools.bench.suites import OVERHEAD, Contender, Suite

WIDTHS = {"small": 64, "medium": 512, "large": 2048}
MODES = {"eager": "eager", "traced": "graph", "compiled": "xla"}
_OURS, _PLAIN, _TORCH = "tf_optim", "our plain Adam", "PyTorch"


class Case(NamedTuple):
    name: str = "Adam"  # of the class
    shared: Mapping[str, Any] = {}  # the arguments that a stock class takes too
    own: Mapping[str, Any] = {}
    torch: Callable[[Any, Any], Any] | None = None  # takes torch and the parameters
    dtype: str = "float32"
    wrapper: str | None = None  # whose loss scaler is around it: "stock" or "ours"
    has_peer: bool = True


def _torch(name: str, **arguments: Any) -> Callable[[Any, Any], Any]:
    return lambda torch, parameters: getattr(torch.optim, name)(parameters, **arguments)


_ADAM = _torch("Adam", fused=True)
CASES = {
    **{
        name: Case(name, torch=_torch(name, fused=True))
        for name in ("Adam", "AdamW", "SGD", "Adagrad")
    },
    **{
        name: Case(name, torch=_torch(name, foreach=True))
        for name in ("RMSprop", "Adamax", "Adadelta", "Adafactor")
    },
    "Nadam": Case("Nadam", torch=_torch("NAdam", foreach=True)),
    **{name: Case(name) for name in ("Ftrl", "Lion", "Lamb", "Muon", "ScheduleFreeAdamW")},
    "YellowFin": Case("YellowFin", has_peer=False),
    "momentum": Case("SGD", {"momentum": 0.9}, torch=_torch("SGD", momentum=0.9, fused=True)),
    "amsgrad": Case(shared={"amsgrad": True}, torch=_torch("Adam", amsgrad=True, fused=True)),
    **{name: Case(shared={name: 1.0}) for name in ("clipnorm", "clipvalue", "global_clipnorm")},
    "use_ema": Case(shared={"use_ema": True}),
    "accumulation": Case(shared={"gradient_accumulation_steps": 3}),
    "Keras's loss scaler": Case(wrapper="stock"),
    "our loss scaler": Case(wrapper="ours"),
    **{
        f"{name} state": Case(own={"state_dtype": name}, torch=_ADAM)
        for name in ("bfloat16", "int8")
    },
    **{
        f"{name} weights": Case(torch=_ADAM, dtype=name)
        for name in ("bfloat16", "float16", "float64")
    },
    "portable": Case(own={"backend": "portable"}),
    "rowwise": Case(own={"rowwise": True}, torch=_ADAM),
    "gated": Case(own={"groups": [tf_optim.Group("w[024]", gate_block=(32, 32))]}, torch=_ADAM),
    "param_qspec": Case(own={"param_qspec": "e5f10"}, has_peer=False),
}


@dataclasses.dataclass
class Row:
    label: str
    milliseconds: float
    peer: str
    ratio: float  # the peer's time over ours. Against PyTorch, ours is net of the overhead


def _make(case: Case, front: str, ours: bool) -> Any:
    """Raises ImportError if the stock family lacks the case."""
    package = front_ends.named(front)
    keras = package.Optimizer._keras
    stock = keras.optimizers.legacy if front == "legacy" else keras.optimizers
    if ours:
        optimizer = getattr(package, case.name)(**case.shared, **case.own)
    else:
        try:
            optimizer = getattr(stock, case.name)(**case.shared)
        except (AttributeError, TypeError):
            raise ImportError(name=f"{case.name} with {dict(case.shared)}") from None
    if case.wrapper is None:
        return optimizer
    is_ours = ours and case.wrapper == "ours"
    return (package if is_ours else keras.mixed_precision).LossScaleOptimizer(optimizer)


def _suite(case: Case, front: str, mode: str, width: int) -> Suite:
    def contender(name: str, which: Case, ours: bool) -> Contender:
        set_up = partial(tensorflow, make=partial(_make, which, front, ours), mode=MODES[mode])
        return Contender(name, set_up, in_graph=mode != "eager")

    contenders = [contender(_OURS, case, True), OVERHEAD]
    if case.has_peer:
        contenders.append(contender("stock", case, False))
    else:
        contenders.append(contender(_PLAIN, Case(), True))
    if case.torch is not None:
        contenders.append(Contender(_TORCH, partial(pytorch, make=case.torch)))

    def workload(scale: float) -> workloads.Workload:
        return dataclasses.replace(workloads.mlp(scale, width), dtype=case.dtype)

    return Suite("", workload, contenders)


def combinations(every: bool, pattern: str) -> Iterator[tuple[str, Suite]]:
    """Each case at each size. Unless `every`, the adapters and the modes take turns."""
    fronts = front_ends.NAMES if front_ends.has_keras3() else front_ends.NAMES[1:]
    for k, (name, case) in enumerate(CASES.items()):
        for j, (size, width) in enumerate(WIDTHS.items()):
            turn = fronts[(k // 3 + j) % len(fronts)], list(MODES)[(k + j) % len(MODES)]
            for front, mode in itertools.product(fronts, MODES) if every else [turn]:
                label = f"{name}, {size}, {front}, {mode}"
                if re.search(pattern, label):
                    yield label, _suite(case, front, mode, width)


def run(rounds: int, scale: float, every: bool, pattern: str) -> Iterator[Row]:
    for label, suite in combinations(every, pattern):
        ours, *others = timing.run(suite, rounds, scale).rows
        peers = (row for row in others if row.name != OVERHEAD.name)
        ratios = {row.name: (row.name == _TORCH and row.net_ratio) or row.ratio for row in peers}
        if ratios:
            peer = min(ratios, key=ratios.__getitem__)
            yield Row(label, ours.milliseconds, peer, ratios[peer])


def as_text(rows: list[Row]) -> str:
    lines = [
        "The fastest peer's time over ours, worst first",
        "--every adds the other Keras families and modes",
        "  ratio  ms/step  case",
    ]
    for row in sorted(rows, key=lambda row: row.ratio):
        lines.append(f"{row.ratio:7.2f}  {row.milliseconds:7.2f}  {row.label}; {row.peer}")
    return "\n".join(lines)
