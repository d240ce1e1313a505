"""The adaptive range, its checkpoints, and the log."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tests.quantization import reference
from tests.quantization.reference import assert_same_bits, read_log
from tf_optim import Quantizer, QuantizeSpec, quantize

HEADER = (
    "sat_pct ftz_pct exp_max exp_min max mean stdv mean+stdv5 max_stat_lo max_stat_hi count name"
)


def drifting(count, size=200):
    random = np.random.default_rng(0)
    return [
        np.float32(random.normal(size=size) * 2 ** random.uniform(-20, 20)) for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        (1024, [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80]),
        (7, [1, 2, 3, 4, 5, 6, 8, 10, *range(12, 81, 4)]),
        (1, list(range(1, 81))),
    ],
)
def test_the_schedule(tmp_path, frequency, expected):
    quantizer = Quantizer(QuantizeSpec(frequency=frequency, logfile=tmp_path / "log"))
    run = tf.function(lambda: quantizer(tf.ones(3)))
    for _ in range(80):
        run()
    assert [int(row[-2]) for row in read_log(tmp_path / "log")[1:]] == expected


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("fields", [{}, {"mode": 1, "stdv_mul": 1.5, "bias_pad": -1}])
def test_values_and_log_match_the_reference(tmp_path, backend, fields):
    path = tmp_path / "log"
    spec = QuantizeSpec(logfile=path, **fields)
    quantizer, expected = Quantizer(spec, name="a/b", backend=backend), reference.Adaptive(spec)
    for x in drifting(30):
        assert_same_bits(quantizer(x), expected(x))
        assert quantizer.emax == expected.emax
    assert read_log(path) == [HEADER.split(), *([*row, "a/b"] for row in expected.rows)]


@pytest.mark.parametrize("x", [[0.0, 0.0], [1.0, np.inf], [1.0, np.nan], [], [1e-40]])
@pytest.mark.parametrize("mode", [0, 1])
def test_input_without_a_scale_keeps_the_range(x, mode):
    quantizer = Quantizer(QuantizeSpec(mode=mode))
    quantizer([0.1] * 3)  # whose variance rounds to below 0 in some precisions
    assert quantizer.emax == -2
    assert_same_bits(quantizer(np.float32(x)), reference.rounded(x, quantizer.spec, -2))
    assert quantizer.emax == -2


def test_the_range_stays_inside_float32():
    quantizer = Quantizer(QuantizeSpec(bias_pad=8))
    assert np.isfinite(quantizer([3.4e38]))
    assert quantizer.emax == 127
    quantizer([1.2e-38])
    assert quantizer.emax == 15 - 127


def test_each_direction_has_its_own_range_and_rows(tmp_path):
    quantizer = Quantizer(QuantizeSpec(logfile=tmp_path / "new" / "log"), name="q")
    x = tf.Variable([1.0, 3.0])

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            loss = quantize(x, quantizer) * 2.0**-30
        return tape.gradient(loss, x)

    assert_same_bits(gradient(), [2.0**-30] * 2)
    assert (quantizer.emax, quantizer.gradient_emax) == (3, -28)
    assert [row[-1] for row in read_log(tmp_path / "new" / "log")] == ["name", "q", "q_grad"]


def test_a_checkpoint_resumes_bit_for_bit_on_the_other_backend(tmp_path):
    inputs, spec = drifting(18), QuantizeSpec(stochastic=2)
    first, second = Quantizer(spec, backend="native"), Quantizer(spec, backend="portable")
    for x in inputs[:8]:
        first(x)
    path = tf.train.Checkpoint(q=first).save(str(tmp_path / "ckpt"))
    tf.train.Checkpoint(q=second).restore(path).assert_consumed()
    for x in inputs[8:]:
        assert_same_bits(second(x), first(x))


def test_xla_adapts_and_warns_that_it_cannot_log(tmp_path):
    spec = QuantizeSpec(logfile=tmp_path / "log")
    quantizer, expected = Quantizer(spec), reference.Adaptive(spec)
    run = tf.function(lambda x: quantizer(x), jit_compile=True)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        outputs = [run(x) for x in drifting(9)]
    assert_same_bits(outputs, [expected(x) for x in drifting(9)])
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("graph", [False, True])
def test_replicas_measure_together_and_one_logs(tmp_path, mirrored_strategy, graph):
    spec = QuantizeSpec(logfile=tmp_path / "log")
    with mirrored_strategy.scope():
        quantizer = Quantizer(spec)
    forward, backward = reference.Adaptive(spec), reference.Adaptive(spec)

    def on_replica(pair):
        x = pair[tf.distribute.get_replica_context().replica_id_in_sync_group]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = quantizer(x)
        return y, tape.gradient(y, x, 8 * x)

    def run(pair):
        return mirrored_strategy.experimental_local_results(
            mirrored_strategy.run(on_replica, (pair,))
        )

    run = tf.function(run) if graph else run
    for pair in np.reshape(drifting(16), (8, 2, -1)):
        ys, gradients = zip(*run(tf.constant(pair)), strict=True)
        assert_same_bits(ys, forward(pair))
        assert_same_bits(gradients, backward(8 * pair))
    for variable in quantizer.variables:
        np.testing.assert_array_equal(*variable.values)
    rows = [row[:-1] for row in read_log(tmp_path / "log") if row[-1] == "quantize"]
    assert rows == forward.rows


def test_a_bare_spec_draws_the_same_fresh_bits_on_each_replica(mirrored_strategy):
    spec = QuantizeSpec(frequency=0, stochastic=2, emax=2)
    run = tf.function(lambda: mirrored_strategy.run(lambda: quantize(tf.fill([99], 1.06), spec)))
    first, second = run().values, run().values
    assert_same_bits(*first)
    assert_same_bits(*second)
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize(
    ("jobs", "task", "writes"),
    [
        (["worker"], ("worker", 0), True),
        (["worker"], ("worker", 1), False),
        (["chief", "worker"], ("worker", 0), False),
        (["chief", "worker"], ("chief", 0), True),
    ],
)
def test_only_the_chief_logs(tmp_path, monkeypatch, jobs, task, writes):
    cluster = {job: ["127.0.0.1:1", "127.0.0.1:2"] for job in jobs}  # never contacted
    config = {"cluster": cluster, "task": {"type": task[0], "index": task[1]}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    Quantizer(QuantizeSpec(logfile=tmp_path / "log"))([1.0])
    assert (tmp_path / "log").exists() == writes
