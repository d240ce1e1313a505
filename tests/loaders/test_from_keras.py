import importlib

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training as models
from tf_optim._base import front_ends

tf_keras = importlib.import_module(front_ends.legacy_package())
keras = importlib.import_module("keras")
STOCK = {"tf_keras": tf_keras.optimizers, "optimizer_v2": tf_keras.optimizers.legacy}
if front_ends.has_keras3():
    STOCK["keras3"] = keras.optimizers
every_kind = pytest.mark.parametrize("kind", STOCK)
needs_keras3 = pytest.mark.skipif("keras3" not in STOCK, reason="needs Keras 3")

ARGUMENTS = {
    "Adam": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3, "amsgrad": True, "clipnorm": 2.0},
    "AdamW": {"weight_decay": 0.5, "global_clipnorm": 2.0, "use_ema": True, "ema_momentum": 0.7},
    "SGD": {"momentum": 0.8, "nesterov": True, "clipvalue": 0.5},
    "Adafactor": {"beta_2_decay": -0.6},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "Ftrl": {"l1_regularization_strength": 0.01, "l2_shrinkage_regularization_strength": 0.1},
    "Lion": {"beta_1": 0.7},
    "RMSprop": {"rho": 0.8, "momentum": 0.5, "centered": True},
    "Adamax": {"beta_1": 0.8, "beta_2": 0.9},
    "Adadelta": {"rho": 0.8, "epsilon": 0.1},
    "Nadam": {"beta_1": 0.8},
    "Lamb": {"beta_2": 0.9, "weight_decay": 0.1},
    "Muon": {"momentum": 0.8, "adam_weight_decay": 0.2, "exclude_layers": ["nothing"]},
}


def make_variables(kind, shapes=((5, 3), (3,), (2,))):
    random, cls = np.random.default_rng(0), keras.Variable if kind == "keras3" else tf.Variable
    named = zip(shapes, ("kernel", "bias", "scale"), strict=False)
    return [cls(random.normal(size=shape).astype("float32"), name=name) for shape, name in named]


def train(optimizer, variables, steps):
    for step in steps:
        random = np.random.default_rng(step + 1)
        gradients = [tf.constant(random.normal(size=v.shape), "float32") for v in variables]
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))


def values(variables):
    return {index: variable.numpy() for index, variable in enumerate(variables)}


def check_continuation(kind, create, switch_at=3, **overrides):
    """Compares with a stock optimizer that runs on. Returns both, and our variables."""
    expected, actual = make_variables(kind), make_variables(kind)
    reference, stock = create(expected), create(actual)
    train(reference, expected, range(9))
    train(stock, actual, range(switch_at))
    ours = tf_optim.from_keras(stock, backend="native", **overrides)
    assert ours.iterations.numpy() == stock.iterations.numpy()
    train(ours, actual, range(switch_at, 9))
    models.assert_close(values(actual), values(expected))
    return reference, ours, actual


def stock_class(kind, name):
    cls = getattr(STOCK[kind], name, None) or pytest.skip(f"{kind} has no {name}")
    quick = {"jit_compile": False} if kind == "tf_keras" else {}
    return lambda *args, **kwargs: cls(*args, **kwargs, **quick)


@every_kind
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_run_goes_on(kind, name):
    cls = stock_class(kind, name)
    reference, ours, variables = check_continuation(kind, lambda _: cls(0.05, **ARGUMENTS[name]))
    assert type(ours) is getattr(
        getattr(tf_optim, {"tf_keras": "keras2", "optimizer_v2": "legacy"}.get(kind, kind)), name
    )
    if name == "AdamW":
        with ours.averaged_weights():
            models.assert_close(
                values(variables), values(reference._model_variables_moving_average)
            )


@every_kind
def test_an_optimizer_without_slots(kind):
    check_continuation(kind, lambda _: stock_class(kind, "SGD")(0.05))


@every_kind
@pytest.mark.parametrize("switch_at", [0, 3])
def test_schedules_and_exclusions(kind, switch_at):
    class Unsavable(
        (keras if kind == "keras3" else tf_keras).optimizers.schedules.LearningRateSchedule
    ):
        def __call__(self, step):
            return 0.1 / (1 + tf.cast(step, tf.float32))

    def create(variables):
        if kind == "optimizer_v2":
            return STOCK[kind].Adam(Unsavable(), decay=0.3)
        optimizer = stock_class(kind, "AdamW")(Unsavable(), weight_decay=0.5)
        optimizer.exclude_from_weight_decay([variables[2]], ["bias"])
        return optimizer

    check_continuation(kind, create, switch_at)


@needs_keras3
@pytest.mark.parametrize("switch_at", [1, 3, 5])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_partly_accumulated_gradient_is_kept(switch_at, lazy):
    def create(_):
        return keras.optimizers.Adam(0.05, gradient_accumulation_steps=3, loss_scale_factor=4.0)

    _, ours, _ = check_continuation("keras3", create, switch_at, lazy=lazy)
    assert ours.iterations.numpy() == 3


@needs_keras3
def test_a_schedule_under_accumulation_is_counted_in_updates():
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    stock = keras.optimizers.Adam(schedule, gradient_accumulation_steps=2)
    train(stock, make_variables("keras3"), range(5))
    with pytest.warns(UserWarning, match="number of updates") as caught:
        ours = tf_optim.from_keras(stock)
    assert len(caught) == 1
    assert float(ours.learning_rate) == 0.25
    with pytest.raises(ValueError, match="partly accumulated"):
        tf_optim.from_keras(stock, learning_rate=0.1, gradient_accumulation_steps=4)


