"""MultiWorkerMirroredStrategy, with each worker in its own process."""

import itertools
import os
import pickle
import signal

import numpy as np
import pytest
import tensorflow as tf

from tests import training as models
from tests.distribute.cluster import Cluster
from tests.step import scenarios
from tests.step.scenarios import FRONT_ENDS, by_fit, by_loop, on_one_device

LOW_PRECISION = {"scaled": True, "width": 512, "state_dtype": "int8", "ema_dtype": "bfloat16"}
SAVED_AT = 3  # a micro-step after the first update


def overflow_on_the_last_worker(name, strategy):
    front_end, _ = scenarios.packages(name)
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0])
        optimizer = front_end.LossScaleOptimizer(front_end.SGD(0.1), initial_scale=8.0)
    gradient = tf.constant([1.0, np.inf if strategy.cluster_resolver.task_id else 1.0])

    def step():
        optimizer.apply_gradients([(gradient, weight)])

    tf.function(strategy.run, autograph=False)(step)
    scale = optimizer.dynamic_scale if name == "keras3" else optimizer.loss_scale
    return [*weight.numpy(), scale.numpy(), optimizer.skipped_steps.numpy()]


def train_until_killed(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    task = strategy.cluster_resolver.task_id
    results = {("legacy", "fit"): by_fit("legacy", strategy)}
    for name in FRONT_ENDS:
        results[name, "loop"] = by_loop(name, strategy)
        results[name, "overflow"] = overflow_on_the_last_worker(name, strategy)
        results[name, "unbroken"] = by_loop(name, strategy, **LOW_PRECISION)
        model, optimizer = scenarios.create(name, strategy, **LOW_PRECISION)
        models.loop(model, optimizer, SAVED_AT, strategy)
        tf.train.Checkpoint(model=model, optimizer=optimizer).write(f"{folder}/{name}{task}")
    (folder / f"results{task}").write_bytes(pickle.dumps(results))

    @tf.function(autograph=False)
    def step():
        strategy.run(lambda: models.train_step(model, optimizer, *models.make_data(1)))

    for count in itertools.count():
        step()
        if count == 2:
            (folder / f"training{task}").touch()


def resume(folder):
    """Both workers read the chief's checkpoint, into optimizers that are not built."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = {}
    for name in FRONT_ENDS:
        model, optimizer = scenarios.create(name, strategy, **LOW_PRECISION)
        tf.train.Checkpoint(model=model, optimizer=optimizer).read(f"{folder}/{name}0")
        models.loop(model, optimizer, scenarios.BATCHES, strategy, start=SAVED_AT)
        results[name, "resumed"] = models.snapshot(model, optimizer)
    return results


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Each worker's results, from before one of them is killed and from after the restart."""
    folder = tmp_path_factory.mktemp("multi_worker")
    with Cluster(folder / "first", worker=2) as cluster:
        cluster.start("worker", train_until_killed, folder)
        cluster.wait_until(lambda: all((folder / f"training{task}").exists() for task in (0, 1)))
        victim = cluster.processes["worker1"]
        os.kill(victim.pid, signal.SIGKILL)
        victim.join(30)
        assert victim.exitcode == -signal.SIGKILL
    with Cluster(folder / "second", worker=2) as cluster:
        cluster.start("worker", resume, folder)
        resumed = cluster.results("worker")
    return [pickle.loads((folder / f"results{k}").read_bytes()) | resumed[k] for k in (0, 1)]


def test_two_workers(workers):
    """One test, so that parallel test runners start the cluster once."""
    chief, other = workers
    models.assert_same(other, chief)
    models.assert_close(chief["legacy", "fit"], on_one_device(by_fit, "legacy"))
    for name in FRONT_ENDS:
        models.assert_close(chief[name, "loop"], on_one_device(by_loop, name))
        assert chief[name, "overflow"] == [1, 2, 4, 1]
        assert chief[name, "resumed"]["iterations"] == 3
        models.assert_same(chief[name, "resumed"], chief[name, "unbroken"])
