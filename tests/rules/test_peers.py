"""Equality with stock Keras and PyTorch, wherever those are right."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import harness, table
from tests.harness import Run, assert_close, draw, needs_keras3

SHAPES = [(9, 31), (2, 5, 6), (7,)]
BATCHES = [draw(k, SHAPES) for k in range(1, 7)]
KERAS3 = ["Adam", "AdamW", "SGD", "Adafactor", "Adagrad", "RMSprop", "Ftrl", "Lion"]
KERAS3 += ["Adamax", "Adadelta", "Nadam", "Lamb"]
LEGACY = ["Adam", "SGD", "Adagrad", "RMSprop", "Ftrl", "Adamax", "Adadelta"]


STOCK = {
    "keras3": KERAS3,
    "keras2": [name for name in KERAS3 if name != "Lamb"],
    "legacy": [*LEGACY, "Nadam"],
}
PAIRS = [(front, name) for front in harness.FRONT_ENDS for name in STOCK[front]]
# Settings under which a stock class goes another way.
BRANCHES = {
    "Adam": [{"amsgrad": True}, {"epsilon": 0.0}],
    "SGD": [{"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
    "RMSprop": [{"momentum": 0.9}, {"centered": True}],
    "Adagrad": [{"initial_accumulator_value": 0.0}],
}


def stock_class(front, name):
    return getattr(harness.stock_family(front), name)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("front", "name"), PAIRS)
def test_each_class_equals_its_stock_peer_at_any_size_of_gradient(front, name, sparse):
    """One variable for each size. They start near 0, so that no update is lost to rounding."""
    sizes = [1e-6, 1e-5, 1e-4, 1e-2, 1.0]
    start = draw(0, [(6, 4)] * len(sizes), 1e-10 if name != "Adafactor" else 1e-3)
    for options in [{}, *BRANCHES.get(name, ())]:
        if sparse and options.get("epsilon") == 0 and front != "legacy":
            continue  # 0 / 0 in the rows that were never listed
        ours, stock = (Run(name, start, front, **options) for _ in range(2))
        stock.optimizer = stock_class(front, name)(**options)
        for k, ids in enumerate([[0, 2], [3, 2], [0, 5], [1, 3]]):
            rows = [size * draw(k + 1, [(2 if sparse else 6, 4)])[0] for size in sizes]
            grads = [
                tf.IndexedSlices(x, ids, [6, 4]) if sparse else x for x in map(tf.constant, rows)
            ]
            ours.apply(grads), stock.apply(grads)
        for size, *values in zip(sizes, ours.variables, stock.variables, start, strict=True):
            # Stock's 1 - beta_2 ** t is a difference of float32 numbers near 1.
            harness.assert_same_update(*values, 1e-4, label=f"{options} at {size}")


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


@pytest.mark.parametrize(("front", "name"), [pair for pair in PAIRS if pair[0] != "legacy"])
def test_equals_keras_off_the_defaults(front, name):
    shared = {"weight_decay": 0.2, "use_ema": True, "ema_momentum": 0.6, "global_clipnorm": 5.0}
    assert_equals_stock(front, name, **(moved_options(front, name) | shared))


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
    [(front, name) for front in ("keras2", "legacy") for name in STOCK[front]]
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
        key = "schedule_decay" if (name, key) == ("Nadam", "decay") else key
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
