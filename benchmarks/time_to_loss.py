"""Steps and seconds that each optimizer needs to reach the held-out loss of a tuned Keras AdamW.

Every contender gets the same decay, clip and warm-up, and the same search for its learning rate and
momentum. A falling learning rate only pays at the end of its run, so the steps are found from whole
runs of several lengths. Nothing but the seconds per step is timed, and that in turns, afterwards.

    python benchmarks/time_to_loss.py
    python benchmarks/time_to_loss.py --models mlp --runs runs   # keeps the losses, and reuses them
"""

import argparse
import functools
import json
import math
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import problems
import tensorflow as tf

import tf_optim
from tf_optim import keras3
from tf_optim._tools import figures
from tf_optim._tools.demo import output

STEPS = {"transformer": 300, "mlp": 600, "cnn": 400}  # of Keras AdamW's run
RATES = [1e-3 * 2**k for k in range(-1, 9)]
MOMENTA = [0.2, 0.6, 0.8, 0.9, 0.95, 0.975]
LENGTHS = [2 ** (k / 2) for k in range(-5, 3)]  # of runs, as shares of Keras AdamW's
STEPS_PER_TURN = 10
FINAL_SHARE = 0.05  # of the peak, at the end of the cosine
_SHARED = {"weight_decay": 0.1, "global_clipnorm": 1.0}


def _adamw(make: Any, momentum: float) -> Any:
    return make(beta_1=momentum, beta_2=0.99, **_SHARED)


def _muon(make: Any, momentum: float, **more: Any) -> Any:
    adam = {"adam_weight_decay": 0.1, "adam_beta_2": 0.99}
    return make(momentum=momentum, exclude_layers=["head"], **adam, **_SHARED, **more)


REFERENCE, SCHEDULE_FREE = "Keras AdamW", "tf_optim ScheduleFreeAdamW"
WITH_EMA = "tf_optim Muon, EMA"
AVERAGED = SCHEDULE_FREE, WITH_EMA  # whose learning rate does not fall
CONTENDERS: dict[str, Callable[[float], Any]] = {
    REFERENCE: functools.partial(_adamw, keras.optimizers.AdamW),
    "Keras Muon": functools.partial(_muon, keras.optimizers.Muon),
    SCHEDULE_FREE: functools.partial(_adamw, keras3.ScheduleFreeAdamW),
    "tf_optim Muon": functools.partial(_muon, keras3.Muon),
    WITH_EMA: functools.partial(_muon, keras3.Muon, use_ema=True, ema_momentum=0.9),
}


class Setting(NamedTuple):
    rate: float
    momentum: float


