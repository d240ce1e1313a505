"""Each form of Muon's products, against what float64 does to the singular values."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import BACKENDS
from tf_optim._backends import directions
from tf_optim._backends.native import library
from tf_optim._rules.newton_schulz import polar_express

FIXED = (3.4445, -4.775, 2.0315)


def step_of(gradient, compiled=False, **settings):
    """The direction itself, which a learning rate of 1 takes from zeros."""
    weights = tf.Variable(tf.zeros(gradient.shape), name="kernel")
    fixed = {"rms_rate": None, "weight_decay": None, "nesterov": False}
    optimizer = tf_optim.Muon(1.0, **fixed, **settings)
    optimizer.build([weights])

    def apply(g):
        optimizer.apply_gradients([(g, weights)])

    (tf.function(apply, jit_compile=True) if compiled else apply)(tf.constant(gradient, tf.float32))
    return -weights.numpy().astype(np.float64)


def expected(gradient, rounds):
    gradient = gradient.astype(np.float32).astype(np.float64)
    left, s, right = np.linalg.svd(gradient / (np.linalg.norm(gradient) + 1e-7), False)
    for a, b, c in rounds:
        s = a * s + b * s**3 + c * s**5
    return (left * s) @ right


def gradients(shape):
    rng = np.random.default_rng(0)
    dense, one = rng.normal(size=shape), np.zeros(shape)
    one[0, 0] = 3
    left, _, right = np.linalg.svd(dense, False)
    yield "dense", dense
    yield "huge", np.clip(dense, -3, 3) * 1e38
    yield "steep", (left * np.geomspace(1, 1e-6, min(shape))) @ right
    yield "rank 1", np.outer(dense[:, 0], dense[0])
    yield "rank 3", dense[:, :3] @ rng.normal(size=(3, shape[1]))
    yield "constant", np.ones(shape)
    yield "one element", one
    yield "zero", np.zeros(shape)


# Plain, and the Gram form, wide and tall, with more than one panel of rows.
@pytest.mark.parametrize("shape", [(40, 50), (50, 40), (9, 70), (70, 9), (270, 420), (420, 270)])
@pytest.mark.parametrize(("coefficients", "steps"), [(None, 5), ("polar_express", 3)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_float32_follows_float64(shape, coefficients, steps, backend):
    """Rounding of 1e-7 in a singular value that is 0 grows by the product of the rounds' a."""
    rounds = polar_express(steps, 0.01) if coefficients else [FIXED] * steps
    settings = {"ns_coefficients": coefficients, "ns_steps": steps, "ns_dtype": "float32"}
    for name, gradient in gradients(shape):
        actual, wanted = step_of(gradient, **settings, backend=backend), expected(gradient, rounds)
        limit = 2e-5 if name in ("dense", "huge") else 0 if name == "zero" else 2e-3
        assert np.linalg.norm(actual - wanted, 2) <= limit, name


@pytest.mark.parametrize("steps", [0, 1, 2, 4, 7])
@pytest.mark.parametrize("how", [*BACKENDS, "xla"])
def test_any_number_of_rounds_in_the_gram_form(steps, how):
    gradient = np.random.default_rng(0).normal(size=(12, 40))
    backend = "auto" if how == "xla" else how
    actual = step_of(gradient, how == "xla", ns_steps=steps, backend=backend)
    np.testing.assert_allclose(actual, expected(gradient, [FIXED] * steps), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("steps", [None, 1, 2, 3, 5, 8])
def test_no_singular_value_exceeds_one_and_a_half(dtype, steps):
    settings = {"ns_coefficients": "polar_express", "ns_steps": steps} if steps else {}
    for shape in ((48, 48), (24, 96), (3, 5)):
        for name, gradient in gradients(shape):
            assert np.linalg.norm(step_of(gradient, ns_dtype=dtype, **settings), 2) < 1.5, name


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_sixteen_bits_stay_near_float64(dtype, limit):
    gradient = np.random.default_rng(0).normal(size=(96, 48))
    actual, wanted = step_of(gradient, ns_dtype=dtype), expected(gradient, [FIXED] * 5)
    assert 1e-4 < np.linalg.norm(actual - wanted) / np.linalg.norm(wanted) < limit


def test_auto_takes_bfloat16_only_for_large_matrices_on_a_device_that_gains(monkeypatch):
    monkeypatch.setattr(directions, "multiplies_bfloat16_faster", lambda kind: True)
    for rows, dtype in ((255, "float32"), (256, "bfloat16")):
        gradient = np.random.default_rng(0).normal(size=(rows, 256))
        np.testing.assert_array_equal(step_of(gradient), step_of(gradient, ns_dtype=dtype))


def test_polar_express_has_the_papers_coefficients_and_converges():
    first, *_, last = polar_express(5, 0.0)
    np.testing.assert_allclose([first, last], [(8.29, -23.6, 17.3), (2.3, -1.67, 0.42)], atol=0.01)
    for steps, low, error in ((3, 0.02, 0.12), (5, 1e-3, 0.16), (8, 1e-3, 1e-4), (100, 1e-3, 1e-4)):
        s = np.geomspace(low, 1.01, 10_000)
        for a, b, c in polar_express(steps, 0.01):
            s = a * s + b * s**3 + c * s**5
        assert np.abs(s - 1).max() < error, steps


def test_settings_that_cannot_act_are_refused():
    with pytest.raises(ValueError, match="`muon_b` has no effect"):
        tf_optim.Muon(muon_b=-4.0, ns_coefficients="polar_express")
    with pytest.raises(ValueError, match="ns_coefficients"):
        tf_optim.Muon(ns_coefficients="polar")
    with pytest.raises(ValueError, match="ns_dtype"):
        tf_optim.Muon(ns_dtype="int8")


@pytest.mark.skipif("native" not in BACKENDS, reason="needs the op library")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [5]}, "not made of matrices"),
        ({"rows": [2**40], "columns": [2**40]}, "not made of matrices"),
        ({"spans": [0]}, "at least 1"),
        ({"scales": []}, "an entry for each"),
        ({"momenta": [np.ones(3, "f")]}, "wrong shape"),
        ({"weights": [1.0, 1.0]}, "N x 2"),
        ({"rounds": [1.0]}, "3 coefficients"),
    ],
)
def test_the_op_refuses_what_does_not_fit(change, message):
    ones = [np.ones((4, 6), "f")]
    inputs = {"gradients": ones, "momenta": ones, "weights": [[1.0, 1.0]], "rounds": [FIXED]}
    inputs |= {"rows": [4], "columns": [6], "spans": [1], "scales": [1.0]}
    with tf.device("/CPU:0"), pytest.raises(tf.errors.InvalidArgumentError, match=message):
        library.load().ops.tf_optim_orthogonalize(**inputs | change)


def test_replicas_stay_bit_identical(mirrored_strategy):
    shapes = (300, 280), (64, 200), (200, 64)
    with mirrored_strategy.scope():
        weights = [tf.Variable(tf.zeros(shape), name="kernel") for shape in shapes]
        optimizer = tf_optim.Muon(0.1, ns_coefficients="polar_express")

    def step():
        optimizer.apply_gradients((tf.random.normal(w.shape), w) for w in weights)

    run = tf.function(lambda: mirrored_strategy.run(step))
    run(), run()
    for first, second in (w.values for w in weights):
        assert np.any(first) and first.numpy().tobytes() == second.numpy().tobytes()
