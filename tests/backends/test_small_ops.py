"""The one op that stands in for the small ones around a traced step."""

import numpy as np
import pytest
import tensorflow as tf

from scripts import count_launches
from tests import table
from tests.harness import CheckedRun, needs_xla
from tf_optim._backends.native import fuse_scalar_ops, kernel_self_test, library, translation

AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -7.25, 1e-30, 3e38, 1e300, np.inf, -np.inf, np.nan]


def live_ops(tensors):
    found, pending = set(), [x.op for x in tensors]
    while pending:
        op = pending.pop()
        pending += [] if op in found else [x.op for x in op.inputs]
        found.add(op)
    return {op.type for op in found} - {"Const", "Placeholder", "IdentityN"}


def compare(function, *arguments, left=()):
    """Returns the types of the ops that were traced."""
    arguments, traced = [tf.constant(x) for x in arguments], set()

    @tf.function(autograph=False)
    def run(*arguments):
        results = fuse_scalar_ops.fuse(function(*arguments))
        assert live_ops(results) == {"TfOptimScalars", *left}
        traced.update(op.type for op in results[0].graph.get_operations())
        return results

    for k, (actual, expected) in enumerate(zip(run(*arguments), function(*arguments), strict=True)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        exact = actual.dtype != tf.float64
        np.testing.assert_allclose(actual, expected, 0 if exact else 1e-14, err_msg=str(k))
    return traced


def in_any_dtype(x, y):
    results = [x + y, x - y, x * y, tf.square(x), tf.minimum(x, y), tf.maximum(x, y)]
    results += [x == y, x != y, x < y, x <= y, x > y, x >= y, tf.where(x < y, x, y)]
    results += [(x < y) & (x > 0), (x < y) | (x > 0), ~(x < y), tf.cast(x < y, x.dtype)]
    return results + [tf.cast(x + y, dtype) for dtype in (tf.float32, tf.float64, tf.bool)]


def in_floats(x, y):
    return [*in_any_dtype(x, y), x / y, -x, abs(x), tf.floor(x), tf.math.is_finite(x)]


def in_float64(x, y):
    functions = tf.sqrt, tf.math.rsqrt, tf.exp, tf.math.log, tf.cos, tf.sinh, tf.asinh
    results = [*(f(x) for f in functions), x**y, x**0.5, x**2, x % y, tf.cast(x * 9, tf.int64)]
    return [*results, tf.sqrt(-x), tf.math.log(x * 0)]


def rearranged(x, v):
    parts = [x[1], x[..., -1], x[::-1, None, 1:3], x[2, 1], tf.concat([v[1:], [x[0, 0]], v], 0)]
    parts += [*tf.unstack(x, axis=1), tf.stack([v, x[:, 0]], 1), tf.reshape(x, [2, -1])]
    parts += [tf.broadcast_to(v, [2, 5]), tf.fill([3], v[0]), tf.identity(v)]
    parts += [x * tf.expand_dims(v, 1), x + x[0], tf.concat([x, x[::-1] + 1], 1)]
    folds = [f(p) for p in parts for f in (tf.reduce_sum, tf.reduce_min, tf.reduce_max)]
    return [*parts, *folds, tf.reduce_sum(x, 0), tf.reduce_max(x, -1, keepdims=True)]


def test_every_translation_gives_what_the_stock_op_does():
    random, pairs = np.random.default_rng(0), np.meshgrid(AWKWARD, AWKWARD)
    with np.errstate(over="ignore"):
        traced = compare(in_floats, *pairs) | compare(in_floats, *np.float32(pairs))
    whole = np.int64([0, 1, -1, 5, 2**31, 2**53 + 1, -(2**63), 2**63 - 1])
    traced |= compare(in_any_dtype, whole, whole[:, None])
    traced |= compare(in_float64, random.uniform(0.1, 5, 9), random.uniform(-3, 3, 9))
    traced |= compare(rearranged, random.uniform(size=(5, 4)), random.uniform(size=5))
    assert traced >= translation.TRANSLATIONS.keys()
    assert kernel_self_test.scalars_fault("/CPU:0", False) is None


def test_what_it_cannot_do_stays_a_stock_op():
    def function(x, narrow, large):
        parts = tf.tanh(x), tf.exp(narrow), tf.reduce_sum(large)
        return [tf.cast(part, tf.float64) * 2 + 1 for part in parts]

    left = "Tanh", "Exp", "Sum"
    compare(function, np.ones(3), np.float32(0.3), np.ones(20000), left=left)


def test_a_long_chain_and_its_control_dependencies():
    @tf.function(autograph=False)
    def run(x):
        with tf.control_dependencies([tf.debugging.Assert(x > 0, ["not positive"])]):
            x = tf.identity(x)
        for _ in range(1100):
            x = tf.abs(x)
        (x,) = fuse_scalar_ops.fuse([x])
        assert [op.type for op in x.op.inputs[0].op.control_inputs] == ["Assert"]
        return x

    assert run(tf.constant(2.0)) == 2


@pytest.mark.parametrize("name", count_launches.CASES)
@pytest.mark.usefixtures("on_cpu")
def test_a_step_has_few_launches_beside_the_fused_ops(front_end, name):
    nodes = count_launches.optimised_graph(count_launches.CASES[name](front_end))
    assert 0 < count_launches.launches(nodes).total() <= 8


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "YellowFin"])
def test_a_traced_run_with_micro_steps_and_a_skip_follows_the_oracle(name):
    batches = table.batches(8)
    batches[1][2][0] = np.nan
    run = CheckedRun(name, table.weights(), mode="graph", **table.options_for(name)).train(batches)
    assert (run.oracle.iterations, run.oracle.skipped_steps) == (2, 1)


@pytest.mark.parametrize(
    ("backend", "compiled"), [("portable", False), pytest.param("native", True, marks=needs_xla)]
)
def test_other_steps_do_without(front_end, backend, compiled):
    variable, optimizer = tf.Variable([1.0]), front_end.Adam(backend=backend)
    step = tf.function(
        lambda: optimizer.apply_gradients([(tf.ones(1), variable)]), jit_compile=compiled
    )
    types = {op.type for op in step.get_concrete_function().graph.get_operations()}
    assert "Pow" in types and "TfOptimScalars" not in types


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"program": "load float64 2\nstore float64 2 1 1"}, "reads outside the 2 cells"),
        ({"program": "load float64 3\nstore float64 2 0 1"}, "input 0 must hold 3 of float64"),
        ({"Tout": [tf.float32]}, "output 0 must hold 2 of float64, got float32"),
        ({"shapes": [[2**40]]}, "an output has over"),
        ({"shapes": []}, "shapes"),
    ],
)
def test_a_bad_call_is_an_error(changes, message):
    arguments = {"program": "load float64 2\nstore float64 2 0 1", "Tout": [tf.float64]}
    arguments |= {"shapes": [[2]]} | changes

    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=message):
        library.load().ops.tf_optim_scalars(inputs=[np.ones(2)], **arguments)
