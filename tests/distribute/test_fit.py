"""Keras 3's `fit` under our strategy, with each worker in its own process."""

import os
import pickle
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training as models
from tests.distribute import jobs
from tests.distribute.cluster import TIMEOUT, Cluster
from tests.harness import assert_close

ON_TWO = [
    jobs.on_arrays,
    jobs.on_a_dataset,
    jobs.on_a_generator,
    jobs.on_one_sample,
    jobs.with_other_reductions,
    jobs.with_its_own_step,
    jobs.with_one_more_log,
    jobs.on_files,
    jobs.in_custom_loops,
    jobs.in_float16,
    jobs.pruned_and_stopped,
]
ON_FOUR = [jobs.on_few_samples, jobs.in_float16_with_our_wrapper]


class Stall(keras.callbacks.Callback):
    """Waits to be killed, a batch after the backup within the second epoch."""

    def __init__(self, sign):
        super().__init__()
        self.sign, self.batches = sign, 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        if self.batches == 10:
            self.sign.touch()
            time.sleep(TIMEOUT)


def resumable(strategy, folder, *callbacks):
    """An epoch is not one pass, and the backup after 3 of its 5 batches is on a micro-step."""

    def make_model():
        layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1)]
        return jobs.classifier(keras.Sequential(layers))

    optimizer = jobs.everything(accumulate_locally=True, gradient_accumulation_steps=3)
    model = jobs.compiled(strategy, optimizer, make_model)
    data = tf.data.Dataset.from_tensor_slices(jobs.samples()).batch(8).repeat()
    callbacks = [
        tf_optim.distribute.ModelCheckpoint(folder / "best" / "{epoch}.keras", "loss"),
        tf_optim.distribute.BackupAndRestore(folder / "backup", save_freq=3),
        *callbacks,
    ]
    history = model.fit(data, None, None, 3, 0, callbacks, shuffle=False, steps_per_epoch=5)
    return jobs.results(model, history)


def failures(strategy, folder):
    """The errors of a file that the chief cannot write, and of a backup that only it can see."""
    model = jobs.compiled(strategy, tf_optim.keras3.SGD)
    task = strategy.cluster_resolver.task_id
    found = []
    for callback in (
        tf_optim.distribute.BackupAndRestore(folder / f"own{task}", delete_checkpoint=False),
        tf_optim.distribute.BackupAndRestore(folder / f"own{task}"),
        tf_optim.distribute.ModelCheckpoint(folder / "file" / "model.keras"),
    ):
        try:
            model.fit(*jobs.samples(8)[:2], epochs=2, callbacks=[callback], verbose=0)
        except (OSError, RuntimeError, ValueError) as error:
            found.append(str(error))
    return found


def reductions(strategy):
    task = strategy.cluster_resolver.task_id
    values = strategy.run(lambda: {"scalar": tf.constant(task + 1.0), "rows": tf.ones([task + 1])})
    return {name: float(total) for name, total in strategy.reduce("SUM", values, 0).items()}


def train_until_killed(folder):
    strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()
    task = strategy.cluster_resolver.task_id
    found = {job.__name__: job(strategy) for job in ON_TWO}
    found |= {"failures": failures(strategy, folder), "reductions": reductions(strategy)}
    found["unbroken"] = resumable(strategy, folder / "unbroken")
    (folder / f"results{task}").write_bytes(pickle.dumps(found))
    resumable(strategy, folder / "broken", Stall(folder / f"stalled{task}"))


def resume(folder):
    return resumable(tf_optim.distribute.MultiWorkerMirroredStrategy(), folder / "broken")


def train_two_replicas_each():
    """TensorFlow gives a worker several replicas only if it has several GPUs."""
    from tensorflow.python.distribute import collective_all_reduce_strategy as stock

    def two_cpus(self, resolver, worker):
        return (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"), "CPU"

    stock.CollectiveAllReduceExtended._initialize_local_devices = two_cpus
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()
    assert strategy.num_replicas_in_sync == 4
    return {job.__name__: job(strategy) for job in ON_FOUR}


def assert_equal_to_one_device(job, chief, other):
    actual, expected = chief[job.__name__], job(tf.distribute.get_strategy())
    models.assert_same(other[job.__name__], actual)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        # Each replica rounds its own float16 gradient.
        tolerance = 2.0**-10 if "float16" in job.__name__ else 2e-5
        assert_close(actual[name], value, tolerance, label=f"{job.__name__}: {name}")


def test_two_workers(tmp_path):
    (tmp_path / "file").touch()
    with Cluster(tmp_path / "first", worker=2) as cluster:
        cluster.start("worker", train_until_killed, tmp_path)
        cluster.wait_until(lambda: all((tmp_path / f"stalled{k}").exists() for k in (0, 1)))
        os.kill(cluster.processes["worker1"].pid, signal.SIGKILL)
    assert os.listdir(tmp_path / "broken" / "backup") == ["backup.weights.h5"]
    with Cluster(tmp_path / "second", worker=2) as cluster:
        cluster.start("worker", resume, tmp_path)
        resumed = cluster.results("worker")
    chief, other = (pickle.loads((tmp_path / f"results{k}").read_bytes()) for k in (0, 1))

    for job in ON_TWO:
        assert_equal_to_one_device(job, chief, other)
    assert (chief["in_float16"]["scale"], chief["in_float16"]["updates"]) == (2**14, 3)
    stopped = chief["pruned_and_stopped"]
    assert len(stopped["loss"]) < 30 and stopped["sparsity"][-1] == pytest.approx(0.4)
    assert chief["reductions"] == other["reductions"] == {"scalar": 3, "rows": 3}

    unbroken = chief["unbroken"]
    models.assert_same(other["unbroken"], unbroken)  # the moving statistics too
    assert all(np.isfinite(value).all() for value in unbroken.values())
    for results in resumed:
        np.testing.assert_allclose(results.pop("loss"), unbroken["loss"][1:], rtol=1e-6)
        models.assert_same(results, {name: unbroken[name] for name in results})
    assert os.listdir(tmp_path / "broken" / "backup") == []
    assert sorted(os.listdir(tmp_path / "broken" / "best")) == ["1.keras", "2.keras", "3.keras"]
    assert keras.saving.load_model(tmp_path / "broken/best/3.keras").optimizer.iterations == 5

    assert not (tmp_path / "own1").exists()
    for errors in (chief["failures"], other["failures"]):
        assert len(errors) == 2 and "do not find the same backup" in errors[0]
    assert "model.keras" in chief["failures"][1]
    assert "Another worker failed to save a checkpoint" in other["failures"][1]


def test_two_replicas_on_each_worker(tmp_path):
    with Cluster(tmp_path, worker=2) as cluster:
        cluster.start("worker", train_two_replicas_each)
        chief, other = cluster.results("worker")
    for job in ON_FOUR:
        assert_equal_to_one_device(job, chief, other)
    scaled = chief["in_float16_with_our_wrapper"]
    assert (scaled["scale"], scaled["updates"]) == (2**14, 1)
