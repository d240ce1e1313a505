"""Whole calls of `fit` at batch 32, in which the optimizer is only a part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import tf_optim
from tf_optim._tools.bench.contenders import Runner
from tf_optim._tools.bench.suites import Contender, Suite
from tf_optim._tools.bench.workloads import Workload

BATCH_SIZE = 32
_Model = tuple[np.ndarray, list[Any], int]  # a batch, the layers below the head, and the steps


def _mlp(layers: Any, inputs: int, width: int, steps: int) -> _Model:
    batch = np.random.default_rng(0).normal(size=(BATCH_SIZE, inputs)).astype("float32")
    return batch, [layers.Dense(width, "relu") for _ in range(3)], steps


def _cnn(layers: Any) -> _Model:
    batch, stack = np.random.default_rng(0).normal(size=(BATCH_SIZE, 16, 16, 3)), []
    for filters in (16, 32, 64):
        stack += [layers.Conv2D(filters, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
    return batch.astype("float32"), [*stack, layers.Flatten()], 40


def _text(layers: Any) -> _Model:
    batch = np.random.default_rng(0).integers(20_000, size=(BATCH_SIZE, 64), dtype="int32")
    stack = [
        layers.Embedding(20_000, 64),
        layers.GlobalAveragePooling1D(),
        layers.Dense(64, "relu"),
    ]
    return batch, stack, 20


MODELS: dict[str, Callable[[Any], _Model]] = {
    "tabular MLP": partial(_mlp, inputs=32, width=64, steps=150),
    "wide MLP": partial(_mlp, inputs=512, width=1024, steps=12),
    "CNN": _cnn,
    "text model": _text,
}


def _fit(workload: Workload, name: str, ours: bool, jit_compile: bool) -> Runner:
    keras: Any = tf.keras
    batch, layers, steps = MODELS[name](keras.layers)
    model = keras.Sequential([*layers, keras.layers.Dense(10, "softmax")])
    optimizer = (tf_optim if ours else keras.optimizers).Adam(1e-4)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit_compile)
    data = tf.data.Dataset.from_tensors((batch, np.arange(BATCH_SIZE) % 10)).repeat(steps)
    return Runner(lambda: model.fit(data, shuffle=False, verbose=0))


def _pair(name: str, jit_compile: bool) -> list[Contender]:
    label = name + ", XLA" * jit_compile
    set_up, ours = partial(_fit, name=name, jit_compile=jit_compile), f"tf_optim, {label}"
    return [
        Contender(ours, partial(set_up, ours=True), against=ours),
        Contender(f"stock, {label}", partial(set_up, ours=False), against=ours),
    ]


SUITE = Suite(
    "A whole `fit` of some steps at batch 32, Adam",
    lambda scale: Workload([]),
    [each for name in MODELS for jit_compile in (False, True) for each in _pair(name, jit_compile)],
)
