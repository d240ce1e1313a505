"""`Quantize`, `FakeQuantize` and `fake_quantize`."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_optim
from tests.quantization import reference
from tests.quantization.reference import assert_same_bits
from tf_optim import QuantizeSpec
from tf_optim._base import front_ends


def normal(seed, *shape):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


X, Y = normal(0, 16, 4), normal(1, 16, 2)


def small_model(front_end, keras):
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input([4]),
        front_end.layers.Quantize("e4f3", "e6f7"),
        keras.layers.Dense(8, "relu"),
        front_end.layers.Quantize("e5f10", "e5f2"),
        keras.layers.Dense(2),
    ]
    return front_end.layers.fake_quantize(keras.Sequential(layers), quant_delay=3)


def fit(model, epochs=1):
    return model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, verbose=0).history["loss"]


def test_only_training_calls_adapt_and_draw(front_end):
    layer, x = front_end.layers.Quantize(QuantizeSpec(stochastic=2)), 1000 * X
    assert_same_bits(layer(x), reference.rounded(x, layer.qspec))
    assert not np.array_equal(layer(x, training=True), layer(x, training=True))
    assert layer.emax == reference.exponent(np.abs(x).max()) + 2
    before = layer.get_weights()
    for run in (layer, tf.function(lambda x: layer(x))):
        assert_same_bits(run(x / 99), reference.rounded(x / 99, layer.qspec, int(layer.emax)))
    np.testing.assert_array_equal(layer.get_weights(), before)


def test_the_layer_rounds_the_gradient_in_its_own_format(front_end):
    layer, x = front_end.layers.Quantize("e5f2", "e4f3", backend="native"), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    expected = reference.Adaptive(layer.b_qspec)
    assert_same_bits(tape.gradient(y, x, x * 1e-6), expected(x * 1e-6))
    assert layer.gradient_emax == expected.emax


@pytest.mark.skipif(not front_ends.has_keras3(), reason="only Keras 3 has stateless calls")
def test_a_stateless_call_returns_the_state_and_keeps_its_own():
    layer = tf_optim.keras3.layers.Quantize("e4f3")
    layer.build(None)
    _, (forward, _) = layer.stateless_call([], layer.variables, tf.constant([300.0]), training=True)
    assert (layer.emax, forward[1]) == (7, 9)


def test_a_saved_model_resumes_bit_for_bit(front_end, keras, tmp_path):
    model = small_model(front_end, keras)
    model.compile(front_end.Adam(0.01, param_qspec="e4f11"), "mse")
    fit(model)  # stops within the delay
    path = str(tmp_path / ("model.h5" if front_end.__name__.endswith("legacy") else "model.keras"))
    model.save(path)
    loaded = keras.models.load_model(path)
    assert fit(loaded, 3) == fit(model, 3)
    for actual, expected in zip(loaded.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_training_under_xla_lowers_the_loss(front_end, keras):
    model = small_model(front_end, keras)
    model.compile(front_end.Adam(0.03), "mse", jit_compile=True)
    losses = fit(model, 30)
    assert losses[-1] < losses[0] / 2
    assert model.layers[-1].passes.numpy() == 60


def test_replicas_stay_identical(front_end, keras, mirrored_strategy):
    with mirrored_strategy.scope():
        model, optimizer = small_model(front_end, keras), front_end.SGD(0.1)

    def step():
        x = tf.constant(X) * (1 + 9 * tf.cast(replica_id(), tf.float32))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    def replica_id():
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    run = tf.function(lambda: mirrored_strategy.run(step))
    for _ in range(4):
        run()
    assert model.layers[0].emax == reference.exponent(10 * np.abs(X).max()) + 1
    for weight in model.weights:
        np.testing.assert_array_equal(
            *(weight if hasattr(weight, "values") else weight.value).values
        )


def test_exports_hold_stock_ops_and_load_without_the_package(tmp_path):
    cases = [(tf_optim.legacy, __import__(front_ends.legacy_package()), "save")]
    if front_ends.has_keras3():
        cases.append((tf_optim.keras3, __import__("keras"), "export"))
    for front_end, keras, method in cases:
        model = small_model(front_end, keras)
        model(50 * X, training=True)
        getattr(model, method)(str(tmp_path / method))
        np.savez(tmp_path / method, x=X, y=model(X))
        proto = saved_model_pb2.SavedModel.FromString(
            (tmp_path / method / "saved_model.pb").read_bytes()
        )
        functions = proto.meta_graphs[0].graph_def.library.function
        ops = {node.op for function in functions for node in function.node_def}
        assert "FakeQuantWithMinMaxVars" in ops
        assert not any(op.startswith("TfOptim") for op in ops)
    script = """
import sys, numpy as np, tensorflow as tf
for name in sys.argv[1:]:
    data = np.load(name + ".npz")
    (y,) = tf.saved_model.load(name).signatures["serving_default"](tf.constant(data["x"])).values()
    np.testing.assert_array_equal(y, data["y"])
