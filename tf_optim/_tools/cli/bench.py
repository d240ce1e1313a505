"""Times the optimizer step beside its peers, on the CPU."""

import argparse
import dataclasses
import json
import pathlib

from tf_optim._base import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", help="the suites to run; all of them by default")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the workloads' sizes")
    parser.add_argument("--json", type=pathlib.Path, help="also writes the results to this file")
    parser.add_argument("--plot", type=pathlib.Path, help="also draws them to this image")


def run(args: argparse.Namespace) -> int:
    import tensorflow as tf

    import tf_optim
    from tf_optim._tools.bench import contenders, report, suites, timing

    names = [checks.choice("suites", name, suites.SUITES) for name in args.suites or suites.SUITES]
    rounds = checks.integer("--rounds", args.rounds, at_least=1)
    scale = checks.number("--scale", args.scale, above=0)
    for path in (args.json, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"Cannot write a file at '{path}'.")

    results = []
    with tf.device("/CPU:0"):
        probe = tf_optim.Adam()
        probe.build([tf.Variable(0.0)])  # until then, it would assume a GPU if there is one
        backend = probe.active_backend
        print(f"TensorFlow {tf.__version__}, {backend} backend, {contenders.THREADS} threads")
        for name in names:
            results.append(timing.run(suites.SUITES[name], rounds, scale))
            print(f"\n[{name}] {report.as_text(results[-1])}", flush=True)
    if args.json:
        by_name = dict(zip(names, map(dataclasses.asdict, results), strict=True))
        args.json.write_text(json.dumps(by_name, indent=2) + "\n")
    if args.plot:
        report.plot(results, args.plot)
    return 0
