"""`tf_optim.keras2` in the scripts of TensorFlow 2.11 to 2.15."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.conftest import keras_of
from tests.harness import TF_VERSION, bits, run_python
from tests.keras.subclasses import assert_like_stock, trained, variables_of

keras, ours = keras_of("keras2"), tf_optim.keras2
stock = keras.optimizers


def test_the_common_idioms():
    def use(family):
        schedule = family.schedules.ExponentialDecay(0.1, 1, 0.5)
        optimizer, weight = family.AdamW(schedule, jit_compile=False), tf.Variable([1.0, 2.0])
        seen = [optimizer.name, optimizer.jit_compile, float(optimizer.learning_rate)]
        for _ in range(2):
            pairs = optimizer.compute_gradients(lambda: tf.reduce_sum(weight**2), [weight])
            pairs = optimizer.aggregate_gradients(pairs)
            seen.append(int(optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)))
            optimizer.minimize(lambda: weight[0], [weight])
            seen += [float(optimizer.learning_rate), keras.backend.get_value(optimizer.lr)]
        assert len(optimizer.variables) == len(optimizer.variables()) >= 3
        assert optimizer.variables[0] is optimizer.iterations
        assert optimizer.get_config()["is_legacy_optimizer"] is False
        with pytest.raises(TypeError, match="earning"):
            optimizer.learning_rate = 0.1
        return seen, weight.numpy()

    (seen, weight), (expected, stock_weight) = use(ours), use(stock)
    assert seen == expected
    np.testing.assert_allclose(weight, stock_weight, 1e-5)
    assert ours.Adam(**stock.Adam(0.5).get_config()).learning_rate == 0.5


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_subclass_wraps_the_stock_methods(mode):
    def make(base):
        class Mine(base):
            def aggregate_gradients(self, pairs):
                return [
                    (2 * tf.convert_to_tensor(g), v) for g, v in super().aggregate_gradients(pairs)
                ]

            def update_step(self, gradient, variable):
                super().update_step(gradient + 1, variable)
                variable.assign_sub(self.learning_rate * variable)

        schedule = stock.schedules.ExponentialDecay(0.1, 1, 0.5)
        return Mine(schedule, 0.5, weight_decay=0.1, clipnorm=3.0)

    assert_like_stock("keras2", make, ours.SGD, stock.SGD, mode=mode)


def test_fit_with_the_stock_callbacks_and_an_ema_ends_as_stock():
    def fit(family):
        model = training.compiled(keras, family.SGD(0.05, 0.9, use_ema=True, ema_momentum=0.8))
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=9),
        ]
        return training.fit(model, epochs=3, callbacks=callbacks)["lr"], model.get_weights()

    for actual, expected in zip(*(tf.nest.flatten(fit(f)) for f in (ours, stock)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.filterwarnings("error:.*(afresh|Skipping)")
@pytest.mark.parametrize("wrapper", [None, "stock", "ours"])
@pytest.mark.parametrize("name", ["run.keras", "run.weights.h5", "run.h5", "run"])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
def test_each_file_resumes_exactly(name, wrapper, state_dtype, tmp_path):
    if name.endswith(".h5") and wrapper == "stock":
        pytest.skip("that wrapper cannot load these before it is built, with any optimizer")
    wraps = {"stock": keras.mixed_precision.LossScaleOptimizer, "ours": ours.LossScaleOptimizer}

    def make():
        optimizer = ours.AdamW(0.02, state_dtype=state_dtype, lr_map={"head": 0.5})
        model = training.make_model(keras, 512)
        model.compile(wraps[wrapper](optimizer, True, 2.0, 3) if wrapper else optimizer, "mse")
        return model

    model, path = make(), str(tmp_path / name)
    training.fit(model)
    if name in ("run.keras", "run.h5"):
        model.save(path)
        resumed = keras.models.load_model(path)
    else:
        model.save_weights(path)
        (resumed := make()).load_weights(path)
    for each in (model, resumed):
        training.fit(each)
    assert type(training.inner(resumed.optimizer)) is ours.AdamW
    assert bits(resumed.weights) == bits(model.weights)
    assert not wrapper or resumed.optimizer.loss_scale == model.optimizer.loss_scale == 8


def test_a_saved_model_loads(tmp_path):
    model, ids = training.compiled(keras, ours.Adam()), training.make_data(1)[0]
    training.fit(model)
    model.save(tmp_path)
    for loaded in (keras.models.load_model(tmp_path), tf.saved_model.load(tmp_path)):
        np.testing.assert_allclose(loaded(ids), model(ids), 1e-6)  # its graph fuses ops


class Residual(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(4, "tanh")

    def call(self, x):
        return x + self.dense(x)


class Stacked(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = Residual(), Residual()

    def call(self, x):
        return self.second(self.first(x))


def two_towers():
    x = keras.Input((4,))
    return keras.Model(x, keras.layers.Add()([Residual()(Residual()(x)) for _ in range(2)]))


@pytest.mark.filterwarnings("error::UserWarning:tf_optim")
@pytest.mark.parametrize("make", [Stacked, two_towers])
def test_state_and_groups_survive_the_names_that_a_load_gives(make, tmp_path):
    """It drops a subclassed model's prefix, and numbers layers in another order."""
    keras.backend.clear_session()
    model, x, path = make(), np.random.default_rng(0).normal(size=(8, 4)), tmp_path / "run.keras"
    model(x)
    model.compile(ours.AdamW(0.05, groups=tf_optim.layerwise_decay(model, 0.5)), "mse")
    model.fit(x, -x, verbose=0)
    model.save(path)
    keras.backend.clear_session()
    resumed = keras.models.load_model(path, {"Residual": Residual, "Stacked": Stacked})
    for each in (model, resumed):
        each.fit(x, -x, shuffle=False, verbose=0)
    assert bits(resumed.weights) == bits(model.weights)


