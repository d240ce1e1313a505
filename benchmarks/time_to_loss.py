"""Steps and seconds that each optimizer needs to reach stock AdamW's loss on the demo model.

Every contender gets the same decay, clip and warm-up, and the same search for its rate. A falling
rate only pays at the end of its run, so the steps are found from whole runs of several lengths.
Nothing but the seconds per step is timed, and that in turns, after the training.

    python benchmarks/time_to_loss.py
    python benchmarks/time_to_loss.py --runs runs.json   # keeps the losses, and reuses those there
"""

import argparse
import json
import math
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim import keras3
from tf_optim._tools import figures
from tf_optim._tools.demo import data, output
from tf_optim._tools.demo.model import build_model

FIRST_RATE, MAX_DOUBLINGS = 4e-3, 4  # where the search for a rate starts, and how far it goes
LENGTHS = [2 ** (k / 2) for k in range(-4, 3)]  # of runs, as shares of stock AdamW's
FINAL_SHARE = 0.05  # of the peak, at the end of the cosine
_ADAMW = {"weight_decay": 0.1, "global_clipnorm": 1.0, "beta_2": 0.99}
_MUON = {
    **{"weight_decay": 0.1, "adam_weight_decay": 0.1, "global_clipnorm": 1.0},
    **{"adam_beta_2": 0.99, "exclude_layers": ["head"]},
}
REFERENCE, SCHEDULE_FREE = "Keras AdamW", "tf_optim ScheduleFreeAdamW"
CONTENDERS: dict[str, Callable[[], Any]] = {
    REFERENCE: lambda: keras.optimizers.AdamW(**_ADAMW),
    "Keras Muon": lambda: keras.optimizers.Muon(**_MUON),
    "tf_optim AdamW": lambda: keras3.AdamW(**_ADAMW, backend="native"),
    "tf_optim Muon": lambda: keras3.Muon(**_MUON, backend="native"),
    SCHEDULE_FREE: lambda: keras3.ScheduleFreeAdamW(**_ADAMW, backend="native"),
}


class Trainer:
    """One contender's model and traced step, which all its runs share."""

    def __init__(self, name: str, corpus: data.Corpus, warmup: int) -> None:
        self.name, self.corpus, self.warmup = name, corpus, warmup
        self.model, self.optimizer = build_model(), CONTENDERS[name]()
        self.optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        self.optimizer.build(self.model.trainable_variables)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.loss = tf.function(lambda x, y: loss(y, self.model(x)), autograph=False)
        self.step = tf.function(self._step, autograph=False)

    def _step(self, inputs: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor) -> None:
        variables = self.model.trainable_variables
        with tf.GradientTape() as tape:
            loss = self.loss.python_function(inputs, targets)
        self.optimizer.learning_rate = rate
        self.optimizer.apply(tape.gradient(loss, variables), variables)

    def share_of_rate(self, t: int, steps: int) -> float:
        if t <= self.warmup or self.name == SCHEDULE_FREE:
            return min(t / self.warmup, 1.0)
        cosine = (1 + math.cos(math.pi * (t - self.warmup) / (steps - self.warmup))) / 2
        return FINAL_SHARE + (1 - FINAL_SHARE) * cosine

    def final_loss(self, rate: float, steps: int, seed: int) -> float:
        self.model.set_weights(build_model(seed).get_weights())
        for variable in self.optimizer.variables:
            variable.assign(tf.zeros_like(variable))
        for t, batch in enumerate(self.corpus.training_batches(steps, seed), 1):
            self.step(*batch, tf.constant(rate * self.share_of_rate(t, steps)))
        if self.name == SCHEDULE_FREE:
            self.optimizer.finalize_variable_values(self.model.trainable_variables)
        loss = float(self.loss(*self.corpus.held_out_batch()))
        return loss if math.isfinite(loss) else math.inf


