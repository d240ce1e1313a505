import numpy as np
import pytest
import tensorflow as tf

LAYOUT = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]])  # with an empty row and column
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((16, 12), np.float32), RANDOM.standard_normal((16, 16), np.float32)


def model_of(front_end, keras, **kwargs):
    keras.utils.set_random_seed(0)
    layer = front_end.sparsity.BlockSparseDense(LAYOUT, 4, **kwargs)
    return keras.Sequential([keras.Input((12,)), layer]), layer


def test_it_computes_a_dense_layer(front_end):
    layer = front_end.sparsity.BlockSparseDense(LAYOUT, 4, "tanh", bias_initializer="ones")
    x = X.reshape(2, 8, 12)
    layer(x)
    layer.gate.assign([1, 0, 0.5, 1, 1])
    dense = np.zeros((12, 16), np.float32)
    blocks = layer.kernel.numpy() * layer.gate.numpy()[:, None, None]
    for (i, j), block in zip([(0, 0), (0, 3), (2, 0), (2, 1), (2, 3)], blocks, strict=True):
        dense[4 * i : 4 * i + 4, 4 * j : 4 * j + 4] = block
    np.testing.assert_array_equal(layer.dense_kernel(), dense)
    np.testing.assert_allclose(layer(x), np.tanh(x @ dense + 1), atol=1e-6)
    assert layer(x[:0]).shape == (0, 8, 16)


def test_the_default_initializer_keeps_the_variance(front_end, keras):
    layer = front_end.sparsity.BlockSparseDense(np.eye(16) + np.eye(16)[::-1], 16, use_bias=False)
    assert np.var(layer(tf.random.normal([64, 256]))) == pytest.approx(1, rel=0.1)
    assert len(layer.trainable_weights) == 1


@pytest.mark.parametrize(("dtype", "jit_compile"), [("float32", True), ("mixed_bfloat16", False)])
def test_a_gated_optimizer_skips_closed_blocks(front_end, keras, dtype, jit_compile):
    model, layer = model_of(front_end, keras, dtype=dtype)
    layer.gate.assign([1, 0, 1, 1, 0])
    before = layer.kernel.numpy()
    optimizer = front_end.AdamW(0.01, weight_decay=0.1, gated=True, backend="native")
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    losses = model.fit(X, Y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert (layer.kernel.numpy() != before).any((1, 2)).tolist() == [1, 0, 1, 1, 0]


@pytest.mark.timeout(120)
def test_the_callback_prunes_it_mirrored(front_end, keras, mirrored_strategy):
    with mirrored_strategy.scope():
        model, layer = model_of(front_end, keras)
        model.compile(front_end.Adam(gated=True, backend="native"), "mse")
    model.fit(X, Y, 8, verbose=0, callbacks=[front_end.sparsity.Pruning(0.4, begin=1)])
    assert layer.gate.numpy().sum() == 3
    np.testing.assert_array_equal(layer.kernel.numpy().any((1, 2)), layer.gate.numpy())


def test_saving_and_export(front_end, keras, tmp_path):
    model, layer = model_of(front_end, keras, activation="relu", kernel_regularizer="l2")
    layer.gate.assign([1, 0, 1, 1, 0])
    expected = model(X)

    model.save(str(tmp_path / "model.keras"))
    loaded = keras.models.load_model(str(tmp_path / "model.keras"))
    np.testing.assert_array_equal(loaded(X), expected)
    assert float(loaded.losses[0]) == pytest.approx(0.01 * (layer.kernel.numpy() ** 2).sum())
    assert loaded.layers[0].kernel.gate is loaded.layers[0].gate

    model.export(str(tmp_path / "export"))
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_allclose(served.serve(X), expected, atol=1e-6)


@pytest.mark.parametrize("layout", [[1, 0], [[0, 0]], [[2]], [[1, 0], [1]], [[]], "full", None])
def test_bad_layouts(front_end, layout):
    with pytest.raises(ValueError, match="`layout`"):
        front_end.sparsity.BlockSparseDense(layout)


def test_inputs_of_the_wrong_width(front_end):
    layer = front_end.sparsity.BlockSparseDense(LAYOUT, 4)
    with pytest.raises(ValueError, match=r"inputs of shape \[batch, ..., 12\]"):
        layer(Y)
    layer(X)
    with pytest.raises(ValueError, match="12"):
        layer(np.tile(X, 2))
