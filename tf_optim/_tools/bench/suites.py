"""What is compared with what."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tf_optim
from tf_optim._base import front_ends
from tf_optim._tools.bench import workloads
from tf_optim._tools.bench.contenders import (
    Runner,
    kernel,
    overhead,
    pytorch,
    streaming_loop,
    tensorflow,
)
from tf_optim._tools.bench.workloads import Workload


class Contender(NamedTuple):
    name: str
    set_up: Callable[[Workload], Runner]  # raises ImportError if its library is missing
    against: str | None = None  # the row that it is compared with, if not the first
    in_graph: bool = False  # and so pays what the overhead does


class Suite(NamedTuple):
    title: str
    workload: Callable[[float], Workload]
    contenders: list[Contender]


def _ours(
    label: str,
    name: str,
    mode: str = "graph",
    closed: float = 0,
    dtype: str | None = None,
    **arguments: Any,
) -> Contender:
    def make() -> Any:
        return getattr(tf_optim, name)(**arguments)

    set_up = partial(tensorflow, make=make, mode=mode, closed_share=closed, dtype=dtype)
    return Contender(label, set_up, in_graph=mode != "eager")


def _keras3(name: str, mode: str = "graph", **arguments: Any) -> Contender:
    def make() -> Any:
        if not front_ends.has_keras3():
            raise ImportError(name="Keras 3")
        return getattr(importlib.import_module("keras").optimizers, name)(**arguments)

    label = "Keras 3" + {"graph": "", "xla": ", XLA", "eager": ", eager"}[mode]
    return Contender(label, partial(tensorflow, make=make, mode=mode), in_graph=mode != "eager")


def _optimizer_v2(name: str, mode: str = "graph") -> Contender:
    def make() -> Any:
        stock = importlib.import_module(front_ends.legacy_package()).optimizers.legacy
        return getattr(stock, name)()

    return Contender(
        "OptimizerV2", partial(tensorflow, make=make, mode=mode), in_graph=mode != "eager"
    )


def _fused_adam(torch: Any, parameters: Any) -> Any:
    return torch.optim.Adam(parameters, fused=True)


def _pytorch_muon(torch: Any, parameters: Any) -> Any:
    """Its products are in bfloat16, which without AVX-512 take it many seconds a step."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        raise ImportError(name="AVX-512")
    return torch.optim.Muon(parameters)


def _bitsandbytes_adam(torch: Any, parameters: Any) -> Any:
    return importlib.import_module("bitsandbytes").optim.Adam8bit(parameters)


OVERHEAD = Contender("the overhead", overhead)
_TORCH_ADAM = Contender("PyTorch fused", partial(pytorch, make=_fused_adam))
_WHOLE_STEP: dict[str, Any] = {"weight_decay": 0.01, "global_clipnorm": 1.0, "use_ema": True}
_GATED: dict[str, Any] = {"groups": [tf_optim.Group("", gate_block=(64, 64))]}


def _stream(slots: int) -> Contender:
    return Contender(f"stream, {1 + slots} written", partial(streaming_loop, slots=slots))


def _kernel(rule: str, slots: int, *coefficients: float) -> Contender:
    set_up = partial(kernel, rule=rule, slots=slots, coefficients=coefficients)
    return Contender(f"{rule} kernel", set_up, against=_stream(slots).name)


_ADAM_KERNEL = _kernel("adam", 2, 1e-3, 0.1, 1e-3, 1e-7, 0)

