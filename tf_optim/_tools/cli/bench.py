"""Times the optimizer step beside its peers, on the CPU."""

import argparse
import dataclasses
import json
import pathlib
from typing import Any

from tf_optim._base import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", help="the suites to run; all but `wide` by default")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the workloads' sizes")
    parser.add_argument("--only", default="", help="`wide` runs the cases that match this pattern")
    parser.add_argument(
        "--every",
        action="store_true",
        help="`wide` runs a case for every Keras family, eager, traced and compiled",
    )
    parser.add_argument("--json", type=pathlib.Path, help="also writes the results to this file")
    parser.add_argument("--plot", type=pathlib.Path, help="also draws them to this image")


def run(args: argparse.Namespace) -> int:
    import tensorflow as tf

    import tf_optim
    from tf_optim._tools.bench import contenders, fits, report, suites, timing, wide

    known = suites.SUITES | {"fit": fits.SUITE}
    asked = [checks.choice("suites", name, [*known, "wide"]) for name in args.suites or known]
    names, pattern = [name for name in asked if name in known], checks.regex("--only", args.only)
    if "wide" not in asked and (args.only or args.every):
        raise ValueError("--only and --every are for the `wide` suite.")
    if "wide" in asked and not any(wide.combinations(args.every, pattern)):
        raise ValueError(f"--only '{pattern}' matches none of: {', '.join(wide.CASES)}.")
    if args.plot and not names:
        raise ValueError("--plot does not draw the `wide` suite.")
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
            results.append(timing.run(known[name], rounds, scale))
            print(f"\n[{name}] {report.as_text(results[-1])}", flush=True)
        by_name: dict[str, Any] = dict(zip(names, map(dataclasses.asdict, results), strict=True))
        if "wide" in asked:
            rows = list(wide.run(rounds, scale, args.every, pattern))
            by_name["wide"] = list(map(dataclasses.asdict, rows))
            print(f"\n[wide] {wide.as_text(rows)}")
    if args.json:
        args.json.write_text(json.dumps(by_name, indent=2) + "\n")
    if args.plot:
        report.plot(results, args.plot)
    return 0