class Runs:
    """Held-out losses at the ends of runs, each of which is made once."""

    def __init__(self, steps: int, file: pathlib.Path | None) -> None:
        corpus, self.file = data.load_corpus(), file
        self.trainers = {name: Trainer(name, corpus, max(steps // 10, 1)) for name in CONTENDERS}
        self.losses: dict[str, float] = (
            json.loads(file.read_text()) if file and file.exists() else {}
        )

    def loss(self, name: str, rate: float, steps: int, seed: int) -> float:
        trainer = self.trainers[name]
        key = f"{name}, rate {rate:g}, {steps} steps, warm-up {trainer.warmup}, seed {seed}"
        if key not in self.losses:
            self.losses[key] = trainer.final_loss(rate, steps, seed)
            print(f"{key}: {self.losses[key]:.4f}", flush=True)
            if self.file:
                self.file.write_text(json.dumps(self.losses, indent=1) + "\n")
        return self.losses[key]


class Result(NamedTuple):
    rate: float
    curves: list[dict[int, float]]  # for each seed, the final loss of each length of run
    steps: list[float]  # for each seed; NaN if the lengths did not enclose the target


def tuned_rate(loss: Callable[[float], float]) -> float:
    """Doubles or halves the rate until both its neighbours are worse."""
    rate = FIRST_RATE
    for _ in range(MAX_DOUBLINGS):
        best = min((rate, rate / 2, rate * 2), key=loss)
        if best == rate:
            break
        rate = best
    return rate


def steps_to_reach(
    loss: Callable[[int], float], target: float, lengths: Sequence[int], first: int
) -> tuple[dict[int, float], float]:
    """Walks from `lengths[first]` to two that enclose the target, and interpolates in the log."""
    curve = {lengths[first]: loss(lengths[first])}
    reached = curve[lengths[first]] <= target
    before, way = lengths[first], lengths[:first][::-1] if reached else lengths[first + 1 :]
    if curve[before] == target:
        return curve, before
    for length in way:
        curve[length] = loss(length)
        if (curve[length] <= target) != reached:
            share = (target - curve[before]) / (curve[length] - curve[before])
            return curve, before * (length / before) ** share
        before = length
    return curve, math.nan


def measure(runs: Runs, steps: int, seeds: int) -> dict[str, Result]:
    """Each rate is tuned on the first seed, in runs as long as stock AdamW's."""
    lengths, results = sorted({max(round(steps * share), 1) for share in LENGTHS}), {}
    targets: list[float] = []
    for name in CONTENDERS:
        rate = tuned_rate(lambda rate, name=name: runs.loss(name, rate, steps, 0))
        targets = targets or [runs.loss(name, rate, steps, seed) for seed in range(seeds)]
        results[name] = result = Result(rate, [], [])
        first = lengths.index(steps)
        for seed, target in enumerate(targets):

            def loss(length: int, name: str = name, rate: float = rate, seed: int = seed) -> float:
                return runs.loss(name, rate, length, seed)

            curve, needed = steps_to_reach(loss, target, lengths, first)
            result.curves.append(curve)
            result.steps.append(needed)
            first = lengths.index(list(curve)[-1])
    return results


def seconds_per_step(runs: Runs, rounds: int) -> dict[str, float]:
    """The median of whole training steps, which the contenders take in turns."""
    corpus = runs.trainers[REFERENCE].corpus
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for batch in list(corpus.training_batches(rounds + 1, 0)):
        for name, trainer in runs.trainers.items():
            start = time.perf_counter()
            trainer.step(*batch, tf.constant(1e-4))
            trainer.optimizer.iterations.numpy()
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(each[1:])) for name, each in times.items()}


def table(results: dict[str, Result], pace: dict[str, float]) -> str:
    reference = np.mean(results[REFERENCE].steps)
    rows = [["optimizer", "rate", "steps, by seed", "mean", "times fewer", "seconds", "times less"]]
    rows.append(["---"] * len(rows[0]))
    for name, (rate, _, steps) in results.items():
        mean = np.mean(steps)
        seconds = mean * pace[name]
        cells = [name, f"{rate:g}", ", ".join(f"{each:.0f}" for each in steps), f"{mean:.0f}"]
        cells += [f"{reference / mean:.2f}", f"{seconds:.1f}"]
        rows.append([*cells, f"{reference * pace[REFERENCE] / seconds:.2f}"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(figure: Any, results: dict[str, Result], pace: dict[str, float]) -> None:
    targets = [min(curve.values()) for curve in results[REFERENCE].curves]
    panels = figure.subplots(1, 2, sharey=True)
    for k, (name, result) in enumerate(results.items()):
        for seed, curve in enumerate(result.curves):
            lengths = np.array(sorted(curve))
            excess = [curve[length] - targets[seed] for length in lengths]
            style = {"color": f"C{k}", "marker": ".", "label": None if seed else name}
            for axes, scale in zip(panels, (1, pace[name]), strict=True):
                axes.plot(lengths * scale, excess, **style)
    for axes, unit in zip(panels, ("steps", "seconds"), strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel=f"{unit} in the run")
    panels[0].set(ylabel=f"final held-out loss, less {REFERENCE}'s")
    panels[0].legend(title="a line for each seed", fontsize="small")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="of stock AdamW's run")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    parser.add_argument("--rounds", type=int, default=40, help="timed steps of each contender")
    parser.add_argument("--runs", type=pathlib.Path, help="a file that keeps finished runs")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("demo_output"))
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds, args.rounds) < 1:
        parser.error("--steps, --seeds and --rounds must be at least 1")
    figure = figures.new(9, 3.8)
    output.prepare(args.output)

    runs = Runs(args.steps, args.runs)
    results = measure(runs, args.steps, args.seeds)
    pace = seconds_per_step(runs, args.rounds)
    print(f"\n{table(results, pace)}")
    draw(figure, results, pace)

    def write(folder: pathlib.Path) -> None:
        figure.savefig(folder / "time_to_loss.png")
        (folder / "time_to_loss.md").write_text(table(results, pace))
        (folder / "runs.json").write_text(json.dumps(runs.losses, indent=1) + "\n")

    print(f"Wrote {output.write_run(args.output, write)}")


if __name__ == "__main__":
    main()
