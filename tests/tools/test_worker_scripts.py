"""Short runs of the example and the benchmark that start two workers."""

import contextlib
import os
import pathlib
import re
import signal
import subprocess
import sys

import pytest

import tf_optim
from tests.distribute.cluster import TIMEOUT
from tests.harness import needs_keras3

ROOT = pathlib.Path(__file__).parents[2]


def output_of(script, *words):
    """Of a program that starts workers. None outlives it."""
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(tf_optim.__file__).parents[1])}
    launcher = subprocess.Popen(
        [sys.executable, ROOT / script, *map(str, words)],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = launcher.communicate(timeout=TIMEOUT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)  # the launcher's own group, with its workers
    assert launcher.returncode == 0
    return output


def test_the_benchmark_counts_one_exchange_for_each_update():
    flags = "--scale", 0.01, "--rounds", 1, "--micro-steps", 3
    output = output_of("benchmarks/two_workers.py", *flags)
    megabytes = 4e-6 * int(re.search(r"([\d,]+) parameters", output)[1].replace(",", ""))
    found = [float(x) for x in re.findall(r"^\| [a-z_ -]+ \| ([\d.]+) \|", output, re.MULTILINE)]
    assert found == pytest.approx([3 * megabytes, megabytes, 3], rel=0.02)


@needs_keras3
def test_the_multi_worker_example_learns_and_saves(tmp_path):
    output = output_of("examples/multi_worker.py", "--checkpoints", tmp_path, "--epochs", 3)
    assert "106 updates on 2 replicas" in output
    loss = re.search(r"held-out loss of the average ([\d.]+)", output)[1]
    assert float(loss) < 0.1  # predicting the mean gives 1.36
    assert os.listdir(tmp_path) == ["best.keras"]
