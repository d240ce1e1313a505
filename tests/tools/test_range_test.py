"""`find_learning_rate`."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.harness import bits, changed, state_of, stock_family
from tf_optim._tools.range_test import RangeTest

IDS, TARGETS = training.make_data(4)


def find(model, x=IDS, y=TARGETS, **options):
    return tf_optim.find_learning_rate(model, x, y, **{"verbose": False, "steps": 20} | options)


def test_the_losses_are_those_of_gradient_descent_at_the_rates(front_end, keras, tmp_path, capsys):
    """Descent on w**2 multiplies w by 1 - 2 * rate, and so diverges past a rate of 1."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([layer])
    optimizer = front_end.SGD(1e-3, warmup_steps=500, gradient_accumulation_steps=2)
    model.compile(optimizer, "mse", steps_per_execution=3)
    x, y = np.ones((6, 1)), np.zeros((6, 1))
    found = find(model, x, y, batch_size=2, start=1e-3, steps=40, end=1e3, verbose=True)

    rates = np.geomspace(1e-3, 1e3, 40)[: len(found.rates)]
    assert 1 < rates[-1] < 1e3 and found.rates == pytest.approx(rates)
    expected = np.cumprod([1, *(1 - 2 * rates[:-1])]) ** 2
    np.testing.assert_allclose(found.losses, expected, rtol=2e-4)
    assert found.has_diverged and not RangeTest(rates[:-1], found.losses[:-1]).has_diverged
    assert 0.05 < found.suggestion < 1
    assert f"Suggested learning rate: {found.suggestion:.2g}" in capsys.readouterr().out
    found.plot(tmp_path / "rates.png")
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    assert (layer.kernel.numpy().item(), optimizer.warmup_steps) == (1, 500)
    assert int(tf.convert_to_tensor(model.steps_per_execution)) == 3


def cosine(keras):
    return keras.optimizers.schedules.CosineDecay(0.01, 9)


OPTIMIZERS = {
    "ours": lambda ours, keras: ours.AdamW(cosine(keras), use_ema=True, lr_map={"head": 2}),
    "scaled": lambda ours, keras: ours.LossScaleOptimizer(ours.ScheduleFreeAdamW(0.01)),
    "wrapped": lambda ours, keras: ours.addons.Lookahead(ours.Adam(0.01)),
    "stock wrapper": lambda ours, keras: keras.mixed_precision.LossScaleOptimizer(ours.Adam(0.01)),
    "stock": lambda ours, keras: keras.optimizers.Adam(0.01),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_goes_on_as_if_there_had_been_no_test(front_end, keras, kind, tmp_path):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([training.make_model(keras), keras.layers.BatchNormalization()])
        model.compile(OPTIMIZERS[kind](front_end, keras), "mse")
        models.append(model)
    tested, untested = models
    for _ in range(2):  # before the optimizer is built, and after
        before, trace = bits([*tested.weights, *state_of(tested.optimizer)]), tested.train_function
        assert len(find(tested, end=0.1).rates) == 20
        assert not changed(before, bits([*tested.weights, *state_of(tested.optimizer)]))
        assert tested.train_function is trace
        assert training.fit(tested) == training.fit(untested)
    if kind == "stock wrapper" and hasattr(tested.optimizer, "dynamic_counter"):
        assert int(tested.optimizer.dynamic_counter) == int(untested.optimizer.dynamic_counter) == 8
    np.testing.assert_equal(tested.get_weights(), untested.get_weights())
    assert tested.optimizer.get_config().keys() == untested.optimizer.get_config().keys()
    tf.train.Checkpoint(optimizer=tested.optimizer).write(str(tmp_path / "checkpoint"))


def test_an_error_leaves_all_as_it_was(front_end, keras):
    model = training.compiled(keras, front_end.Adam(0.01))
    before = bits(model.weights)

    def batches():
        yield from [(IDS, TARGETS)] * 8
        raise OSError("the disk is gone")

    with pytest.raises(Exception, match="the disk is gone"):
        find(model, batches(), None)
    assert not changed(before, bits(model.weights))
    assert float(model.optimizer.learning_rate) == np.float32(0.01)
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])  # only before `build`


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_of_each_kind_on_two_replicas(front_end, keras, mirrored_strategy):
    with mirrored_strategy.scope():
        model = training.compiled(keras, front_end.Adam())
    before = bits(model.weights)
    assert len(find(model, training.make_dataset(3), None, end=0.1).rates) == 20
    assert not changed(before, bits(model.weights))
    model = training.compiled(keras, front_end.Adam())
    found = find(model, ((IDS, TARGETS) for _ in range(7)), None, end=0.1)
    assert len(found.rates) == 7 and found.suggestion is None


