"""Held-out loss and peak memory of training in 6 bytes per parameter, beside float32.

Each row has a process of its own. Every loss is that of the trained weights in a float32 model.
distilgpt2 needs the packages that examples/finetune_distilgpt2.py names.

    python benchmarks/six_bytes.py cnn transformer distilgpt2
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import problems
import tensorflow as tf

import tf_optim


class Recipe(NamedTuple):
    policy: str
    state_dtype: str | None  # None is Keras's AdamW
    batch_norm_policy: str | None = None


RECIPES = {
    "float32": Recipe("float32", "float32"),
    "6 bytes": Recipe("bfloat16", "int8", "mixed_bfloat16"),
    "6 bytes, batch norm too": Recipe("bfloat16", "int8"),
    "Keras, mixed_bfloat16": Recipe("mixed_bfloat16", None),
}
# The peak learning rate, and the steps.
RUNS = {"cnn": (0.016, 600), "transformer": (2e-3, 300), "distilgpt2": (1e-5, 40)}


def problem_of(name: str, recipe: Recipe) -> problems.Problem:
    keras.config.set_dtype_policy(recipe.policy)
    return problems.cnn(recipe.batch_norm_policy) if name == "cnn" else getattr(problems, name)()


def trained(name: str, recipe: Recipe, steps: int, seed: int) -> list[np.ndarray]:
    problem = problem_of(name, recipe)
    model, warmup = problem.build(seed), steps // 10
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, 0.05, warmup_target=RUNS[name][0], warmup_steps=warmup
    )
    settings: dict[str, Any] = {"weight_decay": 0.1, "global_clipnorm": 1.0, "beta_2": 0.99}
    if recipe.state_dtype is None:
        optimizer = keras.optimizers.AdamW(schedule, **settings)
    else:
        optimizer = tf_optim.AdamW(schedule, **settings, state_dtype=recipe.state_dtype, seed=seed)
    optimizer.exclude_from_weight_decay(var_names=["bias|gamma|beta"])
    model.compile(optimizer, problem.loss, jit_compile=False)
    model.fit(problem.batches(steps, seed), shuffle=False, verbose=0)
    return model.get_weights()


def row(name: str, label: str, steps: int, seeds: int) -> str:
    losses, peak = [], 0.0
    for seed in range(seeds):
        weights = trained(name, RECIPES[label], steps, seed)
        peak = peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        problem = problem_of(name, RECIPES["float32"])
        model, (x, y) = problem.build(seed), problem.held_out
        model.set_weights([each.astype("float32") for each in weights])
        losses.append(float(problem.loss(y, tf.function(model)(x))))
        keras.backend.clear_session()
    by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
    return f"| {name} | {label} | {by_seed} | {np.mean(losses):.3f} | {peak:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=RUNS)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[:2])
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    parser.add_argument("--steps", type=int, help="in place of each model's own")
    args = parser.parse_args()
    if args.seeds < 1 or (args.steps is not None and args.steps < 10):
        parser.error("--seeds must be at least 1, and --steps at least 10")
    print(
        "| model | recipe | held-out loss, by seed | mean | peak memory, MB |\n" + "|---" * 5 + "|"
    )
    spawn = multiprocessing.get_context("spawn")
    for name in args.models:
        for label in args.recipes:
            with ProcessPoolExecutor(1, spawn) as worker:
                job = worker.submit(row, name, label, args.steps or RUNS[name][1], args.seeds)
                print(job.result(), flush=True)


if __name__ == "__main__":
    main()
