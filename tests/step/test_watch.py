"""`gradient_norms`, and the warnings about a run that goes wrong."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.harness import BACKENDS, Run, warnings_of
from tf_optim._state import stats

WEIGHTS = {"good": np.ones(3, "float32"), "bad": np.ones((2, 2), "float32")}
FINE = [np.float32([3, 0, 4]), np.full((2, 2), 0.5, "float32")]
NAN = [FINE[0], FINE[1] * np.nan]
MODES = ["eager", "graph", "xla"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", MODES)
def test_norms_are_of_the_latest_call(front, backend, mode):
    options = {"backend": backend, "global_clipnorm": 0.1, "loss_scale_factor": 4.0}
    run = Run("Adam", WEIGHTS, front, mode, **options)
    assert run.optimizer.gradient_norms() == {}
    assert run.train([FINE]).optimizer.gradient_norms() == {"good": 1.25, "bad": 0.25}
    norms = run.train([NAN]).optimizer.gradient_norms()
    assert norms["good"] == 1.25 and np.isnan(norms["bad"])
    with pytest.warns(UserWarning, match="do not exist"):
        assert run.train([[None, FINE[1]]]).optimizer.gradient_norms() == {"bad": 0.25}
    run.optimizer.reset_state()
    assert run.optimizer.gradient_norms() == {}


@pytest.mark.parametrize("skips", [False, True])
def test_norms_under_accumulation_are_of_the_mean_so_far(skips):
    run = Run("SGD", WEIGHTS, mode="graph", gradient_accumulation_steps=3, skip_nonfinite=skips)
    for factor, mean in ((1, 1), (3, 2), (5, 3), (7, 7)):
        run.step([gradient * factor for gradient in FINE])
        assert run.optimizer.gradient_norms() == pytest.approx({"good": 5 * mean, "bad": mean})


def test_variables_that_share_a_path_are_told_apart():
    variables, optimizer = [tf.Variable(1.0), tf.Variable(1.0)], tf_optim.legacy.SGD()
    optimizer.apply_gradients(zip([tf.constant(2.0), tf.constant(-3.0)], variables, strict=True))
    assert optimizer.gradient_norms() == {"Variable": 2, "Variable (2)": 3}


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_is_warned_once_for_each_streak(front, mode, monkeypatch):
    run, looks = Run("Adam", WEIGHTS, front, mode, skip_nonfinite=True), []
    look = stats.GradientStats.warn_of_skips
    monkeypatch.setattr(stats.GradientStats, "warn_of_skips", lambda self: looks.append(look(self)))
    with warnings_of("in a row") as texts:
        run.train([FINE] * 120)
        assert len(looks) == 2
        run.train([*[NAN] * 49, FINE] * 2)
    assert not texts
    for _ in range(2):
        with warnings_of("in a row") as texts:
            run.train([*[NAN] * 50, FINE])
        assert len(texts) == 1 and "not finite for 'bad'." in texts[0]
    with warnings_of("in a row") as texts:
        run.train([NAN] * 160)
    assert len(texts) == 1


def with_a_nan_gradient(keras, optimizer, **options):
    """The loss is finite, but the slope of a root at 0 is not."""

    class Root(keras.layers.Layer):
        def build(self, shape):
            self.zero = self.add_weight(name="zero", shape=(), initializer="zeros")

        def call(self, x):
            return x + tf.sqrt(tf.abs(self.zero))

    model = keras.Sequential([training.make_model(keras), Root(name="root")])
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"steps_per_execution": 25}])
def test_fit_warns_by_its_end(front_end, keras, options):
    model = with_a_nan_gradient(keras, front_end.Adam(global_clipnorm=1.0), **options)
    with warnings_of("in a row") as texts:
        # tf_keras tells only a callback that `fit` ends.
        callbacks = [front_end.callbacks.OptimizerLogger()] * (front_end is tf_optim.legacy)
        assert np.isfinite(training.fit(model, 50, callbacks=callbacks)["loss"])
    assert len(texts) == 1 and "root/zero'." in texts[0]


def test_fit_warns_on_two_replicas_and_with_a_loss_scale(front_end, keras, mirrored_strategy):
    with mirrored_strategy.scope():
        model = with_a_nan_gradient(keras, front_end.LossScaleOptimizer(front_end.Adam()))
    with warnings_of("in a row") as texts:
        training.fit(model, 60)
    assert len(texts) == 1 and "root/zero'." in texts[0]
    assert sum(map(np.isnan, model.optimizer.gradient_norms().values())) == 1


def test_the_stock_loss_scaler_is_not_silent_either(front_end, keras):
    model = with_a_nan_gradient(keras, keras.mixed_precision.LossScaleOptimizer(front_end.Adam()))
    with pytest.warns(UserWarning, match="tf_optim.LossScaleOptimizer`, which names"):
        training.fit(model, 50)


def test_a_streak_that_has_ended_is_still_named(front):
    run = Run("SGD", WEIGHTS, front, skip_nonfinite=True).build()

    @tf.function
    def many():
        for k in tf.range(60):
            run.apply([tf.constant(FINE[0]), tf.where(k < 55, NAN[1], FINE[1])])

    many()
    with pytest.warns(UserWarning, match="not finite for 'bad'"):
        run.optimizer.finalize_variable_values(run.variables)


@pytest.mark.parametrize(
    "options", [{"lazy": True}, {"groups": [{"match": "table", "lazy": True}]}]
)
def test_a_lazy_table_with_a_dense_gradient_warns_once(front_end, keras, options):
    for regulariser, count in ((None, 0), ("l2", 1)):
        table = keras.layers.Embedding(12, 4, embeddings_regularizer=regulariser, name="table")
        model = keras.Sequential(
            [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        )
        model.compile(front_end.Adam(**options), "mse", run_eagerly=True)
        with warnings_of("table/embeddings.* are lazy") as texts:
            training.fit(model)
        assert len(texts) == count
