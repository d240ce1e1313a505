import json

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import TF_VERSION, needs_xla, run_python

ORDERS = {"L1Ball": 1, "L2Ball": 2, "LInfBall": np.inf}
every_ball = pytest.mark.parametrize("ball", ORDERS)


def project(p, radius, order):
    """In float64, and for L1 by sorting."""
    if np.linalg.norm(p.ravel(), order) <= radius:
        return p
    if order == 2:
        return p * radius / np.linalg.norm(p.ravel())
    if order == np.inf:
        return np.clip(p, -radius, radius)
    sums = np.cumsum(np.sort(np.abs(p), axis=None)[::-1])
    threshold = np.max((sums - radius) / np.arange(1, p.size + 1))
    return np.sign(p) * np.maximum(np.abs(p) - threshold, 0)


def wide(x):
    return np.asarray(x).astype(np.float64)


@every_ball
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("dtype", "ulp"),
    [("float64", 1e-12), ("float32", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7)],
)
def test_the_result_is_the_nearest_point_of_the_ball(ball, xla, dtype, ulp):
    constraint = getattr(tf_optim.constraints, ball)(0.7)
    call = tf.function(constraint.__call__, jit_compile=True) if xla else constraint
    random = np.random.default_rng(0)
    for size in (1e-4, 0.01, 0.3, 1e4):  # the squares of the last overflow float16
        weights = tf.cast(random.normal(0, size, (30, 10)), dtype)
        result = call(weights)
        assert result.dtype == dtype
        expected = project(wide(weights), 0.7, ORDERS[ball])
        floor = 2**-24 if dtype == "float16" else 1e-11
        np.testing.assert_allclose(wide(result), expected, rtol=ulp, atol=floor)
        assert np.linalg.norm(wide(result).ravel(), ORDERS[ball]) <= 0.7 * (1 + 1e-10)
        if size == 1e-4:
            assert result.numpy().tobytes() == weights.numpy().tobytes()


@needs_xla
def test_rounding_survives_the_xla_pass_that_a_gpu_runs():
    """That pass deletes pairs of casts. A flag adds it on a CPU, where the build has oneDNN."""
    is_old = TF_VERSION < (2, 21)
    flag = "use_thunk_runtime=false" if is_old else "experimental_onednn_custom_call=true"
    code = """
        import tensorflow as tf, tf_optim
        casts = tf.function(lambda x: tf.cast(tf.cast(x, "bfloat16"), "float32"), jit_compile=True)
        print(float(casts(tf.fill([8], 0.3))[0]))
        clamp = tf.function(tf_optim.constraints.LInfBall(0.3).__call__, jit_compile=True)
        for dtype in ("float32", "float16", "bfloat16"):
            print(float(clamp(tf.ones(8, dtype))[0]))
    """
    cast, *clamped = map(float, run_python(code, XLA_FLAGS=f"--xla_cpu_{flag}").split())
    assert [0.298 < value <= 0.3 for value in clamped] == [True] * 3
    if cast != float(np.float32(0.3)):
        pytest.skip("this build of XLA does not run the pass on a CPU")


@every_ball
@pytest.mark.parametrize("radius", [0.0, 1.0])
@pytest.mark.parametrize("values", [[], -3.0, [0.0, 0.0], [2.0, -2.0, 2.0, 2.0], [3e38, -3e38]])
def test_edge_cases(ball, radius, values):
    result = getattr(tf_optim.constraints, ball)(radius)(tf.constant(values))
    expected = project(wide(np.float32(values)), radius, ORDERS[ball]) if np.size(values) else []
    np.testing.assert_allclose(result, expected, rtol=2e-7)


@every_ball
def test_nan_stays_visible(ball):
    assert np.isnan(getattr(tf_optim.constraints, ball)()([np.nan, 5.0])[0])


@every_ball
def test_bad_arguments(ball):
    cls = getattr(tf_optim.constraints, ball)
    for radius in (-1, np.inf, np.nan, "1", None):
        with pytest.raises(ValueError, match="`radius`"):
            cls(radius)
    with pytest.raises(ValueError, match="takes floats"):
        cls()(tf.constant([1, 2]))


def test_a_compiled_model_trains_inside_the_balls_and_reloads(front_end, keras, tmp_path):
    balls = [getattr(front_end.constraints, ball)(0.25) for ball in ORDERS]
    layers = [keras.layers.Dense(4, kernel_constraint=ball) for ball in balls]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(front_end.Adam(0.1, backend="native"), "mse", jit_compile=True)
    model.fit(np.eye(4), 9 * np.eye(4), epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(str(tmp_path / "model.keras"), compile=False)
    for layer, ball, order in zip(loaded.layers, balls, ORDERS.values(), strict=True):
        assert type(layer.kernel_constraint) is type(ball)
        assert json.dumps(layer.kernel_constraint.get_config()) == '{"radius": 0.25}'
        assert 0.2499 < np.linalg.norm(wide(layer.get_weights()[0]).ravel(), order) <= 0.25


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("xla", [False, True])
def test_a_constraint_follows_real_updates_and_precedes_the_average(front, front_end, backend, xla):
    weight = tf.Variable([8.0], constraint=lambda w: w / 2)  # shows how often it ran
    optimizer = front_end.SGD(
        1.0,
        gradient_accumulation_steps=2,
        use_ema=True,
        ema_momentum=0.5,
        skip_nonfinite=True,
        backend=backend,
    )
    optimizer.build([weight])

    @tf.function(jit_compile=xla)
    def step(gradient):
        optimizer.apply_gradients([(gradient, weight)])

    seen = []
    for gradient in (1.0, np.inf, 3.0, 1.0, 1.0):
        step(tf.constant([gradient]))
        seen.append(weight.numpy()[0])
    assert seen == [8, 8, 3, 3, 1]
    assert optimizer.read_state(weight)["average"] == (3.25 if front == "keras2" else 2)


def test_a_stock_constraint_holds_with_sparse_gradients(front_end, keras):
    table = tf.Variable(tf.ones([3, 2]), constraint=keras.constraints.NonNeg())
    rows = tf.IndexedSlices(tf.constant([[5.0, 0.5]]), tf.constant([1]))
    front_end.SGD(1.0, backend="native").apply_gradients([(rows, table)])
    np.testing.assert_array_equal(table, [[1, 1], [0, 0.5], [1, 1]])