SUITES = {
    "adam": Suite(
        "MiniLM, Adam",
        workloads.minilm,
        [
            _ours("tf_optim", "Adam"),
            _ours("tf_optim, eager", "Adam", "eager"),
            _ours("tf_optim, bfloat16 state", "Adam", state_dtype="bfloat16"),
            _ours("tf_optim, int8 state", "Adam", state_dtype="int8"),
            _keras3("Adam"),
            _keras3("Adam", "xla"),
            _optimizer_v2("Adam"),
            _TORCH_ADAM,
            OVERHEAD,
            Contender("bitsandbytes 8-bit", partial(pytorch, make=_bitsandbytes_adam)),
            _stream(2),
            _ADAM_KERNEL,
        ],
    ),
    "16-bit": Suite(
        "ResNet-50, Adam with 16-bit weights and gradients",
        workloads.resnet50,
        [
            _ours("tf_optim, bfloat16 state", "Adam", dtype="bfloat16", state_dtype="bfloat16"),
            _TORCH_ADAM._replace(name="PyTorch fused, float32"),
            Contender(
                "PyTorch fused, bfloat16", partial(pytorch, make=_fused_adam, dtype="bfloat16")
            ),
            *(
                _ours(f"tf_optim, {label}", "Adam", dtype=dtype, state_dtype=state)._replace(
                    against="PyTorch fused, float32"
                )
                for label, dtype, state in (
                    ("int8 state", "bfloat16", "int8"),
                    ("float32 state", "bfloat16", "float32"),
                    ("float16, bfloat16 state", "float16", "bfloat16"),
                )
            ),
            OVERHEAD,
        ],
    ),
    "eager": Suite(
        "6 small tensors, Adam, eagerly",
        workloads.mlp,
        [_ours("tf_optim", "Adam", "eager"), _optimizer_v2("Adam", "eager"), _TORCH_ADAM],
    ),
    "portable": Suite(
        "MiniLM, Adam in stock ops",
        workloads.minilm,
        [_ours("tf_optim, portable", "Adam", backend="portable"), _keras3("Adam")],
    ),
    "muon": Suite(
        "3 transformer blocks, 448 wide, Muon",
        workloads.blocks,
        [
            _ours("tf_optim", "Muon"),
            _ours("tf_optim, XLA", "Muon", "xla"),
            _ours("tf_optim, portable", "Muon", backend="portable"),
            _keras3("Muon"),
            Contender("PyTorch", partial(pytorch, make=_pytorch_muon)),
        ],
    ),
    "whole-step": Suite(
        "MiniLM, AdamW with global clipping and EMA",
        workloads.minilm,
        [
            _ours("tf_optim", "AdamW", **_WHOLE_STEP),
            _ours("tf_optim, XLA", "AdamW", "xla", **_WHOLE_STEP),
            _ours(
                "tf_optim, bfloat16 state and EMA",
                "AdamW",
                state_dtype="bfloat16",
                ema_dtype="bfloat16",
                **_WHOLE_STEP,
            ),
            _ours(
                "tf_optim, int8 state, bfloat16 EMA",
                "AdamW",
                state_dtype="int8",
                ema_dtype="bfloat16",
                **_WHOLE_STEP,
            )._replace(against="PyTorch fused"),
            _keras3("AdamW", **_WHOLE_STEP),
            _keras3("AdamW", "xla", **_WHOLE_STEP),
            Contender(
                "PyTorch fused",
                partial(
                    pytorch, make=lambda torch, p: torch.optim.AdamW(p, fused=True), extras=True
                ),
            ),
        ],
    ),
    "small": Suite(
        "600 small tensors, Adam",
        workloads.small_tensors,
        [
            _ours("tf_optim", "Adam"),
            _ours("tf_optim, eager", "Adam", "eager"),
            _keras3("Adam"),
            _optimizer_v2("Adam"),
            _TORCH_ADAM,
            OVERHEAD,
        ],
    ),
    "sparse": Suite(
        "1M x 64 table, 4,096 ids, Adam",
        workloads.table,
        [
            _ours("tf_optim, lazy", "Adam", lazy=True),
            Contender(
                "PyTorch SparseAdam",
                partial(pytorch, make=lambda torch, p: torch.optim.SparseAdam(p)),
            ),
            _ours("tf_optim, lazy, on stock ops", "Adam", lazy=True, backend="portable"),
            _keras3("Adam"),
            _ours("tf_optim, not lazy", "Adam")._replace(against="Keras 3"),
        ],
    ),
    # TensorFlow has no lazy Adam, but its Adagrad kernel touches only the listed rows.
    "sparse-adagrad": Suite(
        "1M x 64 table, 4,096 ids, Adagrad",
        workloads.table,
        [_ours("tf_optim, lazy", "Adagrad", lazy=True), _optimizer_v2("Adagrad")],
    ),
    "gated": Suite(
        "4096 x 4096, Adam, blocks of 64",
        workloads.square,
        [
            _ours("tf_optim, 90% closed", "Adam", closed=0.9, **_GATED),
            _ours("tf_optim, all open", "Adam", **_GATED),
        ],
    ),
    "adafactor": Suite(
        "MiniLM, Adafactor",
        workloads.minilm,
        [_ours("tf_optim", "Adafactor"), _keras3("Adafactor"), _ours("tf_optim Adam", "Adam")],
    ),
    **{
        name.lower(): Suite(
            f"MiniLM, {name}", workloads.minilm, [_ours("tf_optim", name), _keras3(name)]
        )
        for name in ("Adamax", "Adadelta", "Nadam", "Lamb")
    },
    "yellowfin": Suite(
        "MiniLM, YellowFin",
        workloads.minilm,
        [_ours("tf_optim Adam", "Adam"), _ours("tf_optim YellowFin", "YellowFin")],
    ),
    "rules": Suite(
        "MiniLM's bytes, each elementwise rule beside a streaming loop",
        workloads.minilm,
        [
            *(_stream(slots)._replace(against=_stream(slots).name) for slots in range(4)),
            _kernel("sgd", 0, 1e-3),
            _kernel("momentum", 1, 0.9, -1e-3, 1, 0),
            _kernel("adagrad", 1, 1e-3, 1e-7, 0),
            _kernel("rmsprop", 1, 1e-3, 0.1, 1e-7, 0, 0),
            _kernel("lion", 1, 1e-3, 0.1, 0.01),
            _kernel("ftrl", 2, 1e3, 0.5, 0, 0, 0),
            _ADAM_KERNEL,
            _kernel("adamax", 2, 1e-3, 0.1, 0.999, 1e-7),
            _kernel("adadelta", 2, 1e-3, 0.05, 1e-7),
            _kernel("nadam", 2, 1e-3, 1e-3, 0.1, 1e-3, 1e-7, 0),
            _kernel("schedule_free", 2, 1e-3, 1e-3, 1e-8, 0, 0.01, 0.1, 0.1),
            _kernel("addons_adam", 2, 1e-3, 0.1, 1e-3, 1, 1e-7, 1e-14, 0, 2),
            _kernel("amsgrad", 3, 1e-3, 0.1, 1e-3, 1e-7, 0),
        ],
    ),
}
