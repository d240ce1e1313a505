"""`fit`, `train_on_batch` and custom loops."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import models
from tests.harness import BACKENDS, CheckedRun, Run, assert_close, bits, changed, draw, needs_xla

OPTIONS = {"weight_decay": 0.1, "global_clipnorm": 0.5, "epsilon": 1e-4, "backend": "native"}


def assert_same_weights(first, second, tolerance=1e-5):
    for actual, expected in zip(first.get_weights(), second.get_weights(), strict=True):
        assert_close(actual, expected, tolerance)


def custom_loop(model, optimizer):
    x, y = models.data()
    for k in range(0, 32, 8):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tf.constant(x[k : k + 8], tf.int32)) - y[k : k + 8]) ** 2)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return model


@pytest.mark.parametrize(
    "compile_options",
    [
        {"jit_compile": False},
        pytest.param({"jit_compile": True}, marks=needs_xla),
        {"jit_compile": "auto"},
        {"run_eagerly": True},
        {"steps_per_execution": 2},
    ],
    ids=str,
)
def test_fit_equals_a_custom_loop(front_end, keras, compile_options):
    if compile_options.get("jit_compile") == "auto" and front_end.__name__.endswith("legacy"):
        compile_options = {}  # Keras 2 has no "auto", and takes any string as True
    model = models.fit(models.model(keras, front_end.AdamW(0.01, **OPTIONS), **compile_options))
    assert model.optimizer.iterations.numpy() == 4
    assert_same_weights(model, custom_loop(models.model(keras), front_end.AdamW(0.01, **OPTIONS)))


def test_train_on_batch_equals_a_custom_loop(front_end, keras):
    model, (x, y) = models.model(keras, front_end.AdamW(0.01, **OPTIONS)), models.data()
    for k in range(0, 32, 8):
        model.train_on_batch(x[k : k + 8], y[k : k + 8])
    assert_same_weights(model, custom_loop(models.model(keras), front_end.AdamW(0.01, **OPTIONS)))


def test_four_micro_batches_equal_one_large_batch(front_end, keras):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
    options = OPTIONS | {"use_ema": True, "ema_momentum": 0.5}
    with pytest.warns(UserWarning, match="number of updates"):
        accumulating = front_end.AdamW(schedule, gradient_accumulation_steps=4, **options)
    small = models.fit(models.model(keras, accumulating), 8, 96)
    large = models.fit(models.model(keras, front_end.AdamW(schedule, **options)), 32, 96)
    assert small.optimizer.iterations.numpy() == 3
    assert_same_weights(small, large)


def test_averaged_weights_are_swapped_in_and_exactly_back(front_end, keras):
    optimizer = front_end.AdamW(0.05, use_ema=True, ema_momentum=0.5, **OPTIONS)
    variables = (model := models.model(keras)).trainable_variables
    initial = bits(variables)
    optimizer.build(variables)
    optimizer.finalize_variable_values(variables)
    assert not changed(initial, bits(variables))

    custom_loop(model, optimizer)
    trained, averages = bits(variables), bits(optimizer.read_state(v)["average"] for v in variables)
    with pytest.raises(KeyError), optimizer.averaged_weights():
        assert bits(variables) == averages != trained
        raise KeyError
    assert not changed(trained, bits(variables))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_value_read_before_a_step_keeps_its_bits(backend, mode):
    run = Run("Adam", draw(0, [(300,)]), "legacy", mode, backend=backend, use_ema=True)
    run.train([draw(1, [(300,)])])
    variables = [*run.variables, *run.arrays(0).values()]
    read = [variable.read_value() for variable in variables]  # these share the buffers
    before = bits(read)
    run.step(draw(2, [(300,)]))
    assert not changed(before, bits(read))
    assert changed(before, bits(variables)) == [0, 1, 2, 3]


def test_a_variable_can_be_its_own_gradient_and_share_a_buffer(front_end):
    value = tf.ones(300)
    first, second = tf.Variable(value), tf.Variable(value)
    optimizer = front_end.SGD(0.5, backend="native")
    optimizer.apply_gradients([(first, first), (first, second)])
    assert [np.unique(x).tolist() for x in (value, first, second)] == [[1], [0.5], [0.5]]


def test_reads_are_ordered_around_the_step_in_a_graph(front_end):
    variable, optimizer = tf.Variable([0.0]), front_end.SGD(1.0, backend="native")
    optimizer.build([variable])

    @tf.function
    def train():
        seen = tf.TensorArray(tf.float32, 4)
        for k in tf.range(4):
            seen = seen.write(k, variable[0])
            if k != 1:
                optimizer.apply_gradients([(tf.ones(1), variable)])
        return seen.stack(), variable[0]

    seen, last = train()
    assert (seen.numpy().tolist(), last.numpy()) == ([0, -1, -1, -2], -3)


def test_norm_scale_is_read_on_each_step_and_zero_skips(front_end):
    scale, variable = tf.Variable(0.5), tf.Variable([0.0])
    optimizer = front_end.SGD(1.0, norm_scale=scale, backend="native")

    @tf.function
    def step():
        optimizer.apply_gradients([(tf.ones(1), variable)])

    step(), scale.assign(0), step(), scale.assign(2), step()
    assert variable.numpy() == -2.5
    assert (optimizer.iterations.numpy(), optimizer.skipped_steps.numpy()) == (2, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_saturation_does_not_hide_a_nan(backend):
    run = Run("Adam", draw(0, [(2,)]), saturate=1.0, skip_nonfinite=True, backend=backend)
    run.step([np.float32([np.nan, 1])])
    assert run.optimizer.skipped_steps.numpy() == 1


def test_replicas_are_summed_before_clipping(front_end, mirrored_strategy):
    with mirrored_strategy.scope():
        variable = tf.Variable([0.0])
        optimizer = front_end.SGD(1.0, global_clipnorm=1.0, backend="native")

    def apply():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply_gradients([(tf.constant([[10.0], [-9.5]])[replica], variable)])

    mirrored_strategy.run(apply)
    assert [copy.numpy()[0] for copy in variable.values] == [-0.5, -0.5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_variables_on_two_devices_share_one_norm(front_end, backend):
    variables = []
    for device in ("/CPU:0", "/CPU:1"):
        with tf.device(device):
            variables.append(tf.Variable([0.0]))
    optimizer = front_end.SGD(1.0, global_clipnorm=1.0, momentum=0.5, backend=backend)

    def step():
        optimizer.apply_gradients(zip(np.float32([[3], [4]]), variables, strict=True))

    step(), tf.function(step)()
    assert [v.numpy()[0] for v in variables] == pytest.approx([-1.5, -2.0])


def test_settings_can_change_between_steps(front_end):
    run = CheckedRun("Adam", draw(0, [(5,)]), front_end.__name__.split(".")[-1])
    run.step(draw(1, [(5,)]))
    for name, value in {"learning_rate": 0.5, "weight_decay": 0.25, "clipnorm": 0.5}.items():
        setattr(run.optimizer, name, value)
        setattr(run.oracle.options, name, value)
    run.optimizer.beta_1 = run.oracle.hyperparameters["beta_1"] = 0.5
    run.step(draw(2, [(5,)]))
    for name, value in {"amsgrad": True, "use_ema": True, "beta_2": 1.0}.items():
        with pytest.raises(ValueError, match=r"cannot change now|beta_2=1\.0"):
            setattr(run.optimizer, name, value)
    run.step(draw(3, [(5,)]))


def test_optimizer_v2_minimizes_a_callable_with_a_fixed_loss_scale():
    variable = tf.Variable([3.0])
    optimizer = tf_optim.legacy.SGD(0.25, loss_scale_factor=8.0, backend="native")
    optimizer.minimize(lambda: variable**2, [variable])
    assert variable.numpy() == 1.5


def test_a_traced_step_can_return_what_apply_gradients_does(front_end):
    weights, optimizer = tf.Variable([1.0]), front_end.Adam(backend="native")
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), weights)]), autograph=False)
    assert [int(step()) for _ in range(2)] == [1, 2]