@every_kind
@pytest.mark.parametrize("switch_at", [0, 3])
def test_a_stock_wrapper_becomes_ours(kind, switch_at):
    wrap = (keras if kind == "keras3" else tf_keras).mixed_precision.LossScaleOptimizer

    def create(_):
        inner = stock_class(kind, "Adam")(0.05)
        return wrap(inner, initial_scale=4.0, dynamic_growth_steps=2)

    _, ours, _ = check_continuation(kind, create, switch_at, backoff_steps=5)
    assert type(ours).__module__.startswith("tf_optim.")
    assert (ours.dynamic_scale if kind == "keras3" else ours.loss_scale).numpy() == 64
    assert ours.get_config()["backoff_steps"] == 5


@every_kind
@pytest.mark.parametrize(("state_dtype", "error"), [("bfloat16", 2**-8), ("int8", 2**-3)])
def test_the_state_is_converted(kind, state_dtype, error):
    stock, variables = stock_class(kind, "Adam")(), make_variables(kind, [(64, 128)])
    train(stock, variables, range(3))
    exact = tf_optim.from_keras(stock)
    ours = tf_optim.from_keras(stock, state_dtype=state_dtype, use_ema=True)
    for optimizer in (exact, ours):
        optimizer.build(variables)
    assert state_dtype in ours.summary(print_fn=len)
    actual, expected = ours.read_state(variables[0]), exact.read_state(variables[0])
    for slot in ("m", "v"):
        floor = 2**-15 * np.abs(expected[slot]).max() if state_dtype == "int8" else 0
        np.testing.assert_allclose(actual[slot], expected[slot], rtol=error, atol=floor)
        assert not np.array_equal(actual[slot], expected[slot])
    np.testing.assert_array_equal(actual["average"], variables[0].numpy())


@every_kind
def test_the_two_optimizers_share_nothing(kind):
    stock, variables = stock_class(kind, "Adam")(), make_variables(kind)
    train(stock, variables, range(2))
    early, late = tf_optim.from_keras(stock), tf_optim.from_keras(stock)
    early.build(variables)
    expected = {name: value.numpy() for name, value in early.read_state(variables[0]).items()}
    state = stock.variables() if kind == "optimizer_v2" else stock.variables
    before = values(state)
    train(early, variables, [2])
    models.assert_same(values(state), before)
    train(stock, variables, [2])
    late.build(variables)
    models.assert_close(late.read_state(variables[0]), expected)


@every_kind
@pytest.mark.parametrize("mirrored", [False, True])
def test_fit_goes_on(kind, mirrored, request):
    package = keras if kind == "keras3" else tf_keras
    strategy = (
        request.getfixturevalue("mirrored_strategy") if mirrored else tf.distribute.get_strategy()
    )
    with strategy.scope():
        model = package.Sequential([package.Input((3,)), package.layers.Dense(1)])
        stock = stock_class(kind, "Adam")(0.05)
        model.compile(stock, "mse")
    models.fit(model)
    weights, ours = model.get_weights(), tf_optim.from_keras(stock, backend="native")
    models.fit(model)
    expected = values(model.weights)
    model.set_weights(weights)
    with strategy.scope():
        model.compile(ours, "mse")
    models.fit(model)
    models.assert_close(values(model.weights), expected)


def test_state_that_waits_for_the_build_is_never_lost_silently(tmp_path):
    stock, variables = tf_keras.optimizers.legacy.Adam(), make_variables("tf_keras")
    train(stock, variables, range(2))
    ours = tf_optim.from_keras(stock)
    with pytest.warns(UserWarning, match="left out"):
        tf.train.Checkpoint(ours).write(f"{tmp_path}/ours")
    with pytest.warns(UserWarning, match="has no variable now"):
        ours.build(make_variables("tf_keras"))


@every_kind
def test_a_restored_optimizer_that_is_not_built_is_refused(kind, tmp_path):
    stock, variables = stock_class(kind, "Adam")(), make_variables(kind)
    train(stock, variables, range(2))
    path = tf.train.Checkpoint(optimizer=stock, variables=variables).write(f"{tmp_path}/stock")
    stock = stock_class(kind, "Adam")()
    tf.train.Checkpoint(optimizer=stock).read(path).expect_partial()
    with pytest.raises(ValueError, match="restored but is not built"):
        tf_optim.from_keras(stock)


def test_what_cannot_be_continued_is_refused():
    class Adam(keras.optimizers.Adam):
        pass

    for optimizer in ("adam", None, Adam(), keras.optimizers.Adam):
        with pytest.raises(ValueError, match="Keras's own Adam, AdamW"):
            tf_optim.from_keras(optimizer)
    with pytest.raises(ValueError, match="already"):
        tf_optim.from_keras(tf_optim.Adam())
    with pytest.raises(TypeError, match="Did you mean `state_dtype`"):
        tf_optim.from_keras(keras.optimizers.Adam(), state_type="int8")
    stock = tf_keras.optimizers.legacy.SGD(momentum=0.9)
    train(stock, make_variables("tf_keras"), [0])
    with pytest.raises(ValueError, match="rate_in_velocity"):
        tf_optim.from_keras(stock, rate_in_velocity=False)
