"""Compares row-wise state with the lazy step's on one large table: bytes, peak memory and time.

It reads the resident memory on Linux. The defaults need 6 GB.

    python benchmarks/large_table.py
    python benchmarks/large_table.py --optimizer Adam --rows 3000000
"""

import argparse
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tf_optim


def peak_megabytes(restart: bool = False) -> float:
    if restart:
        pathlib.Path("/proc/self/clear_refs").write_text("5")
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def make_step(optimizer: Any, table: tf.Variable, count: int) -> Callable[[], float]:
    """It returns its seconds. The ids are new each time, so the rows are not in the cache."""
    values, random = tf.random.normal([count, table.shape[1]]), np.random.default_rng()

    @tf.function(autograph=False)
    def apply(ids: tf.Tensor) -> None:
        optimizer.apply_gradients([(tf.IndexedSlices(values, ids), table)])

    def step() -> float:
        ids = tf.constant(random.integers(table.shape[0], size=count))
        start = time.perf_counter()
        apply(ids)
        return time.perf_counter() - start

    return step


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", choices=["Adagrad", "RMSprop", "Adam"], default="Adagrad")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8"], default="float32")
    sizes = {"rows": 10_000_000, "width": 64, "ids": 4096, "rounds": 300}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    if min(getattr(args, name) for name in sizes) < 1:
        parser.error("--rows, --width, --ids and --rounds must be at least 1")

    def make(rowwise: bool) -> Any:
        options = {"lazy": True, "state_dtype": args.state_dtype, "backend": "native"}
        return getattr(tf_optim, args.optimizer)(rowwise=rowwise, **options)

    steps, cells = {}, {}
    with tf.device("/CPU:0"):
        table = tf.Variable(tf.ones([args.rows, args.width]), name="table")
        make_step(make(True), tf.Variable(tf.ones([9, 9])), 1)()  # what TensorFlow allocates once
        for name, optimizer in (("row-wise", make(True)), ("lazy", make(False))):
            before = peak_megabytes(restart=True)
            steps[name] = make_step(optimizer, table, args.ids)
            for _ in range(3):
                steps[name]()
            with tempfile.TemporaryDirectory() as folder:
                tf.train.Checkpoint(optimizer=optimizer).write(f"{folder}/state")
            state = re.findall(r"([\d,]+) bytes of state", optimizer.summary(str))[0]
            cells[name] = int(state.replace(",", "")) / 1e6, peak_megabytes() - before
        times = [{name: step() for name, step in steps.items()} for _ in range(args.rounds)]

    print(f"{args.optimizer}, {args.state_dtype}, {args.rows:,} x {args.width}, {args.ids:,} ids")
    print("| state | MB | MB more at the peak of build, steps and save | ms | time / lazy's |")
    print("|---|---|---|---|---|")
    for name, (state, peak) in cells.items():
        seconds = statistics.median(each[name] for each in times)
        ratio = statistics.median(each[name] / each["lazy"] for each in times)
        print(f"| {name} | {state:.0f} | {peak:.0f} | {seconds * 1e3:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
