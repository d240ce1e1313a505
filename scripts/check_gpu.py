"""Builds the CUDA kernels, checks them on a GPU, and times them beside PyTorch.

It needs g++, NVRTC, pybind11, NumPy and PyTorch, and neither TensorFlow nor CMake.
docs/gpu.md explains the output.
"""

import argparse
import concurrent.futures
import ctypes
import math
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pybind11
import torch

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "check", "sanitize", "time")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Width, layers, vocabulary and context.
MODELS = {"GPT-2 124M": (768, 12, 50257, 1024), "1B": (2048, 18, 50257, 1024)}
DRY_RUN_MODELS = {"toy": (16, 2, 100, 8)}
RATE, DECAY, BETA_1, BETA_2, EPSILON, MOMENTUM = 1e-4, 0.01, 0.9, 0.999, 1e-8, 0.99

Step = Callable[[], object]


def build(folder: Path) -> None:
    includes = [
        f"-I{path}" for path in (ROOT, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    host = ["g++", "-std=c++17", "-DTF_OPTIM_CUDA", *includes, "-O1", "-fPIC", "-ffp-contract=off"]
    folder.mkdir(parents=True, exist_ok=True)
    sources = [folder / "embedded_sources.cc"]
    subprocess.run(["sh", "build_support/embed.sh", sources[0]], cwd=ROOT, check=True)
    sources += [
        p for name in ("host", "cpu", "cuda", "python") for p in ROOT.glob(f"cc/{name}/*.cc")
    ]
    commands = [[*host, str(source)] for source in sources if source.name != "kernels.cc"]
    # The CPU is only the reference here, so each instruction set gets the same plain code.
    for name in ("baseline", "avx2", "avx512"):
        commands.append([*host, f"-DTF_OPTIM_TARGET={name}", str(ROOT / "cc/cpu/kernels.cc")])

    def compile_one(index: int) -> str:
        output = str(folder / f"{index}.o")
        subprocess.run([*commands[index], "-c", "-o", output], check=True)
        return output

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, range(len(commands))))
    module = folder / f"tf_optim_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["g++", "-shared", *objects, "-ldl", "-o", str(module)], check=True)


def emulate(folder: Path) -> None:
    """Puts the stand-ins for the driver and NVRTC in the place of the real ones."""
    from tests.kernels.emulation import build as stand_ins

    os.environ.update(stand_ins.build(folder, "-O1"), EMULATED_GENERAL="1")
    ctypes.CDLL(str(folder / "libcuda.so.1"))


def check(seeds: int) -> None:
    from tests.kernels import arrays, cases, checks

    def check_rule(rule: str) -> None:
        for seed in range(1, seeds + 1):
            checks.against_oracle(arrays.Gpu(), cases.Case(rule, seed, narrow=False))
            checks.gpu_against_cpu(rule, seed)
        print(f"{rule}: equals the oracle and the CPU", flush=True)

    # Most variables of a random plan need kernels of its own, which threads compile at once.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check_rule, cases.RULES))
    checks.identical([arrays.Gpu(), arrays.Gpu()], cases.Case("adafactor", 4, narrow=True))
    checks.gpu_against_cpu("adam", 1, shapes=[(7, 3)] * 600, alike=True)
    checks.gpu_adds_repeats(np.float32, 768)
    for words in ("", "lazy", "lazy average"):
        checks.gpu_ignores_bad_ids(words)
    print("repeated calls, several launch tables, repeated and bad ids: passed")


def sanitize(folder: Path) -> None:
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        sys.exit(
            "compute-sanitizer is not on the PATH. Add it, or leave 'sanitize' out of --stages."
        )
    # With PyTorch's cache, a stray access would land in memory that is allocated.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TF_OPTIM_TEST_SANITIZED": "1"}
    child = [sys.executable, __file__, "--stages=check", "--seeds=1", f"--build={folder}"]
    for name in SANITIZERS:
        command = [tool, "--tool", name, "--error-exitcode", "1", *child]
        subprocess.run(command, check=True, env=os.environ | variables)


def transformer_shapes(d: int, layers: int, words: int, context: int) -> list[tuple[int, ...]]:
    norm: list[tuple[int, ...]] = [(d,), (d,)]
    matrices = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    layer = [*norm, *norm, *matrices, *((columns,) for _, columns in matrices)]
    return [(words, d), (context, d), *layer * layers, *norm]


def our_step(weights: list[torch.Tensor], gradients: list[torch.Tensor], extras: bool) -> Step:
    """AdamW; with `extras`, also global clipping to norm 1 and a moving average."""
    import tf_optim_kernels

    from tests.kernels import arrays, checks

    count, device = len(weights), weights[0].device
    lines = [f"adam id={k}" + " average" * extras for k in range(count)]
    plan = "\n".join([f"v1 variables={count}", *lines])
    state = [x for w in weights for x in (w, *(torch.zeros_like(w) for _ in range(2 + extras)))]
    values = arrays.common_settings(rate=RATE, weight_decay=DECAY, average_rate=1 - MOMENTUM)
    values += [RATE, 1 - BETA_1, 1 - BETA_2, EPSILON, 0]
    settings = [torch.tensor(x, dtype=torch.float64, device=device) for x in values]
    sums = torch.zeros(count, arrays.SUM_COUNT, dtype=torch.float64, device=device)
    measure = tf_optim_kernels.cuda.bind_measure(plan, state, gradients, settings, sums)
    apply = tf_optim_kernels.cuda.bind_apply(plan, state, gradients, settings, sums)

    def step() -> None:
        if extras:
            measure.enqueue()
            squares = sums[:, arrays.SQUARES].sum()
            torch.rsqrt(squares.clamp(min=1.0), out=settings[checks.CLIP_SCALE])
        apply.enqueue()

    return step


