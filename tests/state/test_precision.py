"""16-bit and float64 weights, and low-bit state over long runs."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import BACKENDS, CheckedRun, Run, as_float64, changed, draw
from tests.oracle import Rows

SIZE = 4096
LOW_BIT = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def long_run(gradient_at, steps, name="Adam", weights=None, **options):
    """Steps in one graph. Returns the weights, the state and each weight's largest step."""
    variable = tf.Variable(np.zeros(SIZE, np.float32) if weights is None else weights)
    optimizer = getattr(tf_optim, name)(backend="native", **options)
    optimizer.build([variable])

    def body(k, largest):
        before = tf.cast(variable.read_value(), tf.float32)
        optimizer.apply_gradients([(gradient_at(k), variable)])
        return k + 1, tf.maximum(largest, abs(tf.cast(variable, tf.float32) - before))

    loop = tf.function(
        lambda: tf.while_loop(lambda k, _: k < steps, body, (0, tf.zeros(SIZE))), autograph=False
    )
    largest = loop()[1].numpy()
    state = {key: as_float64(value) for key, value in optimizer.read_state(variable).items()}
    return as_float64(variable), state, largest


def noise(k):
    return tf.random.stateless_normal([SIZE], tf.stack([k, 0]))


@HALVES
def test_16_bit_weights_track_float32_through_zero_gradients(dtype):
    def gradient_at(k):
        return tf.cast((1 + noise(k)) * tf.cast(k % 5 > 1, tf.float32) * 1e-3, dtype)

    # A step of about 5e-5 is far below half the gap between either format's values at 1.
    exact, rounded = (
        long_run(gradient_at, 1000, weights=np.ones(SIZE, each), learning_rate=1e-4)[0]
        for each in (np.float32, dtype)
    )
    assert np.isfinite(rounded).all() and exact.mean() < 0.97
    assert 1 - rounded.mean() == pytest.approx(1 - exact.mean(), rel=0.02)


@pytest.mark.parametrize("ema_dtype", ["float16", "bfloat16"])
def test_a_16_bit_average_keeps_moving(ema_dtype):
    options = {"learning_rate": 1e-4, "use_ema": True, "ema_momentum": 0.999}
    exact, rounded = (
        long_run(
            lambda k: tf.ones(SIZE), 1000, "SGD", np.ones(SIZE, np.float32), ema_dtype=d, **options
        )[1]["average"]
        for d in ("float32", ema_dtype)
    )
    assert 1 - rounded.mean() == pytest.approx(1 - exact.mean(), rel=0.02)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Ftrl"])
def test_float64_weights_keep_their_precision(name, front_end):
    front, shapes = front_end.__name__.split(".")[-1], [(6, 5), (3,)]
    weights = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    options = {"learning_rate": 0.125, "global_clipnorm": 1.0, "use_ema": True, "backend": "auto"}
    run = CheckedRun(name, weights, front, tolerance=1e-12, **options)
    run.train([[np.sin(w) for w in weights], [Rows(np.int32([1, 1]), weights[0][:2]), weights[1]]])
    assert run.optimizer.active_backend == "portable"
    with pytest.raises(RuntimeError, match="float64"):
        Run(name, weights, front, backend="native").build()


def test_float64_and_float32_weights_share_one_norm():
    weights = [np.ones(3), np.ones(4, np.float32)]
    CheckedRun("AdamW", weights, global_clipnorm=1.0, backend="auto").train([weights] * 2)


@LOW_BIT
def test_the_second_moment_follows_a_falling_gradient(state_dtype):
    def gradient_at(k):
        return noise(k) * tf.where(k < 500, 1.0, 0.01)

    exact, low = (
        long_run(gradient_at, 4000, state_dtype=d)[1]["v"] for d in ("float32", state_dtype)
    )
    assert exact.mean() < 0.02  # it was 0.39
    # While v falls, nothing corrects its rounding. Each step adds a relative variance of
    # (1 - beta_2) times the format's spacing, which here is at most 2**-7, or 2**-4 for int8.
    deviation = np.sqrt(3500 * 0.001 * {"bfloat16": 2**-7, "int8": 2**-4}[state_dtype])
    assert np.median(abs(np.log(low / exact))) < 0.6745 * deviation
    assert low.mean() == pytest.approx(exact.mean(), rel=0.02)


@LOW_BIT
@pytest.mark.parametrize("name", ["Adam", "Lion", "Adagrad"])
def test_a_weight_whose_gradient_is_always_zero_never_moves(name, state_dtype):
    index = np.arange(SIZE)
    live = (index % 3 > 0) & (index >= 512)  # zeros among others, and whole blocks of them
    weights, state, _ = long_run(lambda k: noise(k) * live, 1000, name, state_dtype=state_dtype)
    assert not weights[~live].any() and np.count_nonzero(weights[live]) > 0.9 * live.sum()
    assert all(np.isfinite(value).all() for value in state.values())