def test_the_suggestion_comes_before_a_spike_and_noise_gives_none():
    rates, noise = np.geomspace(1e-7, 10, 100), np.random.default_rng(0).normal(0, 0.02, 100)
    falling = 1 + 1 / (1 + rates / 1e-3) + noise
    recovery = np.where(rates > 0.1, 0.5 + 4 * (0.1 / rates) ** 2, falling)
    assert 2e-3 < RangeTest(list(rates), list(recovery)).suggestion < 1e-2
    for losses in (1 + noise, 1 + noise + rates, np.ones(100)):
        assert RangeTest(list(rates), list(losses)).suggestion is None


@pytest.mark.parametrize("stock", [False, True])
def test_one_of_two_optimizers_is_tested_and_both_are_left_alone(front, front_end, keras, stock):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [training.make_model(keras), training.make_model(keras)]
            self.first = front_end.SGD(0.01, 0.5)
            self.others = {"second": (stock_family(front) if stock else front_end).Adam(0.01)}

        def call(self, ids):
            return self.parts[0](ids) + self.parts[1](ids)

        def train_step(self, data):
            pairs = zip(self.parts, (self.first, self.others["second"]), strict=True)
            losses = [training.train_step(part, optimizer, *data) for part, optimizer in pairs]
            return dict(zip(("first_loss", "second_loss"), losses, strict=True))

    model = Pair()
    model(IDS), model.compile()
    training.fit(model)
    held = [*model.weights, *state_of(model.first), *state_of(model.others["second"])]
    before = bits(held)
    found = find(model, optimizer=model.first, monitor="first_loss", start=1e-4, end=0.1)
    assert found.suggestion and not changed(before, bits(held))
    with pytest.raises(ValueError, match=r"`monitor` is 'loss', but the model logs \['first_loss"):
        find(model, optimizer=model.first)
    with pytest.raises(ValueError, match="`optimizer` must be an attribute"):
        find(model, optimizer=front_end.SGD())


def test_a_ramp_that_reaches_no_variable_is_refused(front_end, keras):
    groups = [tf_optim.Group("", optimizer=front_end.SGD())]
    with pytest.raises(ValueError, match="reaches none"):
        find(training.compiled(keras, front_end.Adam(groups=groups)))


def test_a_negative_loss_can_diverge_too():
    falling = list(np.linspace(-1, -3, 30))
    assert not RangeTest([], falling).has_diverged
    assert RangeTest([], [*falling, 500]).has_diverged


def test_bad_input(front_end, keras):
    with pytest.raises(ValueError, match="compiled with an optimizer"):
        find(training.make_model(keras))
    model = training.compiled(keras, front_end.Adam())
    for name, value in (("start", 0), ("end", 1e-8), ("steps", 3)):
        with pytest.raises(ValueError, match=name):
            find(model, **{name: value})
    with pytest.raises(ValueError, match="first loss is not finite"):
        find(model, y=TARGETS * np.nan)
    with pytest.raises(ValueError, match="YellowFin"):
        find(training.compiled(keras, front_end.YellowFin()))


@pytest.mark.filterwarnings("error:The saved optimizer had")
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_copy_has_the_gradient_functions(front, front_end, keras, wrapped):
    called = set()

    def recording(name):
        return lambda pairs: called.add(name) or pairs

    functions = {"gradient_transformers": [recording("gradient_transformers")]}
    if front != "keras3":
        functions["gradient_aggregator"] = recording("gradient_aggregator")
    optimizer = front_end.SGD(**functions)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(front_end.addons.Lookahead(optimizer) if wrapped else optimizer, "mse")
    find(model, np.ones((20, 1)), np.zeros((20, 1)), batch_size=1)
    assert called == functions.keys()
