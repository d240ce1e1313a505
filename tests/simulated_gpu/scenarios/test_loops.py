"""Custom training loops: eager, traced and compiled by XLA."""

import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.simulated_gpu.scenarios.common import assert_same, launches_on, on_cpu, optimizers_of

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}
SHAPES = [(3,), (1025,), (30, 70)]
EVERY_MODE = pytest.mark.parametrize("mode", MODES)
TRACED_MODES = pytest.mark.parametrize("mode", ["graph", "xla"])


def train(scope, gpus, make, mode, sparse=False, dtype=tf.float32, spoiled_step=None):
    """Returns the weights after four calls, and then their averages if there are any."""
    rng = np.random.default_rng(0)

    def draw():
        return [tf.constant(rng.normal(size=shape), dtype) for shape in SHAPES]

    with scope():
        start = draw()
        variables = [tf.Variable(x) for x in start]
        optimizer = make()

        @MODES[mode]
        def step(gradients):
            if sparse:
                rows = tf.IndexedSlices(gradients[-1][:4], tf.constant([7, 29, 7, 0]))
                gradients = [*gradients[:-1], rows]
            optimizer.apply_gradients(zip(gradients, variables, strict=True))

        step(draw())  # its launches include those of the check before first use
        with launches_on(gpus):
            for number in (2, 3, 4):
                step([x * np.inf if number == spoiled_step else x for x in draw()])
        assert optimizer.active_backend == "native"
        results = [v.numpy() for v in variables]
        assert all((a != b.numpy()).any() for a, b in zip(results, start, strict=True))
        if optimizer.get_config().get("use_ema"):
            with optimizer.averaged_weights():
                results += [v.numpy() for v in variables]
    return results


def check(make, mode, atol=1e-6, **options):
    actual = train(contextlib.nullcontext, [0], make, mode, **options)
    assert_same(actual, train(on_cpu, [], make, "eager", **options), atol)


@EVERY_MODE
def test_plain(front, mode):
    check(lambda: optimizers_of(front).AdamW(0.01), mode)


@EVERY_MODE
def test_clipping_an_ema_and_sparse_rows(front, mode):
    settings = {"global_clipnorm": 1.0, "use_ema": True, "ema_momentum": 0.5}
    check(lambda: optimizers_of(front).AdamW(0.01, **settings), mode, sparse=True)


@TRACED_MODES
def test_int8_state(mode):
    check(lambda: tf_optim.AdamW(0.01, state_dtype="int8"), mode)


@TRACED_MODES
def test_bfloat16_weights_and_state(mode):
    check(lambda: tf_optim.AdamW(0.01, state_dtype="bfloat16"), mode, dtype=tf.bfloat16)


@TRACED_MODES
def test_accumulation(mode):
    check(lambda: tf_optim.AdamW(0.01, gradient_accumulation_steps=2), mode)


@TRACED_MODES
def test_a_step_that_overflows_is_skipped(mode):
    check(lambda: tf_optim.AdamW(0.01, skip_nonfinite=True), mode, spoiled_step=3)


@TRACED_MODES
def test_lazy_rows(mode):
    check(lambda: tf_optim.LazyAdam(0.01), mode, sparse=True)


@TRACED_MODES
def test_adafactor(mode):
    check(lambda: tf_optim.Adafactor(0.01), mode)


@TRACED_MODES
def test_muon(mode):
    check(lambda: tf_optim.Muon(0.01), mode)


def test_the_second_gpu_alone():
    def make():
        return tf_optim.AdamW(0.01, global_clipnorm=1.0)

    expected = train(on_cpu, [], make, "eager")
    for mode in MODES:
        assert_same(train(lambda: tf.device("/GPU:1"), [1], make, mode), expected, 1e-6)


@EVERY_MODE
def test_a_tensor_that_was_read_keeps_its_value(mode):
    variable = tf.Variable(np.ones(300, "f"))
    optimizer = tf_optim.SGD(0.5, backend="native")
    step = MODES[mode](lambda g: optimizer.apply_gradients([(g, variable)]))
    before = variable.read_value()
    with launches_on([0]):
        step(tf.ones(300))
    assert (before.numpy() == 1).all() and (variable.numpy() == 0.5).all()


def test_xla_updates_the_state_in_place():
    variables = [tf.Variable(np.ones(777, "f")) for _ in range(40)]
    optimizer = tf_optim.AdamW(0.01, global_clipnorm=1.0, backend="native")
    optimizer.build(variables)

    @tf.function(jit_compile=True)
    def step(gradients):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    hlo = step.experimental_get_compiler_ir([tf.ones(777)] * 40)(stage="optimized_hlo")
    makers = set(re.findall(r"= f32\[777\]\S* ([\w-]+)\(", hlo))
    assert "custom-call(" in hlo and makers - {"get-tuple-element"} == {"parameter"}
