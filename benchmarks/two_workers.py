"""Measures what two workers on 127.0.0.1 exchange, with and without `accumulate_locally`.

Each applies fixed gradients of MiniLM's shapes with AdamW, global clipping and accumulation. The
bytes are those that Linux counts on the first worker's own TCP connections.

    python benchmarks/two_workers.py
"""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import socket
import stat
import statistics
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tf_optim
from tf_optim._tools.bench import workloads

BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info
WAYS = {"every micro-step": False, "accumulate_locally": True}


def bytes_received() -> int:
    """On 127.0.0.1, by symmetry, that is also what this worker has sent."""
    total = 0
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it has been closed since, or is not TCP
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.fromfd(number, socket.AF_INET, 0) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
                total += BYTES_RECEIVED.unpack(info)[0]
    return total


def make_update(strategy: Any, args: argparse.Namespace, locally: bool) -> Callable[[], None]:
    workload = workloads.minilm(args.scale)
    gradients = [tf.constant(gradient) for gradient in workload.gradients()]
    with strategy.scope():
        variables = [tf.Variable(weights) for weights in workload.weights()]
        optimizer = tf_optim.AdamW(
            global_clipnorm=1.0,
            gradient_accumulation_steps=args.micro_steps,
            accumulate_locally=locally,
            backend="native",
        )

    @tf.function(autograph=False)
    def step() -> None:
        strategy.run(lambda: optimizer.apply_gradients(zip(gradients, variables, strict=True)))

    def update() -> None:
        for _ in range(args.micro_steps):
            step()

    return update


def work(addresses: list[str], index: int, args: argparse.Namespace) -> dict[str, list[Any]]:
    """Each way's bytes and seconds for each update. The ways take turns."""
    task = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    os.environ.update(TF_CONFIG=json.dumps(task), CUDA_VISIBLE_DEVICES="")
    os.environ.update(no_grpc_proxy="127.0.0.1")
    patience = tf.distribute.experimental.CommunicationOptions(timeout_seconds=300)
    strategy = tf_optim.distribute.MultiWorkerMirroredStrategy(communication_options=patience)
    updates = {name: make_update(strategy, args, locally) for name, locally in WAYS.items()}
    found: dict[str, list[Any]] = {name: [] for name in WAYS}
    for _ in range(1 + args.rounds):
        for name, update in updates.items():
            before, start = bytes_received(), time.perf_counter()
            update()
            seconds = time.perf_counter() - start
            found[name].append((bytes_received() - before, seconds))
    return {name: rounds[1:] for name, rounds in found.items()}  # the first one traces


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--micro-steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7, help="updates to take the median of")
    parser.add_argument("--scale", type=float, default=1.0, help="of the model")
    args = parser.parse_args(argv)
    if min(args.micro_steps, args.rounds) < 1 or not args.scale > 0:
        parser.error("--micro-steps, --rounds and --scale must be above 0")

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (a, b)]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, spawn) as pool:
        found, _ = pool.map(work, [addresses] * 2, range(2), [args] * 2)

    size = workloads.minilm(args.scale).parameters
    print(f"{size:,} parameters, {args.micro_steps} micro-steps, 2 workers")
    print("| exchange | MB to each worker per update | ms per update |\n|---|---|---|")
    medians = {n: [*map(statistics.median, zip(*rows, strict=True))] for n, rows in found.items()}
    for name, (count, seconds) in medians.items():
        print(f"| {name} | {count / 1e6:.1f} | {seconds * 1e3:.0f} |")
    fewer, faster = (a / b for a, b in zip(*medians.values(), strict=True))
    print(f"| ratio | {fewer:.2f} | {faster:.2f} |")


if __name__ == "__main__":
    main()
