import contextlib
import importlib

import numpy as np
import pytest
import tensorflow as tf

from tests.simulated_gpu import controls

HAS_KERAS3 = importlib.import_module("keras").__version__ >= "3"
FRONT_ENDS = ["keras3", "keras2", "legacy"][0 if HAS_KERAS3 else 1 :]
GPUS = (0, 1)

needs_keras3 = pytest.mark.skipif(not HAS_KERAS3, reason="it is about Keras 3")


def optimizers_of(front):
    return importlib.import_module(f"tf_optim.{front}")


def keras_of(front):
    return importlib.import_module("tf_keras" if HAS_KERAS3 and front != "keras3" else "keras")


def on_cpu():
    return tf.device("/CPU:0")


@contextlib.contextmanager
def launches_on(gpus, kernel="tf_optim_sweep"):
    """Asserts that just these GPUs run the kernel, which by default is the fused step's."""
    events = {gpu: f"{kernel} on GPU {gpu}" for gpu in GPUS}
    before = {gpu: controls.count(event) for gpu, event in events.items()}
    yield
    used = [gpu for gpu in GPUS if controls.count(events[gpu]) > before[gpu]]
    assert used == list(gpus), f"{kernel} ran on the simulated GPUs {used}, and not on {gpus}"


def assert_same(actual, expected, atol):
    for a, b in zip(actual, expected, strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)
