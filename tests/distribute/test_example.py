import contextlib
import os
import pathlib
import re
import signal
import subprocess
import sys

import tf_optim
from tests.harness import needs_keras3
from tests.distribute.cluster import TIMEOUT

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "multi_worker.py"


@needs_keras3
def test_the_multi_worker_example_learns_and_saves(tmp_path):
    command = [sys.executable, EXAMPLE, "--checkpoints", tmp_path, "--epochs", "3"]
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(tf_optim.__file__).parents[1])}
    launcher = subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        output, _ = launcher.communicate(timeout=TIMEOUT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)  # the launcher's own group, with its workers
    assert launcher.returncode == 0
    assert "106 updates on 2 replicas" in output
    loss = re.search(r"held-out loss of the average ([\d.]+)", output)[1]
    assert float(loss) < 0.1  # predicting the mean gives 1.36
    assert os.listdir(tmp_path) == ["best.keras"]
