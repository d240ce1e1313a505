"""Counts the small ops around the fused ones in a traced step. On a GPU each is a launch.

It takes the graph that TensorFlow runs on the CPU, after Grappler, and uses only public classes.
So it also counts for another release, if that comes first on PYTHONPATH.
"""

import argparse
import collections
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_optim_kernels
from tensorflow.python.eager import context

import tf_optim

FUSED = {"TfOptimMeasure", "TfOptimApply"}
# These only pass on a buffer, or work on the host.
FREE = {
    *("Const", "Identity", "IdentityN", "NoOp", "_Arg", "_Retval", "Reshape", "ExpandDims"),
    *("Squeeze", "Shape", "ReadVariableOp", "_ReadVariablesOp", "AssignVariableOp"),
}
CASES: dict[str, Callable[[Any], Any]] = {
    "AdamW": lambda front: front.AdamW(backend="native"),
    "AdamW with clipping, average and loss scale": lambda front: front.LossScaleOptimizer(
        front.AdamW(global_clipnorm=1.0, use_ema=True, backend="native")
    ),
    "YellowFin": lambda front: front.YellowFin(backend="native"),
}


def optimised_graph(optimizer: Any) -> list[tf.compat.v1.NodeDef]:
    variables = [tf.Variable(tf.ones(shape)) for shape in [(64, 32), (32,), (32, 4), (4,)]]
    gradients = [tf.ones_like(variable) for variable in variables]
    optimizer.build(variables)

    @tf.function(autograph=False)
    def step(gradients: list[tf.Tensor]) -> None:
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    concrete = step.get_concrete_function(gradients)
    with context.collect_graphs(optimized=True) as graphs:
        concrete(gradients)
    (graph,) = graphs
    return list(graph.node)


def launches(nodes: list[tf.compat.v1.NodeDef]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for node in nodes:
        if node.op == "TfOptimScalars":
            lines = len(node.attr["program"].s.splitlines())
            counts[node.op] += math.ceil(lines / tf_optim_kernels.instructions_per_launch)
        elif node.op not in FUSED | FREE:
            counts[node.op] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--front_end", choices=["keras3", "legacy"], default="keras3")
    front = getattr(tf_optim, parser.parse_args().front_end)
    for name, make in CASES.items():
        with tf.device("/CPU:0"):
            counts = launches(optimised_graph(make(front)))
        print(
            f"{name}: {counts.total()}", *(f"{n} {op}" for op, n in counts.most_common()), sep=", "
        )


if __name__ == "__main__":
    main()
