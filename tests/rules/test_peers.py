"""Equality with stock Keras and PyTorch, wherever those are right."""

import inspect

import numpy as np
import pytest

import tf_optim
from tests import harness, table
from tests.harness import Run, assert_close, draw, needs_keras3

SHAPES = [(9, 31), (2, 5, 6), (7,)]
BATCHES = [draw(k, SHAPES) for k in range(1, 7)]
KERAS3 = ["Adam", "AdamW", "SGD", "Adafactor", "Adagrad", "RMSprop", "Ftrl", "Lion"]
KERAS3 += ["Adamax", "Adadelta", "Nadam", "Lamb"]
LEGACY = ["Adam", "SGD", "Adagrad", "RMSprop", "Ftrl", "Adamax", "Adadelta"]


def stock_class(front, name):
    if front == "legacy":
        from tf_optim.legacy._keras import keras

        return getattr(keras.optimizers.legacy, name)
    import keras

    return getattr(keras.optimizers, name)


def assert_equals_stock(front, name, **options):
    ours, stock = (Run(name, draw(0, SHAPES), front, **options) for _ in range(2))
    stock.optimizer = stock_class(front, name)(**options)
    for run in (ours, stock):
        run.train(BATCHES)
        if options.get("use_ema"):
            run.optimizer.finalize_variable_values(run.variables)
    for actual, expected in zip(ours.variables, stock.variables, strict=True):
        assert_close(actual, expected, 1e-5)


def moved_options(front, name):
    known = inspect.signature(stock_class(front, name).__init__).parameters
    return {"learning_rate": 0.05} | {k: v for k, v in table.OPTIMIZERS[name].items() if k in known}


@needs_keras3
@pytest.mark.parametrize("name", KERAS3)
def test_equals_keras3(name):
    assert_equals_stock("keras3", name)
    shared = {"weight_decay": 0.2, "use_ema": True, "ema_momentum": 0.6, "global_clipnorm": 5.0}
    assert_equals_stock("keras3", name, **(moved_options("keras3", name) | shared))


@needs_keras3
@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 3.0},
        {"clipvalue": 0.5},
        {"loss_scale_factor": 8.0, "clipvalue": 0.1},
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
        {"gradient_accumulation_steps": 3, "weight_decay": 0.1, "global_clipnorm": 3.0},
    ],
    ids=str,
)
def test_the_shared_arguments_equal_keras3(options):
    assert_equals_stock("keras3", "SGD", learning_rate=0.1, momentum=0.5, **options)


@pytest.mark.parametrize("name", LEGACY)
def test_equals_optimizer_v2(name):
    options = moved_options("legacy", name)
    if name == "Adagrad":  # OptimizerV2 adds epsilon to the root, and Keras 3 under it
        del options["epsilon"]
    assert_equals_stock("legacy", name, **options, decay=0.3, clipvalue=1.0, clipnorm=3.0)


def test_legacy_nadam_equals_optimizer_v2_on_sparse_gradients_too():
    batches = table.batches(5)
    batches[2][0].values[3, :5] = 0  # as after dropout: the row is listed, so all of it moves
    ours, stock = (Run("Nadam", table.weights(), "legacy", learning_rate=0.1) for _ in range(2))
    stock.optimizer = stock_class("legacy", "Nadam")(0.1, 0.8, schedule_decay=0.3)
    ours.optimizer = tf_optim.legacy.Nadam.from_config(stock.optimizer.get_config())
    runs = (run.train(batches).variables for run in (ours, stock))
    for variables in zip(*runs, table.weights().values(), strict=True):
        harness.assert_same_update(*variables)


@needs_keras3
@pytest.mark.parametrize(
    "options", [{}, table.OPTIMIZERS["Muon"], {"nesterov": False, "rms_rate": None}]
)
def test_muon_equals_keras3_on_dense_layers(options):
    shapes = {
        "a": (9, 31),
        "b": (31, 9),
        "c": (6, 6),
        "embedding": (8, 5),
        "head": (6, 2),
        "d": (7,),
    }
    options = options | {"learning_rate": 0.05, "weight_decay": 0.2, "exclude_layers": ["head"]}
    ours, stock = (Run("Muon", draw(0, shapes), "keras3", **options) for _ in range(2))
    stock.optimizer = stock_class("keras3", "Muon")(**options)
    runs = (run.train(draw(k, shapes.values()) for k in (1, 2, 3)) for run in (ours, stock))
    for variables in zip(*(run.variables for run in runs), draw(0, shapes).values(), strict=True):
        harness.assert_same_update(*variables)


@pytest.mark.parametrize(
    ("front", "name"),
    [("legacy", name) for name in LEGACY]
    + [
        pytest.param("keras3", name, marks=needs_keras3)
        for name in [*KERAS3, "Muon", "ScheduleFreeAdamW"]
    ],
)
def test_takes_the_stock_arguments_positions_defaults_and_config(front, name):
    stock, ours = stock_class(front, name), getattr(getattr(tf_optim, front), name)

    def positional(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        return [
            (p.name, None if p.name == "name" else p.default)
            for p in parameters
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    assert positional(ours) == positional(stock)
    assert isinstance(ours(), stock_class(front, "Optimizer"))
    config = stock(**moved_options(front, name)).get_config()
    revived = ours.from_config(config).get_config()
    for key, value in config.items():
        assert revived[key] == pytest.approx(value), key


@pytest.mark.parametrize(
    ("name", "options", "torch_options"),
    [
        # With no epsilon to speak of, its place does not matter.
        ("AdamW", {"epsilon": 1e-12, "weight_decay": 0.3}, {"eps": 1e-12, "weight_decay": 0.3}),
        ("Adam", {"epsilon": 1e-12, "amsgrad": True}, {"eps": 1e-12, "amsgrad": True}),
        (
            "SGD",
            {"momentum": 0.8, "nesterov": True, "rate_in_velocity": False},
            {"momentum": 0.8, "nesterov": True},
        ),
        ("Adafactor", {}, {}),
    ],
)
def test_equals_pytorch_under_a_falling_rate(name, options, torch_options):
    torch = pytest.importorskip("torch")
    run = Run(name, draw(0, SHAPES), **options)
    parameters = [torch.tensor(weights) for weights in draw(0, SHAPES)]
    peer = getattr(torch.optim, name)(parameters, **torch_options)
    for k, gradients in enumerate(BATCHES):
        run.optimizer.learning_rate = peer.param_groups[0]["lr"] = 0.1 / (k + 1)
        run.step(gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.tensor(gradient)
        peer.step()
    for actual, expected in zip(run.variables, parameters, strict=True):
        assert_close(actual, expected, 1e-5)


@needs_keras3
@pytest.mark.parametrize("steps", [None, 2])
def test_float8_variables_take_their_gradients_as_in_keras(steps):
    import keras

    results = []
    for cls, extra in ((keras.optimizers.SGD, {}), (tf_optim.keras3.SGD, {"backend": "native"})):
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3)])
        model.set_weights(draw(0, [(5, 3), (3,)]))
        model.quantize("float8")
        optimizer = cls(0.1, gradient_accumulation_steps=steps, **extra)
        model.compile(optimizer, "mse")
        model.fit(*draw(1, [(16, 5), (16, 3)]), batch_size=4, shuffle=False, verbose=0)
        variables = model.trainable_variables
        assert any(variable.overwrite_with_gradient for variable in variables)
        results.append([harness.as_float64(variable) for variable in variables])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)
