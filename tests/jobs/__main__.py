"""python -m tests.jobs START STOP: runs the jobs of these seeds, and prints each failure shrunk."""

import sys

import tensorflow as tf

from tests.jobs import generator, runner


def main(start, stop):
    strategy, failures = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"]), 0
    for seed in range(start, stop):
        report = runner.failure_of(generator.draw(seed), strategy)
        failures += report is not None
        print(f"seed {seed}: {report or 'ok'}", flush=True)
    print(f"{failures} of {stop - start} jobs failed")
    return failures > 0


sys.exit(main(*map(int, sys.argv[1:])))
