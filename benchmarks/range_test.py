"""Compares training at the range test's suggestion with the best of a sweep of learning rates.

python benchmarks/range_test.py --seeds 5 --plots build/range_test
"""

import argparse
import json
import pathlib
from typing import Any

import keras
import numpy as np
import problems

import tf_optim

SWEEP = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def held_out_loss(problem: problems.Problem, model: Any, learning_rate: float, steps: int) -> float:
    """Trains at a constant learning rate, and puts the first weights back."""
    first = model.get_weights()
    model.optimizer.reset_state()
    model.optimizer.learning_rate = learning_rate
    model.fit(problem.batches(steps, seed=0), shuffle=False, verbose=0)
    loss = model.evaluate(*problem.held_out, batch_size=256, verbose=0)
    model.set_weights(first)
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=list(problems.SMALL), choices=problems.SMALL)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200, help="of each training run")
    parser.add_argument("--plots", type=pathlib.Path, help="a folder for the curves")
    args = parser.parse_args()
    print("model        seed  suggestion  its loss  best rate  its loss  untrained")
    for name in args.models:
        problem, swept = problems.SMALL[name](), {}
        for seed in range(args.seeds):
            keras.utils.set_random_seed(seed)
            model = problem.build(seed)
            model.compile(tf_optim.AdamW(), problem.loss)
            untrained = model.evaluate(*problem.held_out, batch_size=256, verbose=0)
            found = tf_optim.find_learning_rate(model, problem.batches(100, seed), verbose=False)
            if args.plots:
                args.plots.mkdir(parents=True, exist_ok=True)
                found.plot(args.plots / f"{name}_{seed}.png")
                (args.plots / f"{name}_{seed}.json").write_text(json.dumps(vars(found)))
            # The first seed's sweep finds the best learning rate, and the others train at that.
            swept = swept or {
                rate: held_out_loss(problem, model, rate, args.steps) for rate in SWEEP
            }
            best = min(swept, key=lambda rate: np.nan_to_num(swept[rate], nan=np.inf))
            least = held_out_loss(problem, model, best, args.steps) if seed else swept[best]
            rate = found.suggestion or np.nan
            loss = held_out_loss(problem, model, rate, args.steps) if found.suggestion else np.nan
            figures = f"{rate:10.2g} {loss:9.3f} {best:10.2g} {least:9.3f} {untrained:10.3f}"
            print(f"{name:12} {seed:4}  {figures}", flush=True)
        print(f"{name}, the sweep:", {rate: round(loss, 3) for rate, loss in swept.items()})


if __name__ == "__main__":
    main()