@LOW_BIT
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "scales",
    [np.where(np.arange(SIZE) % 256, 1e-5, 1), np.tile(np.logspace(-8, 0, 256), SIZE // 256)],
    ids=["outlier", "eight decades"],
)
def test_steps_stay_bounded_beside_far_larger_gradients(scales, amsgrad, state_dtype):
    options = {"learning_rate": 1.0, "epsilon": 1e-12, "amsgrad": amsgrad}
    weights, _, largest = long_run(
        lambda k: noise(k) * np.float32(scales), 2000, state_dtype=state_dtype, **options
    )
    assert np.isfinite(weights).all()
    assert largest.max() < 0.1 / np.sqrt(0.001)  # Adam's own bound on a step after one spike


@LOW_BIT
@pytest.mark.parametrize("scale", [2.0**-50, 2.0**55])
def test_low_bit_state_works_at_any_scale(scale, state_dtype):
    usual, scaled = (
        long_run(lambda k, s=s: (1 + noise(k)) * s, 200, epsilon=0.0, state_dtype=state_dtype)[0]
        for s in (1.0, scale)
    )
    assert np.median(abs(scaled / usual - 1)) < 0.01


@LOW_BIT
def test_amsgrads_maximum_does_not_creep_upwards(state_dtype):
    exact, low = (
        long_run(noise, 3000, amsgrad=True, state_dtype=d)[1]["vhat"]
        for d in ("float32", state_dtype)
    )
    assert np.median(np.sqrt(low / exact)) < {"bfloat16": 1.03, "int8": 1.15}[state_dtype]


@LOW_BIT
def test_ftrl_holds_its_weights_once_the_gradient_stops(state_dtype):
    exact, low = (
        long_run(
            lambda k: (1 + noise(k)) * tf.cast(k < 1000, tf.float32), 2000, "Ftrl", state_dtype=d
        )[0]
        for d in ("float32", state_dtype)
    )
    assert np.median(abs(low / exact - 1)) < {"bfloat16": 0.03, "int8": 0.1}[state_dtype]


@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((4097,), {}),
        ((768, 768), {}),
        ((1000, 64), {"lazy": True}),
        ((1000, 16), {"lazy": True}),
        ((256, 256), {"gate_block": (32, 32)}),
    ],
)
def test_int8_adam_takes_at_most_two_and_a_quarter_bytes_per_parameter(shape, group):
    groups = [{"match": "w0", **group}]
    run = Run("Adam", draw(0, [shape, (4095,)]), state_dtype="int8", groups=groups).build()
    assert sum(array.numpy().nbytes for array in run.arrays(0).values()) <= 2.25 * np.prod(shape)
    assert {array.dtype for array in run.arrays(1).values()} == {tf.float32}


def awkward_values(largest):
    """Groups with narrow and wide ranges, zeros, and the extremes."""
    random = np.random.default_rng(0)
    spread = random.uniform(-1, 1, (17, 256)) * np.linspace(0, 24, 17)[:, None]
    values = 2.0 ** (spread + random.uniform(-20, 5, (17, 1))) * random.choice(
        [-1, 0, 1], (17, 256)
    )
    values[3], values[4, :2] = 0, (largest, -largest)
    return np.float32(np.clip(values, -largest, largest).ravel()[:-100])


@LOW_BIT
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_both_backends_store_the_same_bits(name, state_dtype):
    # After one step the slot is exactly the gradient, or its square.
    options = {"SGD": {"momentum": 0.5}, "Adagrad": {"initial_accumulator_value": 0.0}}[name]
    g = awkward_values(1e19)
    options |= {"learning_rate": 1.0, "state_dtype": state_dtype, "seed": 5}
    native, portable = (
        Run(name, [g * 0], backend=b, **options).train([[g]]).arrays(0) for b in BACKENDS
    )
    for key, array in native.items():
        np.testing.assert_array_equal(as_float64(array), as_float64(portable[key]), key)


@HALVES
def test_16_bit_weights_are_a_neighbour_that_ml_dtypes_has(dtype):
    exact = awkward_values(float(ml_dtypes.finfo(dtype).max))
    exact[::7] = exact[::7].astype(dtype)  # these need no rounding
    runs = [
        Run("SGD", [np.zeros(len(exact), dtype)], learning_rate=1.0, backend=b).train([[-exact]])
        for b in BACKENDS
    ]
    assert not changed(*(run.bits()[:1] for run in runs))
    nearest = exact.astype(dtype)
    towards = np.where(exact > nearest, np.inf, np.where(exact < nearest, -np.inf, exact))
    other = np.nextafter(nearest, towards.astype(dtype))
    stored = runs[0].variables[0].numpy()
    assert ((stored == nearest) | (stored == other)).all()
    assert 0.05 < np.mean(stored != nearest) < 0.25


def test_the_seed_decides_the_rounding():
    def stored(seed):
        run = Run("Adam", draw(0, [(SIZE,)]), state_dtype="int8", seed=seed)
        return run.train([draw(1, [(SIZE,)])]).bits()

    assert stored(1) == stored(1) != stored(2)
