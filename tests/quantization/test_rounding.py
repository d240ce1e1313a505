"""The formats and their rounding, at a fixed range."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from tests.quantization import reference
from tests.quantization.reference import assert_same_bits
from tf_optim import Quantizer, QuantizeSpec, quantize
from tf_optim._backends.native import library


@pytest.fixture(params=["native", "portable"])
def backend(request):
    return request.param


def fixed(backend="native", seed=0, **fields):
    return Quantizer(QuantizeSpec(frequency=0, **fields), backend=backend, seed=seed)


@pytest.mark.parametrize(
    ("ebits", "fbits", "largest", "smallest"),
    [(4, 3, 240, 2**-10), (5, 2, 57344, 2**-17), (6, 7, 4278190080, 2**-38)],
)
def test_limits_of_the_named_formats(backend, ebits, fbits, largest, smallest):
    x = [np.inf, -3e38, largest, smallest, -smallest, 0.75 * smallest, np.nan]
    y = fixed(backend, ebits=ebits, fbits=fbits)(x)
    assert_same_bits(y, [largest, -largest, largest, smallest, -smallest, 0, np.nan])


def test_reference_values_of_e4f3(backend):
    unit = 2.0**-10
    x = [1.0625, -1.0625, 1.1875, 0.3, 250, *(unit * np.array([0.96, -0.96, 0.97, 1.47, 2.6]))]
    expected = [1.125, -1.125, 1.25, 0.3125, 240, 0, 0, unit, 2 * unit, 2 * unit]
    assert_same_bits(fixed(backend)(np.float32(x)), expected)


@pytest.mark.parametrize(
    ("dtype", "ebits", "fbits", "emax"),
    [
        (ml_dtypes.float8_e4m3fnuz, 4, 3, 7),
        (ml_dtypes.float8_e5m2fnuz, 5, 2, 15),
        (ml_dtypes.float8_e4m3fn, 4, 3, 8),
        (ml_dtypes.bfloat16, 8, 7, 127),
    ],
)
def test_agrees_with_ml_dtypes(dtype, ebits, fbits, emax):
    # With 8 exponent bits there is no room for subnormals inside float32.
    quantizer = fixed(ebits=ebits, fbits=fbits, emax=emax, denorm=ebits < 8)
    info = ml_dtypes.finfo(dtype)
    codes = np.arange(2**info.bits, dtype=f"uint{info.bits}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float32)
    values = values[np.isfinite(values) & (np.abs(values) >= 2.0**-125)]
    assert_same_bits(quantizer(values), values)

    # Ties and subnormals round differently, and an odd last bit rules out a tie.
    bounds = np.log2([max(float(info.smallest_normal), 2.0**-125), float(info.max)])
    x = np.float32(2 ** np.random.default_rng(0).uniform(*bounds, 20_000))
    x = (x.view(np.uint32) | 1).view(np.float32) * np.float32([1, -1] * 10_000)
    assert_same_bits(quantizer(x), x.astype(dtype))


@pytest.mark.parametrize(("dtype", "widest"), [(tf.float32, 23), (tf.bfloat16, 7)])
def test_random_formats_match_the_reference(backend, dtype, widest):
    random = np.random.default_rng(1)
    for _ in range(60):
        quantizer = fixed(backend, **reference.random_format(random, widest))
        x = tf.cast(reference.awkward_floats(random, 1500), dtype)
        y = quantizer(x)
        assert y.dtype == dtype
        assert_same_bits(y, reference.rounded(x, quantizer.spec))


@pytest.mark.parametrize(("dtype", "widest"), [(tf.float32, 23), (tf.bfloat16, 7)])
def test_backends_draw_the_same_bits(dtype, widest):
    random = np.random.default_rng(2)
    for size in [0, 1, 123, 251, 700, 70_000, *random.integers(1, 2000, 20)]:
        fields = reference.random_format(random, widest) | {"stochastic": 2, "seed": int(size)}
        native, portable = fixed("native", **fields), fixed("portable", **fields)
        x = tf.cast(reference.awkward_floats(random, size), dtype)
        for _ in range(2):
            assert native(x).numpy().tobytes() == portable(x).numpy().tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 3, 5)])
def test_any_shape(backend, shape):
    quantizer = Quantizer(QuantizeSpec(stochastic=2), backend=backend)
    np.testing.assert_array_equal(quantizer(tf.fill(shape, 1.5)), np.full(shape, 1.5))


def test_float16_and_float64_keep_their_dtype():
    y = fixed(ebits=6, fbits=7)(tf.constant([np.inf, 0.3], tf.float16))
    assert y.dtype == tf.float16
    assert_same_bits(y, [65280, 0.30078125])  # the range stops where that of float16 does
    y = fixed()(tf.constant([0.3], tf.float64))
    assert (y.dtype, y.numpy().tolist()) == (tf.float64, [0.3125])


def test_stochastic_rounding_is_unbiased_and_independent():
    x = np.float32([1.01, -0.3, 100.7, 0.0123])
    quantizer = fixed(stochastic=2)
    over_elements = quantizer(np.tile(x, (50_000, 1))).numpy()
    over_calls = np.array([quantizer(x) for _ in range(400)])
    down, up = (reference.rounded(x, quantizer.spec, u=u) for u in (0, 1 - 1e-9))
    for draws in (over_elements, over_calls):
        assert np.all((draws == down) | (draws == up))
        deviation = np.sqrt((x - down) * (up - x) / len(draws))
        assert np.all(np.abs(draws.mean(0, np.float64) - x) < 4 * deviation)
        correlation = np.corrcoef(draws.T) - np.eye(len(x))
        assert np.abs(correlation).max() < 4 / np.sqrt(len(draws))


@pytest.mark.parametrize("stochastic", [1, 2])
def test_a_seed_repeats_and_each_call_is_fresh(stochastic):
    x = tf.fill([500], 1.06)
    first, again, other = (fixed(seed=seed, stochastic=stochastic) for seed in (5, 5, 6))
    graph = tf.function(lambda: (again(x), again(x)))
    draws = [first(x).numpy() for _ in range(4)]
    np.testing.assert_array_equal([*graph(), *graph()], draws)
    assert len({draw.tobytes() for draw in [*draws, other(x).numpy()]}) == 5


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_bare_spec_is_fresh_on_each_call(jit_compile):
    @tf.function(jit_compile=jit_compile)
    def twice(x):
        spec = QuantizeSpec(frequency=0, stochastic=2, emax=5 + jit_compile)
        return quantize(x, spec), quantize(x, spec)

    x = tf.fill([500], 1.06)
    assert len({y.numpy().tobytes() for y in [*twice(x), *twice(x)]}) == 4


def test_xla_gives_the_same_bits(backend):
    x = reference.awkward_floats(np.random.default_rng(3), 295).reshape(20, 30)
    eager, compiled = fixed(stochastic=2), fixed(backend, stochastic=2)
    run = tf.function(lambda x: compiled(tf.transpose(x)), jit_compile=True)
    for _ in range(2):
        assert_same_bits(run(x), eager(x.T))


def test_xla_takes_a_size_that_depends_on_the_data():
    quantizer = fixed()
    run = tf.function(lambda x: quantizer(x[x > 0]), jit_compile=True)
    assert_same_bits(run(tf.constant([0.3, -1, 250])), [0.3125, 240])


@pytest.mark.parametrize("mode", ["eager", "graph", "nested", "xla"])
def test_the_gradient_has_its_own_format_and_ignores_saturation(mode):
    forward, backward = QuantizeSpec(frequency=0), QuantizeSpec(5, 1, frequency=0)
    x, dy = tf.constant([0.3, 1e6]), tf.constant([0.3, 1000.0])

    def both(x):
        return quantize(x, forward, backward), quantize(x, forward)

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            ys = (tf.function(both) if mode == "nested" else both)(x)
        return [tape.gradient(y, x, dy) for y in ys]

    run = gradients if mode == "eager" else tf.function(gradients, jit_compile=mode == "xla")
    assert_same_bits(run(), [[0.25, 1024], [0.3125, 240]])


def test_a_sparse_gradient_is_rounded_after_its_rows_are_summed():
    table = tf.Variable(tf.ones([3, 1]))
    with tf.GradientTape() as tape:
        loss = 0.15 * tf.gather(quantize(table, QuantizeSpec(frequency=0)), [2, 2])
    assert_same_bits(tape.gradient(loss, table), [[0], [0], [0.3125]])


def test_copy_takes_every_field_and_lends_a_logfile():
    source = QuantizeSpec(5, 2, 3, 2, False, 8, 1, 4, 2.5)
    assert vars(QuantizeSpec(copy=source, logfile="a")) == vars(source) | {"logfile": "a"}
    assert QuantizeSpec(copy=QuantizeSpec(logfile="a"), logfile="b").logfile == "a"
    assert QuantizeSpec(copy="e5f2") == QuantizeSpec(5, 2, 15, 2, frequency=512, bias_pad=8)
    with pytest.warns(UserWarning, match="ebits"):
        assert QuantizeSpec(ebits=6, copy=source) == source


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("ebits", value) for value in (0, 9, 4.0)],
        *[("fbits", value) for value in (-1, 24)],
        *[("emax", 128), ("stochastic", 3), ("denorm", "no"), ("frequency", -1), ("mode", "max")],
        *[("bias_pad", 0.5), ("stdv_mul", np.nan), ("logfile", None), ("copy", "e9f9")],
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(ValueError, match=f"`{field}`"):
        QuantizeSpec(**{field: value})


@pytest.mark.parametrize(
    ("x", "spec", "message"),
    [
        (tf.constant([1.0]), QuantizeSpec(), "Quantizer"),
        (tf.constant([1.0]), {"fbit": 3}, "Did you mean `fbits`"),
        (tf.constant([1.0]), None, "must be a QuantizeSpec"),
        (tf.constant([1]), QuantizeSpec(frequency=0), "int32"),
        (tf.ones([1], tf.bfloat16), QuantizeSpec(fbits=8, frequency=0), "holds only 7"),
        (tf.ones([1], tf.float16), QuantizeSpec(ebits=8, frequency=0), "8 exponent bits"),
    ],
)
def test_quantize_refuses(x, spec, message):
    with pytest.raises(ValueError, match=message):
        quantize(x, spec)


def test_the_raw_op_refuses_exactly_the_malformed_calls():
    random, op = np.random.default_rng(4), library.load().ops.tf_optim_quantize
    faults = {
        "ebits": [0, 9, -1, 2**32 + 4],
        "fbits": [-1, 8, 24, 2**32 + 3],
        "key": [-1, 2**32],
        "emax": [np.zeros(shape, np.int64) for shape in [(0,), (1,), (2, 2)]],
        "count": [np.zeros(shape, np.int64) for shape in [(0,), (1,)]],
    }
    cases = [{name: value} for name, values in faults.items() for value in values]
    for fault in cases + [{}] * 40:
        fields = reference.random_format(random, 7)
        emax, count = random.integers(-(2**63), 2**63, 2) >> random.integers(0, 64)
        x = tf.cast(reference.awkward_floats(random, random.integers(300)), tf.bfloat16)
        good = {"x": x, "emax": emax, "count": count, "stochastic": False, "key": 0}
        arguments = fields | good | fault
        if fault:
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"{min(fault)}.* must be"):
                op(**arguments)
        else:
            assert_same_bits(
                op(**arguments), reference.rounded(x, QuantizeSpec(**fields), int(emax))
            )
