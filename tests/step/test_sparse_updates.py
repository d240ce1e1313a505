"""Sparse gradients, lazy rows and gates."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import (
    BACKENDS,
    FORMATS,
    FRONT_ENDS,
    CheckedRun,
    Run,
    assert_close,
    bits,
    changed,
    draw,
)
from tests.oracle import Rows, gate_mask

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("ids", [np.int32([2, 2, 7]), np.int64([2, 7, 2]), np.int32([])], ids=str)
@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_a_sparse_gradient_equals_its_dense_form(name, ids, backend):
    options = {"clipnorm": 1.0, "weight_decay": 0.1, "backend": backend}
    sparse, dense = (Run(name, draw(0, [(9, 5)]), **options) for _ in range(2))
    (values,), summed = draw(1, [(len(ids), 5)]), np.zeros((9, 5), np.float32)
    np.add.at(summed, ids, values)
    sparse.train([draw(2, [(9, 5)]), [Rows(ids, values)]])
    dense.train([draw(2, [(9, 5)]), [summed]])
    assert_close(sparse.variables[0], dense.variables[0], 1e-7)
    for slot, array in sparse.arrays(0).items():
        assert_close(array, dense.arrays(0)[slot], 1e-6)


def test_a_lazy_step_makes_nothing_the_size_of_the_table(front_end, backend):
    table = tf.Variable(tf.zeros((1_000_000, 2)))
    inner = front_end.AdamW(lazy=True, global_clipnorm=1.0, backend=backend)
    optimizer = front_end.LossScaleOptimizer(inner)

    @tf.function(autograph=False)
    def step(values, ids):
        optimizer.apply_gradients([(tf.IndexedSlices(values, ids, tf.shape(table)), table)])

    arguments = tf.ones((256, 2)), tf.range(256) * 1000
    step(*arguments)
    assert np.count_nonzero(table.numpy()) == 512
    graph = step.get_concrete_function(*arguments).graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    large = {
        node.op
        for node in nodes
        for shape in node.attr["_output_shapes"].list.shape
        if any(dim.size >= 1_000_000 for dim in shape.dim)
    }
    assert large <= {"ReadVariableOp"}  # which TensorFlow adds after a scatter, and then prunes


def test_zero_rows_of_a_dense_gradient_are_skipped_only_for_a_lazy_group(backend):
    shapes = [(3, 1100)] * 2
    groups = [{"match": "w0", "lazy": True}]
    run = Run("LazyAdam", draw(0, shapes), groups=groups, backend=backend).train([draw(1, shapes)])
    before, g = [variable.numpy() for variable in run.variables], np.zeros((3, 1100), np.float32)
    g[1, -1], g[2, 0] = 1, np.nan
    run.step([g, g])
    moved = [
        (v.numpy() != old).all(1).tolist() for v, old in zip(run.variables, before, strict=True)
    ]
    assert moved == [[False, True, True], [True, True, True]]


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_closed_blocks_and_idle_rows_keep_their_bits(state_dtype, backend):
    shapes = [(3, 23, 70), (400, 17)]
    groups = [{"match": "w0", "gate_block": (32, 32)}, {"match": "w1", "lazy": True}]
    options = {"use_ema": True, "global_clipnorm": 1.0, "state_dtype": state_dtype}
    run = CheckedRun("AdamW", draw(0, shapes), groups=groups, backend=backend, **options)
    gate = run.optimizer.gate(run.variables[0]).numpy()
    np.testing.assert_array_equal(gate, np.ones((3, 3)))
    run.train(draw(k, shapes) for k in (1, 2))

    def states():
        return [
            {name: value.numpy() for name, value in run.optimizer.read_state(variable).items()}
            for variable in run.variables
        ]

    gate[0, 1] = gate[2, 2] = 0
    run.set_gate(0, gate)
    closed, before = ~gate_mask(gate, (32, 32), shapes[0]), states()
    dense, rows = draw(3, [shapes[0], (2, 17)])
    dense[closed] = np.nan  # which counts neither in the norm nor in the finite test
    run.step([dense, Rows(np.int32([1, 0]), rows)])
    assert run.oracle.iterations == 3
    for name, value in states()[0].items():
        np.testing.assert_array_equal(value[closed], before[0][name][closed])
    for name in ("m", "v"):
        np.testing.assert_array_equal(states()[1][name][2:], before[1][name][2:])


@pytest.mark.parametrize("front", FRONT_ENDS)
@pytest.mark.parametrize("block", [5, 32])
def test_packed_blocks_follow_their_gate_attribute(front, block, backend, monkeypatch):
    shape, gate = (6, block, block), tf.Variable([1.0, 0, 0.5, 0, 1, 1])

    def build_with_gate(run):
        run.variables[0].gate = gate
        return Run.build(run)

    monkeypatch.setattr(CheckedRun, "build", build_with_gate)
    options = {"gated": True, "use_ema": True, "state_dtype": "int8", "backend": backend}
    run = CheckedRun("BlocksparseAdam", draw(0, [shape]), front, "graph", **options)
    for k in range(3):
        run.set_gate(0, np.roll(gate.numpy(), 1))
        run.step(draw(k + 1, [shape]))


@pytest.mark.parametrize("front", FRONT_ENDS)
def test_checkpoints_hold_the_gate(front, backend, tmp_path):
    options = {"groups": [tf_optim.Group("w0", gate_block=(2, 2))], "backend": backend}
    first, second = (Run("Adam", draw(0, [(3, 3)]), front, **options) for _ in range(2))
    first.build().optimizer.gate(first.variables[0]).assign([[1, 0], [0, 1]])
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run")))
    assert not changed(*(bits(run.train([draw(1, [(3, 3)])]).variables) for run in (first, second)))
    assert second.optimizer.gate(second.variables[0]).numpy().tolist() == [[1, 0], [0, 1]]
