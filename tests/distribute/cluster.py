"""Runs functions as the tasks of a cluster, each in its own process on 127.0.0.1."""

import contextlib
import json
import multiprocessing
import os
import pickle
import socket
import time

from tf_optim._base import front_ends

TIMEOUT = 400  # seconds

# Each process is forked from one that has imported TensorFlow but run nothing, which spares every
# task the import.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras", front_ends.legacy_package()])


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]


def _run_task(config, stem, function, args):
    os.environ.update(TF_CONFIG=json.dumps(config), GRPC_FAIL_FAST="use_caller")
    os.environ.update(CUDA_VISIBLE_DEVICES="", no_grpc_proxy="127.0.0.1")
    with stem.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    stem.with_suffix(".result").write_bytes(pickle.dumps(function(*args)))


class Cluster(contextlib.AbstractContextManager):
    """Leaving it kills whatever it started."""

    def __init__(self, folder, **jobs):
        self._folder = folder
        folder.mkdir(exist_ok=True)
        addresses = iter(_free_addresses(sum(jobs.values())))
        self._spec = {job: [next(addresses) for _ in range(n)] for job, n in jobs.items()}
        self._deadline = time.monotonic() + TIMEOUT
        self.processes = {}

    def start(self, job, function, *args):
        for index in range(len(self._spec[job])):
            config = {"cluster": self._spec, "task": {"type": job, "index": index}}
            name = f"{job}{index}"
            task = config, self._folder / name, function, args
            self.processes[name] = _CONTEXT.Process(target=_run_task, args=task, daemon=True)
            self.processes[name].start()

    def wait_until(self, condition):
        """Fails with the logs as soon as a task fails or the time is up."""
        while not condition():
            failed = [name for name, process in self.processes.items() if process.exitcode]
            if failed or time.monotonic() > self._deadline:
                paths = [self._folder / f"{name}.log" for name in failed or self.processes]
                logs = "\n".join(f"--- {path}\n{path.read_text()[-6000:]}" for path in paths)
                raise AssertionError(f"{failed or 'The cluster'} did not finish.\n{logs}")
            time.sleep(0.1)

    def results(self, job):
        names = [f"{job}{index}" for index in range(len(self._spec[job]))]
        self.wait_until(lambda: all(self.processes[name].exitcode == 0 for name in names))
        return [pickle.loads((self._folder / f"{name}.result").read_bytes()) for name in names]

    def __exit__(self, *error):
        for process in self.processes.values():
            process.kill()
            process.join()
