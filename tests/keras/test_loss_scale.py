import json

import numpy as np
import pytest
import tensorflow as tf

from tests import training as models
from tf_optim._checkpoint import saving

M = float(np.finfo(np.float32).max)
every_backend = pytest.mark.parametrize("backend", ["native", "portable"])


def is_legacy(optimizer):
    return hasattr(optimizer, "minimize")


def scale_of(optimizer):
    return float(
        (optimizer.loss_scale if is_legacy(optimizer) else optimizer.dynamic_scale).numpy()
    )


def state_of(optimizer):
    variables = optimizer.variables() if is_legacy(optimizer) else optimizer.variables
    return [variable.numpy() for variable in variables]


def descend(optimizer, weight, gradient):
    """A step on a loss whose true gradient is `gradient`."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * gradient)
        scaled = loss if is_legacy(optimizer) else optimizer.scale_loss(loss)
    if is_legacy(optimizer):
        optimizer.minimize(loss, [weight], tape=tape)
    else:
        optimizer.apply(tape.gradient(scaled, [weight]), [weight])


@pytest.mark.parametrize(
    ("start", "growth_steps", "backoff_steps", "steps", "scales"),
    [  # from TensorFlow 1's loss_scale_manager_test.py; F is a finite step and X one that is not
        (1, 2, 2, "FFFFFF", [1, 2, 2, 4, 4, 8]),
        (1024, 2, 2, "XXXXXX", [1024, 512, 512, 256, 256, 128]),
        (16, 2, 2, "X" * 10, [16, 8, 8, 4, 4, 2, 2, 1, 1, 1]),
        (4, 2, 2, "XXFFFXFXFFFX", [4, 2, 2, 4, 4, 4, 4, 2, 2, 4, 4, 4]),
        (1, 1, 1, "FFFXFF", [2, 4, 8, 4, 8, 16]),
        (32, 2, 1, "FXFXFXF", [32, 16, 16, 8, 8, 4, 4]),
        (1, 2, 2, "FFFXFX", [1, 2, 2, 2, 2, 1]),
        (M / 4, 2, 2, "FFFFFF", [M / 4, M / 2, M / 2, M, M, M]),
    ],
)
def test_reference_scales(front_end, start, growth_steps, backoff_steps, steps, scales):
    optimizer = front_end.LossScaleOptimizer(
        front_end.SGD(1.0, backend="native"),
        initial_scale=start,
        dynamic_growth_steps=growth_steps,
        backoff_steps=backoff_steps,
    )
    weight, seen = tf.Variable(0.0), []
    for step in steps:
        descend(optimizer, weight, 0.5 if step == "F" else np.nan)
        seen.append(scale_of(optimizer))
    assert seen == scales
    assert optimizer.iterations.numpy() == steps.count("F")
    assert optimizer.skipped_steps.numpy() == steps.count("X")
    assert weight.numpy() == pytest.approx(-0.5 * steps.count("F"))


def test_other_ratios(front_end):
    optimizer = front_end.LossScaleOptimizer(
        front_end.SGD(), initial_scale=8, dynamic_growth_steps=1, growth_ratio=3, backoff_ratio=0.25
    )
    weight = tf.Variable(0.0)
    descend(optimizer, weight, 1.0)
    assert scale_of(optimizer) == 24
    descend(optimizer, weight, np.inf)
    assert scale_of(optimizer) == 6


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_overflow_in_fit_changes_only_the_scale(front_end, keras, jit_compile):
    inner = front_end.Adam(0.01, use_ema=True, backend="native")
    optimizer = front_end.LossScaleOptimizer(inner, initial_scale=256)
    with models.mixed_float16(keras):
        model = models.compiled(keras, optimizer, jit_compile=jit_compile)
    assert model.optimizer is optimizer
    ids, targets = models.make_data(1)
    losses = [model.train_on_batch(ids, targets) for _ in range(5)]
    assert losses[-1] < losses[0]
    before = models.snapshot(model, optimizer)
    model.train_on_batch(ids, targets * np.inf)
    models.assert_same(models.snapshot(model, optimizer), before)
    assert before["iterations"] == 5
    assert scale_of(optimizer) == 128


@every_backend
def test_a_changing_scale_leaves_the_result_as_it_is(front_end, keras, backend):
    """Scales are powers of two, and this one changes between the micro-steps of one update."""
    results = []
    for scaled in (False, True):
        optimizer = front_end.AdamW(**models.EVERYTHING | {"backend": backend})
        if scaled:
            optimizer = front_end.LossScaleOptimizer(optimizer, dynamic_growth_steps=1)
        model = models.make_model(keras)
        models.loop(model, optimizer, 5, eager=True)
        results.append(models.snapshot(model, optimizer) | {"norm": optimizer.grad_norm.numpy()})
    assert scale_of(optimizer) == 2**20
    models.assert_same(*results)


@every_backend
@pytest.mark.parametrize(
    ("option", "gradient"),
    [
        ({"zero_infs": True}, np.inf),
        ({"zero_nans": True}, np.nan),
        ({"saturate": 100.0}, -np.inf),
        ({"clipvalue": 1.0}, np.inf),
        ({"norm_scale": 0.0}, np.inf),
    ],
)
def test_conditioning_cannot_hide_an_overflow(front_end, backend, option, gradient):
    inner = front_end.SGD(backend=backend, **option)
    optimizer, weight = front_end.LossScaleOptimizer(inner, initial_scale=8), tf.Variable([1.0, 1])
    descend(optimizer, weight, [1.0, gradient])
    assert [*weight.numpy(), scale_of(optimizer), optimizer.iterations.numpy()] == [1, 1, 4, 0]


@pytest.mark.parametrize("dynamic", [True, False])
def test_tf_keras_gradients_are_unscaled_once(front_end, dynamic):
    if not hasattr(front_end.SGD, "minimize"):
        pytest.skip("Keras 3 has no `get_unscaled_gradients`")
    optimizer = front_end.LossScaleOptimizer(front_end.SGD(1.0, backend="native"), dynamic, 16)
    weight = tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = optimizer.get_scaled_loss(3 * weight)
    gradients = optimizer.get_unscaled_gradients(tape.gradient(loss, [weight]))
    optimizer.apply_gradients(zip(gradients, [weight], strict=True))
    assert weight == -3
    optimizer.minimize(lambda: 3 * weight, [weight])
    assert weight == -6
    optimizer.minimize(lambda: np.inf * weight, [weight])
    assert [weight, scale_of(optimizer)] == [-6, 8 if dynamic else 16]


def test_the_config_is_json_and_round_trips(front_end, keras):
    policy = {"initial_scale": 64, "dynamic_growth_steps": 3, "growth_ratio": 4}
    policy |= {"backoff_ratio": 0.25, "backoff_steps": 2}
    optimizer = front_end.LossScaleOptimizer(front_end.Adam(0.5, lr_map={"a": 2}), **policy)
    config = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    revived = keras.optimizers.deserialize(config)
    assert (type(revived), type(revived.inner_optimizer)) == (type(optimizer), front_end.Adam)
    assert revived.get_config() == optimizer.get_config()
    assert policy.items() <= revived.get_config().items()


def test_the_wrapper_offers_what_the_optimizer_does(front_end):
    inner = front_end.Adam(1.0, use_ema=True, backend="native")
    optimizer, weight = front_end.LossScaleOptimizer(inner), tf.Variable(0.0, name="w")
    optimizer.epsilon, optimizer.learning_rate = 1e-12, 0.5
    optimizer.set_lr_scale("w", 0.5)
    descend(optimizer, weight, 3.0)
    assert weight.numpy() == pytest.approx(-0.25)
    assert (inner.epsilon, optimizer.use_ema, optimizer.active_backend) == (1e-12, True, "native")
    assert optimizer.grad_norm.numpy() == 3
    assert optimizer.read_state(weight)["m"].numpy() == pytest.approx(0.3)
    assert optimizer.summary(print_fn=len) == inner.summary(print_fn=len)


def test_bad_arguments(front_end, keras):
    for name, value in [
        ("initial_scale", 0),
        ("initial_scale", 1e39),
        ("dynamic_growth_steps", 0),
        ("growth_ratio", 0.5),
        ("backoff_ratio", 2),
        ("backoff_steps", 1.5),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            front_end.LossScaleOptimizer(front_end.Adam(), **{name: value})
    for inner, message in [
        (keras.optimizers.Adam(), "from_keras"),
        (front_end.Adam(skip_nonfinite=False), "skip_nonfinite"),
    ]:
        with pytest.raises(ValueError, match=message):
            front_end.LossScaleOptimizer(inner)


def create(front_end, keras, **options):
    inner = front_end.AdamW(**models.EVERYTHING | options)
    optimizer = front_end.LossScaleOptimizer(inner, dynamic_growth_steps=3, backoff_steps=2)
    return models.compiled(keras, optimizer, run_eagerly=True)


def train(model, steps):
    ids, targets = models.make_data(1)
    for step in steps:
        model.train_on_batch(ids, targets * (1 if step == "F" else np.inf))


def everything(model):
    return model.get_weights(), state_of(model.optimizer), scale_of(model.optimizer)


def test_a_run_resumes_from_every_format(front_end, keras, tmp_path):
    """It stops on a micro-step, with the scale changed and both of its counts running."""
    model = create(front_end, keras)
    train(model, "FFFXFF")
    legacy = is_legacy(model.optimizer)
    whole, weights = (
        f"{tmp_path}/{n}" for n in [("a.keras", "a.weights.h5"), ("a.h5", "a")][legacy]
    )
    model.save(whole)
    model.save_weights(weights)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(f"{tmp_path}/c")
    resumed = {"whole": keras.models.load_model(whole), "set_weights": create(front_end, keras)}
    resumed["whole"].run_eagerly = True
    copy = resumed["set_weights"]
    copy.set_weights(model.get_weights())
    copy.optimizer.build(copy.trainable_variables)
    copy.optimizer.set_weights(state_of(model.optimizer))
    for built in (False, True):
        for kind in ("weights", "checkpoint"):
            other = resumed[kind, built] = create(front_end, keras)
            if built:
                train(other, "FX")
            if kind == "weights":
                other.load_weights(weights)
            else:
                tf.train.Checkpoint(model=other, optimizer=other.optimizer).read(checkpoint)
    train(model, "XFFF")
    for kind, other in resumed.items():
        assert type(other.optimizer) is front_end.LossScaleOptimizer
        assert scale_of(other.optimizer) == 2**16, kind
        train(other, "X")
        assert scale_of(other.optimizer) == 2**15, kind
        train(other, "FFF")
        np.testing.assert_equal(everything(other), everything(model), err_msg=str(kind))


def test_state_that_is_refused_leaves_the_scale_alone(front_end, keras, tmp_path, monkeypatch):
    model, other = create(front_end, keras), create(front_end, keras)
    train(model, "FFF")
    train(other, "F")
    path = str(tmp_path / ("a" if is_legacy(model.optimizer) else "a.weights.h5"))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT_VERSION", 99)
        model.save_weights(path)
    before = state_of(other.optimizer)
    with pytest.raises(ValueError, match="format version 99"):
        other.load_weights(path)
    models.assert_same(state_of(other.optimizer), before)


def test_a_model_in_the_stock_wrapper_reloads(front_end, keras, tmp_path):
    with models.mixed_float16(keras):
        model = models.compiled(keras, front_end.Adam(**models.EVERYTHING), run_eagerly=True)
    train(model, "FFF")
    legacy = front_end.__name__.endswith("legacy")
    path = str(tmp_path / ("a.h5" if legacy else "a.keras"))
    model.save(path)
    with models.mixed_float16(keras):  # Keras 3 leaves it to `compile` to wrap it again
        loaded = keras.models.load_model(path, {"adam": front_end.Adam} if legacy else None)
    models.assert_same(state_of(loaded.optimizer), state_of(model.optimizer))


def test_our_wrapper_takes_over_what_the_stock_one_saved(front_end, keras, tmp_path):
    stock = keras.mixed_precision.LossScaleOptimizer(front_end.AdamW(**models.EVERYTHING))
    model, ours = models.compiled(keras, stock, run_eagerly=True), create(front_end, keras)
    train(model, "FFF")
    train(ours, "F")
    path = str(tmp_path / ("a" if is_legacy(stock) else "a.weights.h5"))
    model.save_weights(path)
    ours.load_weights(path)
    models.assert_same(models.snapshot(ours, ours.optimizer), models.snapshot(model, stock))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_stock_wrapper_gives_the_same_run_when_the_first_step_overflows(
    front, front_end, keras, jit_compile
):
    if front == "keras2":
        pytest.skip("there the stock wrapper counts skipped steps, as around a stock optimizer")
    results = []
    for wrap in (keras.mixed_precision.LossScaleOptimizer, front_end.LossScaleOptimizer):
        optimizer = wrap(front_end.AdamW(**models.EVERYTHING), initial_scale=256)
        model = models.compiled(keras, optimizer, jit_compile=jit_compile)
        start = model.get_weights()
        train(model, "X")
        models.inner(optimizer).finalize_variable_values(model.trainable_variables)
        models.assert_same(model.get_weights(), start)
        train(model, "FFXFF")
        assert scale_of(optimizer) == 64
        results.append(models.snapshot(model, optimizer))
    assert results[0]["iterations"] == 2
    models.assert_close(*results)
