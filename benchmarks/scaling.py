"""Shows how a step's time and memory grow with the parameters and tensors, and over a long run.

It uses AdamW with global clipping and EMA, and reads the resident memory on Linux.

    python benchmarks/scaling.py
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tf_optim

SHAPES = [(10, 2_000_000), (10, 20_000_000), (100, 1000), (1000, 1000)]  # tensors, and their size


def resident_megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6


def make_step(tensors: int, size: int) -> Callable[[], Any]:
    variables = [tf.Variable(tf.ones([size])) for _ in range(tensors)]
    gradients = [tf.fill([size], 0.01) for _ in range(tensors)]
    optimizer = tf_optim.AdamW(global_clipnorm=1.0, use_ema=True, backend="native")

    @tf.function(autograph=False)
    def step() -> None:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    return step


def peak_growth(tensors: int, size: int) -> float:
    make_step(1, 1)()  # what TensorFlow allocates once is not the optimizer's
    step = make_step(tensors, size)
    before = resident_megabytes()
    for _ in range(20):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - before


def milliseconds() -> list[float]:
    """The sizes take turns, so that a drifting machine affects them all alike."""
    steps = [make_step(*shape) for shape in SHAPES]
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(11):
        for step, own in zip(steps, times, strict=True):
            step()
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e3 for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000, help="the length of the long run")
    steps = parser.parse_args().steps

    # Each measurement gets a new process, so that its peak is its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times = pool.apply(milliseconds)
        print("| tensors | elements in each | ms per step | state, MB | peak growth, MB |")
        print("|---|---|---|---|---|")
        for (tensors, size), own in zip(SHAPES, times, strict=True):
            state, growth = tensors * size * 12 / 1e6, pool.apply(peak_growth, (tensors, size))
            print(f"| {tensors:,} | {size:,} | {own:.1f} | {state:,.0f} | {growth:,.0f} |")

    step = make_step(4, 1000)
    for count in range(1, steps + 1):
        step()
        if count in (steps // 100, steps // 10, steps):
            print(f"after {count:,} steps: {resident_megabytes():,.1f} MB resident")


if __name__ == "__main__":
    main()
