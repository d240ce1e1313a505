"""Times the CUDA kernels beside PyTorch's optimizers and a device-to-device copy.

`scripts/check_gpu.py` builds the kernels and runs this. docs/gpu.md has the results.
"""

import argparse
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence

import tf_optim_kernels
import torch

from tests.kernels import arrays, checks

LEARNING_RATE, WEIGHT_DECAY, EMA_MOMENTUM = 1e-4, 0.01, 0.99
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
ADAM_COEFFICIENTS = [LEARNING_RATE, 1 - BETA_1, 1 - BETA_2, EPSILON, 0]
INT8_GROUP = 256

Step = Callable[[], object]
Shapes = list[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Variant:
    """A configuration of our AdamW. PyTorch's is always float32, with the same clipping and EMA."""

    name: str
    weights: torch.dtype = torch.float32
    state: torch.dtype = torch.float32
    ema: torch.dtype | None = None  # an EMA comes with global clipping

    def bytes_moved(self) -> float:
        """Per parameter. Clipping reads the gradient a second time."""
        step = 3 * self.weights.itemsize + 4 * self.state.itemsize
        return step + (self.weights.itemsize + 2 * self.ema.itemsize if self.ema else 0)


VARIANTS = (
    Variant("float32"),
    Variant("float32, clipping, EMA", ema=torch.float32),
    Variant("bfloat16 state", state=torch.bfloat16),
    Variant("int8 state", state=torch.uint8),
    Variant("int8 state, clipping, bfloat16 EMA", state=torch.uint8, ema=torch.bfloat16),
    Variant("bfloat16 weights and state", torch.bfloat16, torch.bfloat16),
    Variant("bfloat16 weights, int8 state", torch.bfloat16, torch.uint8),
)


def transformer_shapes(width: int, layers: int, vocabulary: int, context: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*norm, *norm, *matrices, *((columns,) for _, columns in matrices)]
    return [(vocabulary, width), (context, width), *layer * layers, *norm]


MODELS = {
    "GPT-2 124M": transformer_shapes(768, 12, 50257, 1024),
    "1B": transformer_shapes(2048, 18, 50257, 1024),
    "MiniLM 22M": transformer_shapes(384, 6, 30522, 512),
    "600 small tensors": [(64, 64), (64,)] * 300,
}


def on_device(values: Sequence[float], device: torch.device | str) -> list[torch.Tensor]:
    return [torch.tensor(value, dtype=torch.float64, device=device) for value in values]


def our_step(weights: list[torch.Tensor], gradients: list[torch.Tensor], variant: Variant) -> Step:
    count, device = len(weights), weights[0].device
    lines = [f"adam id={k}" + " average" * bool(variant.ema) for k in range(count)]
    plan = "\n".join([f"v2 variables={count}", *lines])
    state = [weight.to(variant.weights, copy=True) for weight in weights]
    for weight in weights:
        for _ in range(2):
            state.append(torch.zeros_like(weight, dtype=variant.state))
            if variant.state == torch.uint8:
                groups = math.ceil(weight.numel() / INT8_GROUP)
                state.append(torch.zeros(groups, dtype=torch.int16, device=device))
        if variant.ema:
            state.append(weight.to(variant.ema, copy=True))
    common = arrays.common_settings(
        step=2, rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY, average_weight=1 - EMA_MOMENTUM
    )
    settings = on_device(common + ADAM_COEFFICIENTS, device)
    sums = torch.zeros(count, arrays.SUM_COUNT, dtype=torch.float64, device=device)
    operands = plan, state, [g.to(variant.weights) for g in gradients], settings, sums
    apply = tf_optim_kernels.cuda.bind_apply(*operands)
    if not variant.ema:
        return apply.enqueue
    measure = tf_optim_kernels.cuda.bind_measure(*operands)

    def step() -> None:
        measure.enqueue()
        squares = sums[:, arrays.SQUARES].sum()
        torch.rsqrt(squares.clamp(min=1.0), out=settings[checks.CLIP_SCALE])
        apply.enqueue()

    return step


def torch_step(weights: list[torch.Tensor], gradients: list[torch.Tensor], use_ema: bool) -> Step:
    parameters = [weight.clone() for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    optimizer = torch.optim.AdamW(
        parameters, LEARNING_RATE, (BETA_1, BETA_2), EPSILON, WEIGHT_DECAY, fused=True
    )
    if not use_ema:
        return optimizer.step
    averages = [parameter.clone() for parameter in parameters]

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, parameters, 1 - EMA_MOMENTUM)

    return step


def median_seconds(steps: Sequence[Step], device: str) -> list[float]:
    """The steps take turns. Each turn is a burst, so that launches overlap as in training."""
    burst, warm_up, rounds = 10, 2, 9
    wait = torch.get_device_module(device).synchronize
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(warm_up + rounds):
        for step, times in zip(steps, samples, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(burst):
                step()
            wait()
            times.append((time.perf_counter() - start) / burst)
    return [statistics.median(times[warm_up:]) for times in samples]


def time_variant(shapes: Shapes, variant: Variant, device: str) -> str:
    size = sum(math.prod(shape) for shape in shapes)
    if device == "cuda":
        torch.cuda.empty_cache()
        needed = 52 * size  # both optimizers' arrays, and the two ends of the copy
        if needed > 0.95 * torch.cuda.mem_get_info()[0]:
            return f"not timed: it needs {needed / 2**30:.0f} GiB"
    weights, gradients = ([torch.randn(s, device=device) for s in shapes] for _ in range(2))
    source, target = torch.randn(size, device=device), torch.empty(size, device=device)
    steps = [
        our_step(weights, gradients, variant),
        torch_step(weights, gradients, bool(variant.ema)),
        lambda: target.copy_(source),
    ]
    ours, theirs, copy = median_seconds(steps, device)
    share = (variant.bytes_moved() / ours) / (8 / copy)
    return (
        f"{ours * 1e3:7.3f} ms, PyTorch {theirs * 1e3:7.3f} ms, ratio {theirs / ours:5.2f}, "
        f"{share:4.0%} of the copy's {8 * size / copy / 1e9:.0f} GB/s"
    )


def time_embedding(vocabulary: int, width: int, tokens: int, device: str) -> str:
    """A lazy Adam step on ids that are all different, and on ids that are half padding."""
    state = [torch.zeros(vocabulary, width, device=device) for _ in range(3)]
    settings = on_device(arrays.common_settings(rate=LEARNING_RATE) + ADAM_COEFFICIENTS, device)
    sums = torch.zeros(1, arrays.SUM_COUNT, dtype=torch.float64, device=device)
    rows, order = torch.randn(tokens, width, device=device), torch.arange(tokens, device=device)
    plan, bind = "v2 variables=1\nadam id=0 sparse lazy", tf_optim_kernels.cuda.bind_apply
    ids = [order.clone(), (order - tokens // 2).clamp(min=0)]
    steps = [bind(plan, state, [rows, x, order], settings, sums).enqueue for x in ids]
    distinct, padded = median_seconds(steps, device)
    return (
        f"lazy Adam, {tokens} rows of width {width}: {distinct * 1e3:.3f} ms; "
        f"with half of them padding {padded * 1e3:.3f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args().models
    if tf_optim_kernels.cuda.emulated:
        device, models, embedding = "cpu", {"toy": transformer_shapes(8, 1, 9, 4)}, (100, 16, 64)
    else:
        device, models, embedding = "cuda", {n: MODELS[n] for n in names}, (50257, 768, 8192)
    for name, shapes in models.items():
        print(name)
        for variant in VARIANTS:
            print(f"  {variant.name:35} {time_variant(shapes, variant, device)}")
    print(time_embedding(*embedding, device))


if __name__ == "__main__":
    main()