assert "tf_optim" not in sys.modules
"""
    names = [method for _, _, method in cases]
    subprocess.run([sys.executable, "-c", script, *names], cwd=tmp_path, check=True, timeout=300)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(front_end, keras, policy):
    dense = keras.layers.Dense(3, dtype=policy)
    fake = front_end.layers.FakeQuantize(dense)
    x = front_end.layers.Quantize("e4f3", dtype=policy)(X, training=True)
    y = fake(x, training=True)
    assert y.dtype == x.dtype == policy.removeprefix("mixed_")
    assert fake.output_range.dtype == "float32"
    np.testing.assert_allclose(np.float32(y), np.float32(dense(x)), atol=0.06)


def test_fake_quantization_matches_the_reference(front_end, keras):
    dense = keras.layers.Dense(5, bias_initializer="random_normal")
    layer = front_end.layers.FakeQuantize(dense, quant_delay=3)
    layer(X)
    kernel, bias = dense.get_weights()
    rounded = reference.levels(np.float64(kernel), kernel.min(), kernel.max(), 1)
    np.testing.assert_allclose(layer(X), X @ rounded + bias, atol=1e-5)  # there is no range yet
    biased = np.zeros(2)
    for k in range(1, 6):
        x = k * normal(k, 16, 4)
        y = x @ (rounded if k >= 3 else kernel) + bias
        biased = 0.999 * biased + 0.001 * np.array([y.min(), y.max()])
        bounds = biased / (1 - 0.999**k)
        expected = reference.levels(y, *bounds, 0) if k >= 3 else y
        np.testing.assert_allclose(layer(x, training=True), expected, atol=1e-4)
        np.testing.assert_allclose(
            layer(x), reference.levels(x @ rounded + bias, *bounds, 0), atol=1e-4
        )
    np.testing.assert_array_equal(dense.get_weights()[0], kernel)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_gradients_stop_outside_the_range_and_pass_an_empty_one(front_end, keras, jit_compile):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    layer, x = front_end.layers.FakeQuantize(dense), tf.constant([[1.0], [4.0]])
    layer(x)

    @tf.function(jit_compile=jit_compile)
    def gradient():
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return y, tape.gradient(y, dense.trainable_variables)[0]

    y, dw = gradient()
    assert (y.numpy().tolist(), dw.numpy().item()) == ([[0], [0]], 5)
    dense.set_weights([np.float32([[127 / 128]])])
    y, dw = gradient()  # the range is now about half of the larger output
    assert y[1] < 2.1
    assert dw.numpy().item() == 1


def test_a_nonfinite_batch_shows_and_leaves_the_range(front_end, keras):
    layer = front_end.layers.FakeQuantize(keras.layers.Dense(2))
    layer(X, training=True)
    before = layer.output_range.numpy()
    assert np.isnan(layer(np.where(X > 1, np.nan, X), training=True)).any()
    np.testing.assert_array_equal(layer.output_range.numpy(), before)


@pytest.mark.parametrize(
    ("name", "arguments", "rank"),
    [
        ("Conv1D", (4, 2), 1),
        ("Conv2D", (4, 2), 2),
        ("Conv3D", (4, 2), 3),
        ("Conv2DTranspose", (4, 2), 2),
        ("DepthwiseConv2D", (2,), 2),
        ("SeparableConv1D", (4, 2), 1),
        ("SeparableConv2D", (4, 2), 2),
        ("EinsumDense", ("abc,cd->abd", (None, 4)), 1),
    ],
)
def test_every_kernel_of_a_convolution_is_rounded(front_end, keras, name, arguments, rank):
    inner = getattr(keras.layers, name)(*arguments, activation="tanh")
    x = normal(0, 2, *[4] * rank, 3)
    y = front_end.layers.FakeQuantize(inner)(x)
    inner.set_weights(
        [
            reference.levels(w, min(w.min(), 0), max(w.max(), 0), 1) if w.ndim > 1 else w
            for w in map(np.float64, inner.get_weights())
        ]
    )
    np.testing.assert_allclose(y, inner(x), atol=1e-5)


def test_softmax_follows_the_rounding(front_end, keras):
    layer = front_end.layers.FakeQuantize(keras.layers.Dense(7, "softmax"))
    np.testing.assert_allclose(np.sum(layer(X, training=True), 1), 1, atol=1e-6)


def test_fake_quantize_keeps_weights_names_sharing_and_losses(front_end, keras):
    shared = keras.layers.Dense(4, name="shared", kernel_regularizer="l2", trainable=False)
    last = keras.layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
    inputs = keras.Input([4])
    head = keras.Sequential([keras.Input([4]), last], name="head")
    model = keras.Model(inputs, head(shared(shared(inputs))))
    converted = front_end.layers.fake_quantize(model, quant_delay=100)
    assert converted.get_layer("shared").layer is shared
    assert converted.get_layer("head").layers[0].layer is last
    assert list(map(id, converted.trainable_weights)) == list(map(id, model.trainable_weights))
    expected = model(X, training=True), sum(model.losses)
    np.testing.assert_array_equal(converted(X, training=True), expected[0])
    np.testing.assert_allclose(sum(converted.losses), expected[1], rtol=1e-6)


def test_what_cannot_be_wrapped_is_named(front_end, keras):
    class Custom(keras.Model):
        pass

    layers = front_end.layers
    with pytest.raises(ValueError, match="Sequential or Functional"):
        layers.fake_quantize(Custom())
    with pytest.raises(ValueError, match="no Dense or convolution layer"):
        layers.fake_quantize(keras.Sequential([keras.Input([2]), keras.layers.ReLU()]))
    with pytest.raises(ValueError, match="wraps one of"):
        layers.FakeQuantize(keras.layers.ReLU())
    with pytest.raises(ValueError, match="`quant_delay`"):
        layers.FakeQuantize(keras.layers.Dense(1), -1)
    x = keras.Input([3, 4])
    y = keras.layers.Dense(1)(keras.layers.MultiHeadAttention(1, 2, name="attention")(x, x))
    with pytest.warns(UserWarning, match="attention"):
        layers.fake_quantize(keras.Model(x, y))
