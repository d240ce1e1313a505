"""Prunes the demo transformer, and plots held-out loss against sparsity beside a block mask.

The model first trains dense. Each sparsity then starts from those weights and trains on, with the
pruning spread over the first half of its steps.

    python examples/prune_demo.py
    python examples/prune_demo.py --steps 20 --prune-steps 10 --sparsities 0.5   # a quick look
"""

import argparse
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import tf_optim
from tf_optim import demo

BLOCK = (16, 16)
PRUNED = r"^block_\d+/.*/kernel$"  # the attention and MLP kernels, but not the embeddings or head


class Result(NamedTuple):
    zeros: float  # the share of the pruned kernels' elements that is exactly 0
    loss: float
    mask: np.ndarray  # the gate of block_0/mlp/expand/kernel


def prune(model: Any, corpus: demo.Corpus, sparsity: float, steps: int, seed: int) -> Result:
    optimizer = demo.default_optimizer(steps, [tf_optim.Group(PRUNED, gate_block=BLOCK)])
    pruning = tf_optim.sparsity.Pruning(sparsity, end=steps // 2, frequency=10, norm="l2")
    curves = demo.train(model, optimizer, corpus, steps, seed, callbacks=[pruning])

    blocks = [layer for layer in model.layers if layer.name.startswith("block_")]
    kernels = [w.numpy() for block in blocks for w in block.weights if len(w.shape) == 2]
    zeros = np.concatenate([kernel.ravel() == 0 for kernel in kernels]).mean()
    return Result(zeros, curves.held_out[-1], optimizer.gate(blocks[0].mlp.expand.kernel).numpy())


def draw(figure: Any, results: Sequence[Result]) -> None:
    curve, mask = figure.subplots(2, height_ratios=[2, 1])
    curve.plot([100 * r.zeros for r in results], [r.loss for r in results], marker="o")
    curve.set(xlabel="zeros in the pruned kernels (%)", ylabel="held-out loss (nats per byte)")
    curve.grid(alpha=0.3)
    shown = results[len(results) // 2]
    mask.imshow(shown.mask, cmap="Blues", vmin=0, vmax=1)
    mask.set_title(f"block_0/mlp/expand/kernel at {shown.zeros:.0%}: open blocks are dark", size=10)
    mask.set(xlabel="output block", ylabel="input block")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="of dense training")
    parser.add_argument("--prune-steps", type=int, default=200, help="for each sparsity")
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0, 0.5, 0.75, 0.875, 0.95])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("demo_output"))
    args = parser.parse_args(argv)
    if min(args.steps, args.prune_steps) < 1 or args.seed < 0:
        parser.error("--steps and --prune-steps must be at least 1, and --seed at least 0")
    if not all(0 <= sparsity <= 1 for sparsity in args.sparsities):
        parser.error("--sparsities must be from 0 to 1")
    figure = Figure((6.4, 5.4), layout="constrained")
    demo.prepare_output(args.output)

    corpus, model = demo.load_corpus(), demo.build_model(args.seed)
    demo.train(model, demo.default_optimizer(args.steps), corpus, args.steps, args.seed)
    dense_weights, results = model.get_weights(), []
    for sparsity in sorted(args.sparsities):
        model.set_weights(dense_weights)
        results.append(prune(model, corpus, sparsity, args.prune_steps, args.seed + 1))

    for result in results:
        print(f"{result.zeros:6.1%} zeros: held-out loss {result.loss:.3f}")
    draw(figure, results)
    folder = demo.write_run(args.output, lambda folder: figure.savefig(folder / "pruning.png"))
    print(f"Wrote {folder / 'pruning.png'}")


if __name__ == "__main__":
    main()
