"""MirroredStrategy on two logical CPUs."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests import training as models
from tests.harness import first_average
from tests.step import scenarios
from tests.step.scenarios import by_fit, by_loop, on_one_device

graph_and_eager = pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])


@pytest.fixture
def name(front_end):
    return front_end.__name__.rpartition(".")[2]


def apply_per_replica(strategy, optimizer, variable, gradients, eager=False):
    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply_gradients([(gradients[int(tf.get_static_value(replica))], variable)])

    (strategy.run if eager else tf.function(strategy.run, autograph=False))(step)


def copies(variable):
    return [copy.numpy() for copy in getattr(variable, "_value", variable).values]


def assert_replicas_agree(model, optimizer):
    state = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    for variable in [*model.weights, *state]:
        models.assert_same(*copies(variable))


@graph_and_eager
def test_loop_equals_one_device(name, mirrored_strategy, eager):
    model, optimizer = scenarios.create(name, mirrored_strategy, scaled=True)
    models.loop(model, optimizer, scenarios.BATCHES, mirrored_strategy, eager=eager)
    assert_replicas_agree(model, optimizer)
    models.assert_close(models.snapshot(model, optimizer), on_one_device(by_loop, name))


@graph_and_eager
def test_fit_equals_one_device(name, mirrored_strategy, eager):
    mirrored = by_fit(name, mirrored_strategy, run_eagerly=eager)
    assert mirrored["iterations"] == scenarios.BATCHES
    models.assert_close(mirrored, on_one_device(by_fit, name))


def test_clipping_follows_the_sum(front_end, mirrored_strategy):
    with mirrored_strategy.scope():
        weight = tf.Variable(0.0)
        optimizer = front_end.SGD(1.0, global_clipnorm=1.0, backend="native")
    apply_per_replica(mirrored_strategy, optimizer, weight, [tf.constant(10.0), tf.constant(-9.5)])
    assert copies(weight) == [-0.5, -0.5]
    assert optimizer.grad_norm.numpy() == 0.5


@graph_and_eager
def test_lazy_rows_are_those_that_any_replica_lists(front_end, mirrored_strategy, eager):
    with mirrored_strategy.scope():
        table = tf.Variable(tf.ones([4, 1]))
        optimizer = front_end.SGD(0.5, weight_decay=1.0, lazy=True, backend="native")
    gradients = [
        tf.IndexedSlices(tf.ones([len(ids), 1]), tf.constant(ids), tf.constant([4, 1]))
        for ids in ([2, 0, 2], [2])
    ]
    apply_per_replica(mirrored_strategy, optimizer, table, gradients, eager)
    models.assert_same(copies(table), [[[0], [1], [-1], [1]]] * 2)


@graph_and_eager
@pytest.mark.parametrize("bad", [0, 1])
def test_an_overflow_on_one_replica_is_skipped_on_all(front_end, mirrored_strategy, eager, bad):
    with mirrored_strategy.scope():
        weight = tf.Variable(1.0)
        optimizer = front_end.LossScaleOptimizer(front_end.Adam(backend="native"), initial_scale=8)
    gradients = [tf.constant(np.inf if replica == bad else 1.0) for replica in (0, 1)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*first replica")
        apply_per_replica(mirrored_strategy, optimizer, weight, gradients, eager)
    scale = getattr(optimizer, "dynamic_scale", None)
    assert copies(optimizer._loss_scale.current_loss_scale if scale is None else scale) == [4, 4]
    assert copies(weight) == [1, 1]
    assert copies(optimizer.skipped_steps) == [1, 1]


@pytest.mark.skipif("keras3" not in scenarios.FRONT_ENDS, reason="needs Keras 3")
def test_the_stock_wrapper_is_refused_where_replicas_decide_apart(mirrored_strategy, monkeypatch):
    """So do GPUs under XLA, which never merge."""
    keras, inner = scenarios.packages("keras3")[1], scenarios.packages("keras3")[0].SGD
    monkeypatch.setattr(mirrored_strategy.extended, "_use_merge_call", lambda: False)
    with mirrored_strategy.scope():
        weight, optimizer = keras.Variable(1.0), keras.optimizers.LossScaleOptimizer(inner())
        optimizer.build([weight])
    with pytest.raises(ValueError, match=r"Use tf_optim\.LossScaleOptimizer"):
        apply_per_replica(mirrored_strategy, optimizer, weight, tf.unstack([1.0, np.inf]))
    assert copies(weight) == [1, 1]


def test_the_stock_wrapper_cannot_corrupt_the_weights(front_end, keras, name, mirrored_strategy):
    with mirrored_strategy.scope():
        weight = (keras.Variable if name == "keras3" else tf.Variable)(1.0)
        inner = front_end.Adam(0.25, use_ema=True, backend="native")
        optimizer = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8.0)
        if name == "keras3":
            optimizer.build([weight])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        apply_per_replica(mirrored_strategy, optimizer, weight, tf.unstack([1.0, np.inf]))
    # tf_keras's wrapper sums the replicas before it looks, so there is nothing to warn of.
    warned = any("only tf_optim.LossScaleOptimizer" in str(w.message) for w in caught)
    assert warned == (name == "keras3")
    assert copies(weight) == [1, 1]
    apply_per_replica(mirrored_strategy, optimizer, weight, tf.unstack([1.0, 1.0]))
    t = 2 if name == "keras2" else 1  # that wrapper counts the skipped step
    moved = 0.25 * 0.1 / (1 - 0.9**t) * ((1 - 0.999**t) / 0.001) ** 0.5
    np.testing.assert_allclose(copies(weight), 1 - moved, rtol=1e-4)
    assert inner.read_state(weight)["average"] == first_average(name, 1.0, copies(weight)[0])
    assert copies(optimizer.iterations) == [t, t]


@pytest.mark.parametrize("direction", [1, -1], ids=["two_then_one", "one_then_two"])
def test_a_checkpoint_resumes_on_another_number_of_replicas(
    name, mirrored_strategy, tmp_path, direction
):
    first, second = [mirrored_strategy, None][::direction]
    model, optimizer = scenarios.create(name, first, scaled=True)
    models.loop(model, optimizer, 3, first)
    path = tf.train.Checkpoint(model=model, optimizer=optimizer).write(f"{tmp_path}/run")
    model, optimizer = scenarios.create(name, second, scaled=True)
    status = tf.train.Checkpoint(model=model, optimizer=optimizer).read(path)
    models.loop(model, optimizer, scenarios.BATCHES, second, start=3)
    status.assert_consumed()
    models.assert_close(models.snapshot(model, optimizer), on_one_device(by_loop, name))


@graph_and_eager
def test_what_is_set_before_the_build_reaches_every_replica(name, mirrored_strategy, eager):
    model, optimizer = scenarios.create(name, mirrored_strategy)
    optimizer.set_lr_scale("body", 0.0)
    before = model.get_layer("body").get_weights()
    models.loop(model, optimizer, 2, mirrored_strategy, eager=eager)
    assert_replicas_agree(model, optimizer)
    models.assert_same(model.get_layer("body").get_weights(), before)


@graph_and_eager
def test_weights_loaded_before_the_build_reach_every_replica(mirrored_strategy, eager):
    if "keras3" not in scenarios.FRONT_ENDS:
        pytest.skip("needs Keras 3")
    model, optimizer = scenarios.create("keras3")
    models.loop(model, optimizer, 3, eager=True)
    weights, saved = model.get_weights(), {}
    optimizer.save_own_variables(saved)
    model, optimizer = scenarios.create("keras3", mirrored_strategy)
    model.set_weights(weights)
    optimizer.load_own_variables(saved)
    models.loop(model, optimizer, scenarios.BATCHES, mirrored_strategy, start=3, eager=eager)
    assert_replicas_agree(model, optimizer)
    models.assert_close(models.snapshot(model, optimizer), on_one_device(by_loop, "keras3"))


def test_random_rounding_and_constraints_keep_replicas_identical(
    front_end, keras, mirrored_strategy
):
    with mirrored_strategy.scope():
        model = keras.Sequential([keras.Input((3,), dtype="int32")])
        ball = front_end.constraints.L1Ball(50.0)
        model.add(keras.layers.Embedding(12, 512, embeddings_constraint=ball))
        model.add(keras.layers.Flatten())
        model.add(keras.layers.Dense(1, dtype="bfloat16"))
        optimizer = front_end.Adam(state_dtype="int8", use_ema=True, backend="native")
    models.loop(model, optimizer, 3, mirrored_strategy)
    assert_replicas_agree(model, optimizer)
    assert 49.99 < np.abs(model.get_weights()[0]).sum(dtype="float64") <= 50


def test_a_wrapper_made_outside_the_scope_adapts_once_per_step(front_end, mirrored_strategy):
    with mirrored_strategy.scope():
        weight, inner = tf.Variable(1.0), front_end.SGD(backend="native")
    optimizer = front_end.LossScaleOptimizer(inner, initial_scale=8)
    apply_per_replica(mirrored_strategy, optimizer, weight, tf.unstack([np.inf, 1.0]))
    scale = optimizer.loss_scale if hasattr(optimizer, "minimize") else optimizer.dynamic_scale
    assert scale.numpy() == 4


def test_a_variable_that_takes_its_gradient_gets_the_largest(front_end, mirrored_strategy):
    """As the running maxima of Keras's float8 layers do."""
    with mirrored_strategy.scope():
        maxima, optimizer = tf.Variable([0.0, 0.0]), front_end.SGD(backend="native")
    maxima.overwrite_with_gradient = True
    apply_per_replica(mirrored_strategy, optimizer, maxima, tf.unstack([[1.0, 4.0], [3.0, 2.0]]))
    models.assert_same(copies(maxima), [[3, 4]] * 2)


def test_central_storage_updates_its_one_copy_once(front_end):
    strategy = tf.distribute.experimental.CentralStorageStrategy(["/CPU:0", "/CPU:1"], "/CPU:0")
    with strategy.scope():
        weight, optimizer = tf.Variable(0.0), front_end.SGD(1.0, backend="native")
    apply_per_replica(strategy, optimizer, weight, tf.unstack([1.0, 2.0]))
    assert (weight.numpy(), optimizer.iterations.numpy()) == (-3, 1)


def test_a_step_outside_strategy_run_is_refused(front_end, mirrored_strategy):
    with mirrored_strategy.scope():
        weight, optimizer = tf.Variable(1.0), front_end.SGD()
    with pytest.raises(RuntimeError, match=r"inside `strategy\.run`"):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert copies(weight) == [1, 1]
