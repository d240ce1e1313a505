"""Fine-tunes distilgpt2 with Keras's AdamW and with ours, and times the optimizer's share.

Each optimizer has a process of its own, so that its peak memory is its own, and the processes take
turns, one step each. Together they need 6 GB. examples/finetune_distilgpt2.py names the packages.

    python benchmarks/finetune.py
    python benchmarks/finetune.py --narrow --plot finetune.png
"""

import argparse
import contextlib
import functools
import multiprocessing
import pathlib
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 4, 64
RECIPE: dict[str, Any] = {"weight_decay": 0.01, "global_clipnorm": 1.0, "use_ema": True}
STOCK = "Keras AdamW"
PLAIN, NARROW = "tf_optim", "tf_optim, int8, bfloat16 EMA"
FORMATS: dict[str, dict[str, Any]] = {NARROW: {"state_dtype": "int8", "ema_dtype": "bfloat16"}}


class Step(NamedTuple):
    loss: float
    seconds: float
    optimizer_seconds: float
    peak_megabytes: float


class Trainer:
    """Its gradients and its update are two graphs, so that each can be timed."""

    def __init__(self, name: str) -> None:
        import keras
        import keras_hub
        import tensorflow as tf
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        import tf_optim

        keras.utils.set_random_seed(0)
        model = keras_hub.models.GPT2CausalLM.from_preset(f"hf://{MODEL}", preprocessor=None)
        weights = model.trainable_variables
        adamw = keras.optimizers.AdamW if name == STOCK else tf_optim.AdamW
        optimizer = adamw(1e-4, **RECIPE, **FORMATS.get(name, {}))
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        optimizer.build(weights)
        cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

        def differentiate(windows: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
            ids = windows[:, :-1]
            with tf.GradientTape() as tape:
                logits = model({"token_ids": ids, "padding_mask": tf.ones_like(ids)}, training=True)
                loss = cross_entropy(windows[:, 1:], logits)
            return loss, tape.gradient(loss, weights)

        def update(gradients: list[Any]) -> None:
            optimizer.apply_gradients(zip(gradients, weights, strict=True))

        self._differentiate, self._update = tf.function(differentiate), tf.function(update)
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokens = np.array(tokenizer.encode("\n".join(topics.values())).ids, np.int32)
        self._random = np.random.default_rng(0)

    def step(self) -> Step:
        starts = self._random.integers(len(self._tokens) - LENGTH, size=(BATCH_SIZE, 1))
        windows = self._tokens[starts + np.arange(LENGTH + 1)]
        start = time.perf_counter()
        loss, gradients = self._differentiate(windows)
        middle = time.perf_counter()
        self._update(gradients)
        end = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        return Step(float(loss), end - start, end - middle, peak)


trainer_of = functools.cache(Trainer)


def take_step(name: str) -> Step:
    return trainer_of(name).step()


def measure(ours: str, steps: int) -> dict[str, list[Step]]:
    runs: dict[str, list[Step]] = {STOCK: [], ours: []}
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in runs}
        for _ in range(steps):
            for name, worker in workers.items():
                runs[name].append(worker.submit(take_step, name).result())
    return runs


def table(runs: dict[str, list[Step]]) -> str:
    """Medians over the rounds, without the first, which traces."""
    lines = [
        "| optimizer | whole step, s | Keras's over it | optimizer, s | Keras's over it "
        "| its share | peak memory, MB | largest gap to Keras's loss |",
        "|---" * 8 + "|",
    ]
    stock_loss, stock_whole, stock_own, _ = np.transpose(runs[STOCK])
    for name, steps in runs.items():
        loss, whole, own, peak = np.transpose(steps)
        rounds = [whole, stock_whole / whole, own, stock_own / own, own / whole]
        medians = np.median(np.array(rounds)[:, 1:], axis=1)
        times = "{:.2f} | {:.2f} | {:.3f} | {:.1f} | {:.0%}".format(*medians)
        gap = np.abs(loss - stock_loss).max()
        lines.append(f"| {name} | {times} | {peak[-1]:,.0f} | {gap:.2g} |")
    return "\n".join(lines)


def plot(runs: dict[str, list[Step]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, steps), style in zip(runs.items(), ("-", "--"), strict=True):
        axes.plot(range(1, len(steps) + 1), [step.loss for step in steps], style, label=name)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="rounds, of one step each")
    parser.add_argument("--narrow", action="store_true", help="int8 state and a bfloat16 EMA")
    parser.add_argument("--plot", type=pathlib.Path, help="draws the losses to this image")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    if args.plot and (args.plot.is_dir() or not args.plot.parent.is_dir()):
        parser.error(f"cannot write a file at '{args.plot}'")
    runs = measure(NARROW if args.narrow else PLAIN, args.steps)
    print(table(runs))
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