class Trainer:
    """A model and a traced step, which all runs of one contender at one momentum share."""

    def __init__(self, problem: problems.Problem, name: str, momentum: float) -> None:
        self.problem, self.name = problem, name
        self.model, self.optimizer = problem.build(0), CONTENDERS[name](momentum)
        self.optimizer.exclude_from_weight_decay(var_names=["bias|gamma|beta"])
        self.optimizer.build(self.model.trainable_variables)
        self.predict = tf.function(self.model, autograph=False)
        self.step = tf.function(self._step, autograph=False)

    def _step(self, inputs: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor) -> None:
        variables = self.model.trainable_variables
        with tf.GradientTape() as tape:
            loss = self.problem.loss(targets, self.model(inputs, training=True))
        self.optimizer.learning_rate = rate
        self.optimizer.apply(tape.gradient(loss, variables), variables)

    def share_of_rate(self, t: int, steps: int) -> float:
        warmup = max(steps // 10, 1)
        if t <= warmup or self.name in AVERAGED:
            return min(t / warmup, 1.0)
        cosine = (1 + math.cos(math.pi * (t - warmup) / (steps - warmup))) / 2
        return FINAL_SHARE + (1 - FINAL_SHARE) * cosine

    def final_loss(self, rate: float, steps: int, seed: int) -> float:
        self.model.set_weights(self.problem.build(seed).get_weights())
        if isinstance(self.optimizer, keras3.Optimizer):
            self.optimizer.reset_state()
        else:
            self.optimizer.set_weights([np.zeros(v.shape) for v in self.optimizer.variables])
        batches = self.problem.draw(steps, seed)
        for t, batch in enumerate(batches, 1):
            self.step(*batch, tf.constant(rate * self.share_of_rate(t, steps)))
        if self.name in AVERAGED:
            self.optimizer.finalize_variable_values(self.model.trainable_variables)
            if self.model.non_trainable_variables:
                tf_optim.update_bn(self.model, np.concatenate([x for x, _ in batches[-20:]]))
        inputs, targets = self.problem.held_out
        loss = float(self.problem.loss(targets, self.predict(inputs)))
        return loss if math.isfinite(loss) else math.inf


class Runs:
    """One model's held-out losses at the ends of runs, each of which is made once."""

    def __init__(self, model: str, folder: pathlib.Path | None) -> None:
        self.problem, self.file = problems.SMALL[model](), folder and folder / f"{model}.json"
        self.trainer = functools.cache(functools.partial(Trainer, self.problem))
        self.losses: dict[str, float] = (
            json.loads(self.file.read_text()) if self.file and self.file.exists() else {}
        )

    def loss(self, name: str, setting: Setting, steps: int, seed: int) -> float:
        key = f"{name}, {setting}, {steps} steps, seed {seed}"
        if key not in self.losses:
            trainer = self.trainer(name, setting.momentum)
            self.losses[key] = trainer.final_loss(setting.rate, steps, seed)
            print(f"{key}: {self.losses[key]:.4f}", flush=True)
            if self.file:
                self.file.write_text(json.dumps(self.losses, indent=1) + "\n")
        return self.losses[key]


class Result(NamedTuple):
    setting: Setting
    curves: list[dict[int, float]]  # for each seed, the final loss of each length of run
    steps: list[float]  # for each seed; NaN if the lengths did not enclose the target


def tuned(loss: Callable[[Setting], float]) -> Setting:
    """Walks on the grid until the neighbours in both the learning rate and momentum are worse."""

    def at(place: tuple[int, int]) -> Setting:
        return Setting(RATES[place[0]], MOMENTA[place[1]])

    i, j = RATES.index(8e-3), MOMENTA.index(0.8)
    while True:
        near = (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)
        inside = (x for x in near if 0 <= x[0] < len(RATES) and 0 <= x[1] < len(MOMENTA))
        better = next((x for x in inside if loss(at(x)) < loss(at((i, j)))), None)
        if better is None:
            return at((i, j))
        i, j = better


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
    """Settings are tuned on the first seed: the reference's in whole runs, the others' in half."""
    lengths, results = sorted({max(round(steps * share), 1) for share in LENGTHS}), {}
    targets: list[float] = []
    for name in CONTENDERS:
        length = steps if name == REFERENCE else max(round(steps / 2), 1)
        setting = tuned(functools.partial(runs.loss, name, steps=length, seed=0))
        targets = targets or [runs.loss(name, setting, steps, seed) for seed in range(seeds)]
        results[name] = result = Result(setting, [], [])
        for seed, target in enumerate(targets):
            loss = functools.partial(runs.loss, name, setting, seed=seed)
            curve, needed = steps_to_reach(loss, target, lengths, lengths.index(length))
            result.curves.append(curve)
            result.steps.append(needed)
    return results


def seconds_per_step(runs: Runs, results: dict[str, Result], rounds: int) -> dict[str, float]:
    """The median over turns, in each of which a contender takes a few whole training steps."""
    times: dict[str, list[float]] = {name: [] for name in results}
    (first, *batches), rate = runs.problem.draw(STEPS_PER_TURN + 1, 0), tf.constant(1e-4)
    for _ in range(rounds):
        for name, result in results.items():
            step = runs.trainer(name, result.setting.momentum).step
            step(*first, rate)  # brings its arrays into the cache
            start = time.perf_counter()
            for batch in batches:
                step(*batch, rate)
            times[name].append((time.perf_counter() - start) / len(batches))
    return {name: float(np.median(each)) for name, each in times.items()}


def table(model: str, results: dict[str, Result], pace: dict[str, float]) -> str:
    reference = np.mean(results[REFERENCE].steps)
    rows = [[model, "learning rate", "momentum", "steps, by seed", "speedup in steps"]]
    rows[0] += ["ms per step", "speedup in time"]
    rows.append(["---"] * len(rows[0]))
    for name, (setting, _, steps) in results.items():
        fewer = reference / np.mean(steps)
        by_seed = ", ".join(f"{each:.0f}" for each in steps)
        cells = [name, f"{setting.rate:g}", f"{setting.momentum:g}", by_seed, f"{fewer:.2f}"]
        rows.append(
            [*cells, f"{pace[name] * 1e3:.1f}", f"{fewer * pace[REFERENCE] / pace[name]:.2f}"]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(axes: Any, model: str, results: dict[str, Result], pace: dict[str, float]) -> None:
    targets = [min(curve.values()) for curve in results[REFERENCE].curves]
    for k, (name, result) in enumerate(results.items()):
        for seed, curve in enumerate(result.curves):
            lengths = np.array(sorted(curve))
            excess = [curve[length] - targets[seed] for length in lengths]
            label = None if seed else name
            axes.plot(lengths * pace[name], excess, color=f"C{k}", marker=".", label=label)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(title=model, xlabel="seconds in the run")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--steps", type=int, help="of Keras AdamW's run, in place of each model's")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    parser.add_argument("--rounds", type=int, default=61, help="timed turns of each contender")
    parser.add_argument("--runs", type=pathlib.Path, help="a folder that keeps finished runs")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("demo_output"))
    args = parser.parse_args(argv)
    if min(1 if args.steps is None else args.steps, args.seeds, args.rounds) < 1:
        parser.error("--steps, --seeds and --rounds must be at least 1")
    figure, tables = figures.new(11, 4.2), []
    output.prepare(args.output)
    if args.runs:
        args.runs.mkdir(exist_ok=True)

    panels = figure.subplots(1, len(args.models), squeeze=False)[0]
    for model, axes in zip(args.models, panels, strict=True):
        runs = Runs(model, args.runs)
        results = measure(runs, args.steps or STEPS[model], args.seeds)
        pace = seconds_per_step(runs, results, args.rounds)
        tables.append(table(model, results, pace))
        print(f"\n{tables[-1]}")
        draw(axes, model, results, pace)
    panels[0].set(ylabel=f"final held-out loss, less {REFERENCE}'s")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)

    def write(folder: pathlib.Path) -> None:
        figure.savefig(folder / "time_to_loss.png")
        (folder / "time_to_loss.md").write_text("\n".join(tables))

    print(f"Wrote {output.write_run(args.output, write)}")


if __name__ == "__main__":
    main()