def torch_step(weights: list[torch.Tensor], gradients: list[torch.Tensor], extras: bool) -> Step:
    parameters = [weight.detach() for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer = torch.optim.AdamW(parameters, RATE, (BETA_1, BETA_2), EPSILON, DECAY, fused=True)
    averages = [parameter.clone() for parameter in parameters if extras]

    def step() -> None:
        if extras:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        if extras:
            torch._foreach_lerp_(averages, parameters, 1 - MOMENTUM)

    return step


def median_seconds(steps: Sequence[Step], device: str) -> list[float]:
    """The steps take turns. Each turn is a burst, so that launches overlap as in training."""
    burst, warm_up, rounds = 5, 2, 15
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


def time_model(name: str, shapes: list[tuple[int, ...]], extras: bool, device: str) -> None:
    size = sum(math.prod(shape) for shape in shapes)
    label = f"{name}, AdamW" + " + clipping + average" * extras
    # Weights, gradients, both optimizers' state, and the two ends of the copy.
    needed = 4 * size * (8 + 2 * extras)
    if device == "cuda":
        torch.cuda.empty_cache()
        if needed > 0.95 * torch.cuda.mem_get_info()[0]:
            print(f"{label}: not timed, since it needs {needed / 2**30:.0f} GiB")
            return
    weights, gradients = ([torch.randn(s, device=device) for s in shapes] for _ in range(2))
    source, target = (torch.zeros(size, device=device) for _ in range(2))
    steps = [make(weights, gradients, extras) for make in (our_step, torch_step)]
    ours, theirs, copy = median_seconds([*steps, lambda: target.copy_(source)], device)
    # A step reads four arrays and writes three. The norm reads one more, and the average adds two.
    share = ((10 if extras else 7) / ours) / (2 / copy)
    print(
        f"{label}: {ours * 1e3:.3f} ms; PyTorch {theirs * 1e3:.3f} ms; "
        f"speed-up {theirs / ours:.2f} (target {1.3 if extras else 1.0}); "
        f"{share:.0%} of the copy's {8 * size / copy / 1e9:.0f} GB/s (target 90%)"
    )


def time_padding(words: int, width: int, tokens: int, device: str) -> None:
    """A lazy Adam step on an embedding, whose ids are all different, or half of them padding."""
    import tf_optim_kernels

    from tests.kernels import arrays

    state = [torch.zeros(words, width, device=device) for _ in range(3)]
    values = [*arrays.common_settings(rate=RATE), RATE, 1 - BETA_1, 1 - BETA_2, EPSILON, 0]
    settings = [torch.tensor(x, dtype=torch.float64, device=device) for x in values]
    sums = torch.zeros(1, arrays.SUM_COUNT, dtype=torch.float64, device=device)
    rows, order = torch.randn(tokens, width, device=device), torch.arange(tokens, device=device)
    plan, bind = "v1 variables=1\nadam id=0 sparse lazy", tf_optim_kernels.cuda.bind_apply
    ids = [order.clone(), (order - tokens // 2).clamp(min=0)]
    steps = [bind(plan, state, [rows, x, order], settings, sums).enqueue for x in ids]
    distinct, padded = median_seconds(steps, device)
    print(
        f"{tokens} rows of width {width}, lazy Adam: {distinct * 1e3:.3f} ms; "
        f"with half of them padding {padded * 1e3:.3f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--seeds", type=int, default=2, help="random plans for each rule")
    parser.add_argument("--build", type=Path, help="the folder for the build")
    parser.add_argument(
        "--dry-run", action="store_true", help="try this script on an emulation, with no GPU"
    )
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. --dry-run tries this script without one.")
    folder = (args.build or ROOT / "build" / ("gpu-dry-run" if args.dry_run else "gpu")).resolve()
    print("Dry run: times mean nothing." if args.dry_run else torch.cuda.get_device_name())
    if "build" in args.stages:
        build(folder)
    sys.path[:0] = [str(folder), str(ROOT)]
    if args.dry_run:
        emulate(folder / "emulation")
    if "check" in args.stages:
        check(args.seeds)
    if "time" in args.stages:
        device = "cpu" if args.dry_run else "cuda"
        for name, model in (DRY_RUN_MODELS if args.dry_run else MODELS).items():
            for extras in (False, True):
                time_model(name, transformer_shapes(*model), extras, device)
        time_padding(*((100, 16, 64) if args.dry_run else (50257, 768, 8192)), device)
    if "sanitize" in args.stages:
        print("A dry run has no compute-sanitizer.") if args.dry_run else sanitize(folder)


if __name__ == "__main__":
    main()
