"""Keras's `fit`."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests.simulated_gpu.scenarios import common
from tests.simulated_gpu.scenarios.common import assert_same, keras_of, launches_on, optimizers_of

WITH_AND_WITHOUT_XLA = pytest.mark.parametrize("xla", [True, False], ids=["xla", "graph"])


def fit(scope, gpus, front, make, xla, embed):
    """Returns a model after two epochs of four steps."""
    keras = keras_of(front)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 9, (32, 3), "int32") if embed else rng.normal(size=(32, 12)).astype("f")
    y = 0.3 * rng.normal(size=(32, 1)).astype("f")  # small, so that no scaled float16 overflows
    with scope():
        dense = {"kernel_initializer": "zeros"}  # spares the interpreter the random kernels
        layers = [keras.layers.Dense(30, "tanh", **dense), keras.layers.Dense(1, **dense)]
        if embed:
            layers[:0] = [keras.layers.Embedding(50, 8, "zeros"), keras.layers.Flatten()]
        model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *layers])
        model.set_weights([0.1 * rng.normal(size=w.shape) for w in model.weights])
        start, optimizer = model.get_weights(), make(optimizers_of(front))
        # Keras 3's default must be what turns XLA on, since that is what users get.
        default = front == "keras3" and xla
        model.compile(optimizer, "mse", **({} if default else {"jit_compile": xla}))
        options = {"batch_size": 8, "shuffle": False, "verbose": 0}
        model.fit(x, y, **options)  # its launches include those of the check before first use
        with launches_on(gpus):
            model.fit(x, y, **options)
    assert bool(model.jit_compile) == xla
    assert optimizer.active_backend == "native"
    assert int(optimizer.iterations.numpy()) == 8
    assert np.abs(model.get_weights()[0] - start[0]).max() > 0.02
    return model


def check(front, make, xla, embed=False, strategy=None, atol=2e-5):
    scope, gpus = (strategy.scope, [0, 1]) if strategy else (contextlib.nullcontext, [0])
    model = fit(scope, gpus, front, make, xla, embed)
    reference = fit(common.on_cpu, [], front, make, False, embed)
    assert_same(model.get_weights(), reference.get_weights(), atol)
    return model


def clipped(optimizers):
    return optimizers.AdamW(0.01, global_clipnorm=1.0)


@WITH_AND_WITHOUT_XLA
def test_dense_layers(front, xla):
    check(front, clipped, xla)


@WITH_AND_WITHOUT_XLA
def test_an_embedding_and_an_ema(front, xla):
    check(front, lambda o: o.AdamW(0.01, use_ema=True, ema_momentum=0.5), xla, embed=True)


@WITH_AND_WITHOUT_XLA
@pytest.mark.parametrize("scaler", ["stock", "ours"])
def test_mixed_float16(front, xla, scaler):
    def make(optimizers):
        # The devices round float16 differently. A large epsilon keeps Adam from magnifying that.
        optimizer = optimizers.AdamW(0.01, epsilon=1e-3)
        return optimizers.LossScaleOptimizer(optimizer) if scaler == "ours" else optimizer

    policies = keras_of(front).mixed_precision
    policies.set_global_policy("mixed_float16")
    try:
        model = check(front, make, xla, atol=1e-3)
    finally:
        policies.set_global_policy("float32")
    wrapper = type(model.optimizer)
    assert "LossScale" in wrapper.__name__
    assert wrapper.__module__.startswith("tf_optim") == (scaler == "ours")


def test_muon(front):
    check(front, lambda optimizers: optimizers.Muon(0.01), xla=front == "keras3", embed=True)


@pytest.fixture(scope="module")
def strategy():
    """There is no NCCL."""
    return tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())


def test_two_gpus(front, strategy):
    model = check(front, clipped, xla=False, embed=True, strategy=strategy)
    for weight in model.weights:
        mirrored = weight.value if front == "keras3" else weight
        first, second = strategy.experimental_local_results(mirrored)
        np.testing.assert_array_equal(first, second)
