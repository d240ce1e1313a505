"""Our legacy classes as OptimizerV2s: hyperparameters, slots, and TensorFlow 1's graphs."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import run_python
from tests.keras.subclasses import assert_same_training, gradients, trained, variables_of
from tf_optim._base import front_ends

keras = importlib.import_module(front_ends.legacy_package())
stock, ours = keras.optimizers.legacy, tf_optim.legacy
CLASSES = {
    "Adam": {"amsgrad": True},
    "SGD": {"momentum": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {},
    "Ftrl": {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1, "beta": 0.1},
}


def both(name, **options):
    return [getattr(f, name)(0.05, **CLASSES[name], **options) for f in (ours, stock)]


@pytest.mark.parametrize("name", CLASSES)
def test_slots_have_the_stock_names_and_values(name):
    runs = [(optimizer, variables_of("legacy")) for optimizer in both(name)]
    assert_same_training(*(trained(*run) for run in runs), 1e-4)
    (optimizer, variables), (reference, twins) = runs
    assert isinstance(optimizer, type(reference))
    assert sorted(optimizer.get_slot_names()) == sorted(reference.get_slot_names())
    for slot in reference.get_slot_names():
        actual, expected = (
            optimizer.get_slot(variables[1], slot),
            reference.get_slot(twins[1], slot),
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, err_msg=slot)
    with pytest.raises(KeyError):
        optimizer.get_slot(twins[1], slot)


def test_released_slot_names_still_work():
    optimizer, variables = both("RMSprop")[0], variables_of("legacy")
    optimizer.build(variables)
    for released, name in (("v", "rms"), ("mean", "mg")):
        assert optimizer.get_slot(variables[0], released) is optimizer.get_slot(variables[0], name)


SETTERS = {
    "set_value": lambda o, name, value: keras.backend.set_value(getattr(o, name), value),
    "_set_hyper": lambda o, name, value: o._set_hyper(name, value),
    "attribute": setattr,
}


@pytest.mark.parametrize("setter", SETTERS)
def test_a_step_that_was_traced_with_roots_refuses_another_power(setter):
    optimizer, variable = ours.Ftrl(0.1), tf.Variable([1.0])

    def step():
        optimizer.apply_gradients([(tf.ones(1), variable)])

    traced = tf.function(step)
    traced()
    SETTERS[setter](optimizer, "learning_rate_power", -0.25)
    before = variable.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match="`learning_rate_power` has changed"):
        traced()
    assert variable.numpy() == before
    tf.function(step)()
    assert variable.numpy() != before


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.parametrize("name", CLASSES)
def test_every_hyperparameter_can_change_under_a_traced_step(name, setter):
    def run(optimizer):
        variables = variables_of("legacy")

        @tf.function(autograph=False)
        def step(grads):
            optimizer.apply_gradients(zip(grads, variables, strict=True))

        step(gradients(0))
        for hyper in hypers:
            value = float(optimizer._get_hyper(hyper) * tf.constant(0.5))
            SETTERS[setter](optimizer, hyper, value)
            assert optimizer.get_config()[hyper] == pytest.approx(value)
        step(gradients(1))
        return [variable.numpy() for variable in variables], optimizer._decayed_lr(tf.float32)

    optimizer, reference = both(
        name, decay=0.2, **{"learning_rate_power": -0.4} if name == "Ftrl" else {}
    )
    hypers = [h for h in reference._hyper if h != "decay"]  # of which stock ignores a change
    (actual, rate), (expected, stock_rate) = run(optimizer), run(reference)
    assert_same_training(actual, expected, 1e-4)
    assert float(rate) == pytest.approx(float(stock_rate))


def test_old_spellings_are_taken_as_in_stock():
    with pytest.warns(UserWarning, match="lr"):
        optimizer = ours.Adam(learning_rate=0.1, lr=0.5)
    optimizer.set_weights([])
    assert optimizer.lr.numpy() == optimizer.learning_rate.numpy() == 0.5


@pytest.mark.parametrize("options", [{}, {"clipnorm": 1.0, "decay": 0.1}])
def test_a_session_trains_and_resumes(options, tmp_path):
    def run(cls, path=None):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            table, kernel, bias = variables = variables_of("legacy")
            loss = tf.reduce_sum(tf.sin(tf.gather(table, [0, 1, 2, 3, 4, 5])))
            optimizer = cls(0.05, **options)
            step = optimizer.minimize(
                lambda: tf.reduce_sum(tf.sin(kernel + bias)) + tf.reduce_sum(tf.sin(table)),
                variables,
            )
            other = optimizer.get_updates(loss, [table])
            checkpoint = tf.train.Checkpoint(optimizer=optimizer, variables=variables)
            if path:
                checkpoint.restore(path).assert_consumed().run_restore_ops()
            else:
                session.run(tf.compat.v1.global_variables_initializer())
                for _ in range(3):
                    session.run(step)
                path = checkpoint.save(tmp_path / cls.__module__)
            session.run(other)
            assert session.run(optimizer.iterations) == 4
            return session.run(variables), path

    actual, path = run(ours.Adam)
    assert_same_training(actual, run(stock.Adam)[0])
    np.testing.assert_equal(run(ours.Adam, path)[0], actual)


def test_fit_works_with_eager_execution_turned_off(tmp_path):
    code = """
        import importlib, sys
        import numpy as np, tensorflow as tf
        tf.compat.v1.disable_eager_execution()
        import tf_optim
        from tests import training
        from tf_optim._base import front_ends

        keras = importlib.import_module(front_ends.legacy_package())
        family = tf_optim.legacy, keras.optimizers.legacy
        ours, stock = models = [training.compiled(keras, each.Adam(0.05)) for each in family]
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        for model in models:
            training.fit(model, epochs=2, callbacks=[halve])
        for actual, expected in zip(ours.get_weights(), stock.get_weights()):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        ours.save(sys.argv[1])
        resumed = keras.models.load_model(sys.argv[1])
        training.fit(ours), training.fit(resumed)
        np.testing.assert_equal(resumed.get_weights(), ours.get_weights())
        print(keras.backend.get_value(resumed.optimizer.iterations), ours.optimizer.active_backend)
    """
    assert run_python(code, tmp_path / "run.h5").split() == ["12", "native"]


def test_the_odd_arguments_of_the_stock_classes():
    legacy = tf_optim.legacy
    assert float(legacy.Nadam(schedule_decay=0.2).decay) == pytest.approx(0.2)
    assert legacy.RMSprop(epsilon=0).epsilon == legacy.Adam(epsilon=0).epsilon == 1e-7
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        real, imaginary = tf.Variable([1.0, 2.0]), tf.Variable([1j, 2j])
        ftrl, sgd = legacy.Ftrl(3.0, learning_rate_power=-0.0), legacy.SGD(0.5, 0.9)
        steps = [o.apply_gradients([(1 * v, v)]) for o, v in ((ftrl, real), (sgd, imaginary))]
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(steps)
        np.testing.assert_allclose(session.run(real), [-3, -6])
        np.testing.assert_allclose(session.run(sgd.get_slot(imaginary, "momentum")), [-0.5j, -1j])
