"""Subclasses of our Keras 3 optimizers give what the same subclasses of Keras's give."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.harness import needs_keras3, new_variable
from tests.keras.subclasses import assert_like_stock, assert_same_training, trained, variables_of

pytestmark = needs_keras3


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


class Centralised:
    def update_step(self, gradient, variable, learning_rate):
        gradient = tf.convert_to_tensor(gradient)
        super().update_step(gradient - tf.reduce_mean(gradient), variable, learning_rate)


class SlowVectors:
    def update_step(self, gradient, variable, learning_rate):
        factor = 0.25 if len(variable.shape) == 1 else 1.0
        super().update_step(gradient, variable, learning_rate * factor)


class Shrinking:
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate)
        self.assign(variable, variable * 0.9)


class OwnClip:
    def _clip_gradients(self, grads):
        return [tf.clip_by_value(g, -0.1, 0.4) for g in super()._clip_gradients(grads)]


class OwnNorm:
    def _clip_by_norm(self, values):
        return tf.clip_by_value(values, -0.2, 0.3)


class OwnDecay:
    def _apply_weight_decay(self, variables):
        super()._apply_weight_decay(variables[1:])


class HalfRate:
    def _backend_update_step(self, grads, variables, learning_rate):
        super()._backend_update_step(grads, variables, learning_rate / 2)


class Shifted:
    def _backend_apply_gradients(self, grads, variables):
        super()._backend_apply_gradients([tf.add(g, 0.5) for g in grads], variables)


class ShiftedInApply:
    def apply(self, grads, trainable_variables=None):
        super().apply([tf.add(g, 0.5) for g in grads], trainable_variables)


class MatricesDecay:
    def _use_weight_decay(self, variable):
        return len(variable.shape) > 1


class OwnSchedule:
    def _get_current_learning_rate(self):
        return super()._get_current_learning_rate() / tf.cast(self.iterations + 1, "float32")


HOOKED = [Centralised, SlowVectors, Shrinking, OwnClip, OwnNorm, OwnDecay, HalfRate]
FUSED = [Shifted, ShiftedInApply, MatricesDecay, OwnSchedule]


def maker(mixin, **options):
    options = {"learning_rate": 0.05, "weight_decay": 0.3, "clipnorm": 3.0} | options
    return lambda base: type("Mine", (mixin, base), {})(**options)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("mixin", HOOKED + FUSED)
def test_an_override_is_called_as_in_stock(keras, mixin, mode):
    bases = tf_optim.keras3.AdamW, keras.optimizers.AdamW
    optimizer = assert_like_stock("keras3", maker(mixin), *bases, mode=mode)
    assert optimizer.active_backend == ("hooks" if mixin in HOOKED else "native")
    why = next(name for name in vars(mixin) if not name.startswith("__"))
    assert (why in optimizer.summary(lambda _: None)) == (mixin in HOOKED)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Lion", "Ftrl", "Adafactor"])
def test_super_applies_each_rule(keras, name):
    bases = getattr(tf_optim.keras3, name), getattr(keras.optimizers, name)
    assert_like_stock("keras3", maker(Centralised), *bases, tolerance=1e-4)


def test_a_hook_is_compiled_by_xla(keras):
    bases = tf_optim.keras3.AdamW, keras.optimizers.AdamW
    assert_like_stock("keras3", maker(SlowVectors), *bases, mode="xla")


def test_a_hook_that_only_calls_super_changes_nothing_on_two_replicas(keras, mirrored_strategy):
    class Passing(tf_optim.keras3.AdamW):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    options = training.EVERYTHING | {"backend": "auto"}
    plain = training.compiled(keras, tf_optim.keras3.AdamW(**options))
    with mirrored_strategy.scope():
        hooked = training.compiled(keras, Passing(**options))
    training.fit(plain), training.fit(hooked)
    training.assert_close(*(training.snapshot(m, m.optimizer) for m in (hooked, plain)))


@pytest.mark.parametrize("mixin", [Shifted, ShiftedInApply, Centralised])
def test_an_override_inside_our_wrapper_sees_unscaled_gradients(keras, mixin):
    wrapper = tf_optim.keras3.LossScaleOptimizer(maker(mixin)(tf_optim.keras3.AdamW), 8.0)
    stock = keras.optimizers.LossScaleOptimizer(maker(mixin)(keras.optimizers.AdamW), 8.0)
    runs = [trained(each, variables_of("keras3"), sparse=False) for each in (wrapper, stock)]
    assert_same_training(*runs)


def test_state_beside_a_built_in_rule_is_saved(keras, tmp_path):
    class Counting(tf_optim.keras3.Adam):
        def build(self, variables):
            super().build(variables)
            self.count = self.add_variable((), name="count")
            self.peaks = [self.add_variable_from_reference(v, "peak") for v in variables]

    model = training.compiled(keras, Counting())
    training.fit(model, 1)
    assert model.optimizer.active_backend == "native"
    model.optimizer.count.assign(7)
    model.optimizer.peaks[-1].assign([3])
    model.save(tmp_path / "run.keras")
    loaded = keras.models.load_model(tmp_path / "run.keras", {"Counting": Counting}).optimizer
    assert (loaded.count.numpy(), loaded.peaks[-1].numpy()) == (7, [3])


def test_stock_spellings_are_taken():
    optimizer = tf_optim.keras3.SGD(1.0, ema_momentum=None, clipvalue=float("inf"))
    variable = new_variable("keras3", "w", np.zeros(2, np.float32))
    optimizer.build(var_list=[variable])
    optimizer.apply([tf.constant([1e30, -2.0])])
    np.testing.assert_array_equal(variable.numpy(), np.float32([-1e30, 2]))


def test_our_wrapper_takes_a_stock_wrappers_config_and_an_inner_factor(keras):
    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.05), 8.0, 2)
    wrapper = tf_optim.keras3.LossScaleOptimizer.from_config(stock.get_config())
    inner = tf_optim.keras3.Adam(0.05, loss_scale_factor=4.0)
    expected = trained(stock, variables_of("keras3"), sparse=False)
    for each in (wrapper, tf_optim.keras3.LossScaleOptimizer(inner, 8.0, 2)):
        assert_same_training(trained(each, variables_of("keras3"), sparse=False), expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_ours_work_in_a_multi_optimizer(keras, wrapped):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("needs a later Keras")

    def run(family):
        routes = keras.optimizers.OptimizerMap(family.Adam(0.05), {".*head.*": family.SGD(0.1)})
        optimizer = keras.optimizers.MultiOptimizer(routes)
        model = training.compiled(
            keras, family.LossScaleOptimizer(optimizer) if wrapped else optimizer
        )
        model.get_layer("table").trainable = False  # Keras squares repeated ids separately
        training.fit(model, 3)
        return model, optimizer

    (ours, multi), (stock, _) = run(tf_optim.keras3), run(keras.optimizers)
    for actual, expected in zip(ours.weights, stock.weights, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)
    assert [int(each.iterations.numpy()) for each in multi.optimizers] == [3, 3]
