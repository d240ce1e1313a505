"""Trains the demo transformer with float32, bfloat16 and int8 state, over several seeds.

A seed fixes the first weights and the batches, so runs with the same seed differ only in the state
format. Nothing is timed, and other load on the machine does not change the results.

    python benchmarks/state_quality.py
    python benchmarks/state_quality.py --steps 20 --seeds 1   # a quick look
"""

import argparse
import dataclasses
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_optim._tools import figures
from tf_optim._tools.demo import DEFAULT_STEPS, data, output, plots, training
from tf_optim._tools.demo.model import build_model

FORMATS = ("float32", "bfloat16", "int8")
Results = dict[str, list[training.Curves]]  # by format, then by seed


def measure(steps: int, seeds: int, backend: str) -> Results:
    corpus = data.load_corpus()
    results: Results = {name: [] for name in FORMATS}
    for seed in range(seeds):
        for name in FORMATS:
            optimizer = training.default_optimizer(
                steps, state_dtype=name, seed=seed, backend=backend
            )
            model = build_model(seed)
            curves = training.train(model, optimizer, corpus, steps, seed, progress=False)
            results[name].append(curves)
            print(f"seed {seed}, {name}: {curves.held_out[-1]:.4f}", flush=True)
    return results


def table(results: Results) -> str:
    """The final held-out losses, in Markdown. The spread is the largest less the smallest."""
    final = {name: np.array([c.held_out[-1] for c in runs]) for name, runs in results.items()}
    seeds = [f"seed {seed}" for seed in range(len(final["float32"]))]
    rows = [["state", *seeds, "mean", "spread", "mean less float32's"]]
    rows.append(["---"] * len(rows[0]))
    for name, losses in final.items():
        cells = [f"{value:.4f}" for value in (*losses, losses.mean(), np.ptp(losses))]
        rows.append([name, *cells, f"{losses.mean() - final['float32'].mean():+.4f}"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(figure: Any, results: Results) -> None:
    whole, difference = figure.subplots(1, 2)
    reference = np.mean([curves.held_out for curves in results["float32"]], 0)
    for name, runs in results.items():
        steps, losses = runs[0].steps, np.array([curves.held_out for curves in runs])
        for axes, values in ((whole, losses), (difference, losses - reference)):
            axes.plot(steps, values.mean(0), marker=".", label=name)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.15)
    whole.set(xlabel="step", ylabel=f"held-out {plots.LOSS_LABEL}")
    difference.set(xlabel="step", ylabel="less float32's mean")
    whole.legend(title="mean and range of the seeds")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS)
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    parser.add_argument("--backend", choices=["native", "portable"], default="native")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("demo_output"))
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    figure = figures.new(9, 3.8)
    output.prepare(args.output)

    results = measure(args.steps, args.seeds, args.backend)
    print(f"\n{table(results)}")
    draw(figure, results)

    def write(folder: pathlib.Path) -> None:
        figure.savefig(folder / "state_quality.png")
        (folder / "state_quality.md").write_text(table(results))
        (folder / "curves.json").write_text(json.dumps(results, default=dataclasses.asdict) + "\n")

    print(f"Wrote {output.write_run(args.output, write)}")


if __name__ == "__main__":
    main()