@pytest.mark.parametrize("module", ["legacy", "keras2", "keras2.addons"])
def test_either_family_may_be_the_first_import(module):
    code = f"import tf_optim.{module}, sys; print('Adam' in vars(sys.modules['tf_optim.keras2']))"
    assert run_python(code).strip() == "True"


def test_the_stock_wrapper_loads_a_state_of_another_length(tmp_path):
    model = training.compiled(
        keras, keras.mixed_precision.LossScaleOptimizer(ours.Adam(use_ema=True))
    )
    swap, path = ours.callbacks.SwapEMAWeights, str(tmp_path / "run.keras")
    training.fit(model, callbacks=[swap()])
    model.save(path)  # with the training weights beside the average
    resumed = keras.models.load_model(path)
    for each in (model, resumed):
        training.fit(each, callbacks=[swap()])
    assert bits(resumed.optimizer.variables) == bits(model.optimizer.variables)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(clone):
    optimizer, variables = ours.Adam(0.1), variables_of("keras2")
    trained(optimizer, variables)
    twin, twins = clone(optimizer), clone(variables)
    np.testing.assert_equal(trained(twin, twins), trained(optimizer, variables))


def test_both_families_of_tf_keras_work_together():
    legacy, variables = tf_optim.legacy, variables_of("keras2")
    assert type(ours.LossScaleOptimizer(legacy.addons.LAMB())) is legacy.LossScaleOptimizer
    assert type(legacy.LossScaleOptimizer(ours.SGD())) is ours.LossScaleOptimizer
    results = []
    for outer, inner in ((ours, legacy), (legacy, ours)):
        wrapper, variables = outer.addons.Lookahead(inner.Adam(), 2), variables_of("keras2")
        wrapper.lr, wrapper.beta_1 = 0.1, 0.5
        wrapper = type(wrapper).from_config(wrapper.get_config())
        results.append(trained(wrapper, variables))
    np.testing.assert_equal(*results)


def test_an_h5_file_of_the_older_family_loads_by_the_plain_name(tmp_path):
    wrapped = keras.mixed_precision.LossScaleOptimizer(tf_optim.legacy.Adam(0.02))
    model = training.compiled(keras, wrapped)
    training.fit(model)
    model.save(path := str(tmp_path / "run.h5"))
    resumed = keras.models.load_model(path, custom_objects={"adam": ours.Adam})
    assert bits(resumed.optimizer.weights) == bits(wrapped.weights)


def test_what_belongs_to_optimizer_v2_is_refused():
    with pytest.raises(TypeError, match=r"`_resource_apply_dense`.*legacy"):
        type("Mine", (ours.SGD,), {"_resource_apply_dense": print})()
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match="legacy"):
        ours.SGD()
    with pytest.raises(ValueError, match="`mesh`"):
        ours.SGD(mesh=1)


SCRIPT = """
import sys
import numpy as np
import tensorflow as tf
from tests import training
import tf_optim

keras, folder = tf.keras, sys.argv[1]
keras.mixed_precision.set_global_policy("mixed_float16")
for name, optimizers in (("stock", keras.optimizers), ("ours", tf_optim)):
    if sys.argv[2] == "start":
        schedule = optimizers.schedules.CosineDecay(0.01, 40)
        optimizer = optimizers.AdamW(schedule, use_ema=True, ema_momentum=0.9)
        model, epochs = training.compiled(keras, optimizer), {"epochs": 2}
    else:
        model = keras.models.load_model(f"{folder}/{name}.keras")
        epochs = {"epochs": 4, "initial_epoch": 2}
        if name == "stock":  # which loses its loss scale
            model.optimizer._loss_scale.current_loss_scale.assign(np.load(f"{folder}/scale.npy"))
    checkpoint = keras.callbacks.ModelCheckpoint(f"{folder}/{name}.keras")
    training.fit(model, 8, callbacks=[checkpoint], **epochs)
    np.savez(f"{folder}/{name}", *model.get_weights())
np.save(f"{folder}/scale", model.optimizer.loss_scale)
print(model.optimizer.inner_optimizer.active_backend, int(model.optimizer.iterations))
"""


def test_a_script_changes_one_import_and_resumes_in_a_new_process(tmp_path):
    legacy_keras = {} if TF_VERSION == (2, 15) else {"TF_USE_LEGACY_KERAS": "1"}
    run_python(SCRIPT, tmp_path, "start", **legacy_keras)
    assert run_python(SCRIPT, tmp_path, "resume", **legacy_keras).split() == ["native", "32"]
    actual, expected = (np.load(tmp_path / f"{name}.npz") for name in ("ours", "stock"))
    for name in expected:  # of updates of about 0.1 in all, from gradients in float16
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-4)
