"""Trains a small byte-level transformer, plots its loss and exports a SavedModel."""

import argparse
import contextlib
import dataclasses
import io
import json
import pathlib
from typing import Any

import numpy as np

import tf_optim
from tf_optim._base import checks
from tf_optim._config import grouping
from tf_optim._keras import loss_scale
from tf_optim._tools import figures
from tf_optim._tools.demo import DEFAULT_STEPS, output

_OVERRIDES = ("seed", "state_dtype", "backend")  # flags that are also settings of the optimizer
_SPARSITY = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--text",
        type=pathlib.Path,
        metavar="FILE",
        help="what to train on; its last tenth is held out (default: Python's language reference)",
    )
    add("--steps", type=int, default=DEFAULT_STEPS, help="batches to train on (%(default)s)")
    add("--seed", type=int, help="of the weights, the batches and stochastic rounding (0)")
    add("--state-dtype", choices=grouping.STATE_DTYPES, help="format of the state (float32)")
    add("--backend", choices=checks.BACKENDS, help="what runs the step (auto)")
    add(
        "--config",
        type=pathlib.Path,
        metavar="FILE",
        help="an optimizer to use in place of AdamW; --seed, --state-dtype and --backend change it",
    )
    add(
        "--sparsity",
        type=float,
        metavar="SHARE",
        help=f"of the blocks to prune, if the config gives any variable a gate ({_SPARSITY})",
    )
    add(
        "--output",
        type=pathlib.Path,
        default=pathlib.Path("demo_output"),
        metavar="FOLDER",
        help="each run adds run_1, run_2 and so on to this folder (%(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    # These load Keras, which --help can do without.
    from tf_optim._tools.demo import data, plots, training
    from tf_optim._tools.demo.model import build_model

    steps = checks.integer("--steps", args.steps, at_least=1)
    corpus = data.load_corpus(args.text)
    figure = figures.new()
    optimizer = (
        tf_optim.load_config(args.config) if args.config else training.default_optimizer(steps)
    )
    for name in _OVERRIDES:
        if getattr(args, name) is not None:
            setattr(optimizer, name, getattr(args, name))
    model = build_model(optimizer.seed)
    try:
        optimizer.build(model.trainable_variables)
    except RuntimeError as error:  # the native backend was asked for, and is not there
        raise ValueError(str(error)) from error
    gates = _gates(optimizer)
    if args.sparsity is not None and not gates:
        raise ValueError("--sparsity needs a --config in which a group has `gate_block`.")
    callbacks = [_pruning(optimizer, steps, args.sparsity)] if gates else []
    output.prepare(args.output)

    sizes = f"{len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out"
    print(f"Text: {corpus.name}, {sizes}")
    summary = optimizer.summary(print_fn=lambda _: None, per_variable=True)
    print(f"{type(loss_scale.unwrapped(optimizer)).__name__}: {summary.splitlines()[-1]}")
    curves = training.train(model, optimizer, corpus, steps, optimizer.seed, callbacks=callbacks)

    def write(folder: pathlib.Path) -> None:
        _export(model, folder / "saved_model")
        plots.save_losses(figure, curves, folder / "loss.png")
        (folder / "losses.json").write_text(json.dumps(dataclasses.asdict(curves)) + "\n")
        (folder / "optimizer.txt").write_text(summary + "\n", encoding="utf-8")

    folder = output.write_run(args.output, write)
    print(f"Held-out loss: {curves.held_out[-1]:.3f} nats per byte")
    if gates:
        closed = np.concatenate([gate.numpy().ravel() == 0 for gate in gates])
        print(f"Sparsity: {closed.mean():.1%} of {closed.size:,} blocks are closed")
    print(f"Backend: {optimizer.active_backend}")
    print(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
    return 0


def _gates(optimizer: Any) -> list[Any]:
    var_states = loss_scale.unwrapped(optimizer)._get_state().var_states
    return [each.gate for each in var_states if each.gate is not None]


def _pruning(optimizer: Any, steps: int, sparsity: float | None) -> Any:
    """From a third of the run to two thirds, so that the remaining blocks have time to adapt."""
    share = _SPARSITY if sparsity is None else sparsity
    third = steps // (optimizer.gradient_accumulation_steps or 1) // 3
    return tf_optim.sparsity.Pruning(
        checks.number("--sparsity", share, at_least=0, at_most=1),
        begin=third,
        end=2 * third,
        frequency=max(third // 20, 1),
        norm="l2",
    )


def _export(model: Any, path: pathlib.Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every variable
        model.export(str(path))
