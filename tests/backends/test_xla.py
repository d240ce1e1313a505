"""The native step inside a compiled function."""

import re

import numpy as np
import pytest
import tensorflow as tf

from tests import table
from tests.harness import CheckedRun, Run, changed, draw, needs_xla, to_tensor
from tests.oracle import Rows

pytestmark = needs_xla


@pytest.mark.parametrize(
    ("name", "state_dtype"), [("AdamW", "float32"), ("Adam", "int8"), ("YellowFin", "bfloat16")]
)
def test_the_optimized_program_copies_no_variable_or_slot(front_end, name, state_dtype):
    front, options = front_end.__name__.split(".")[-1], table.options_for(name)
    run = Run(name, table.weights(), front, "xla", state_dtype=state_dtype, **options).build()
    gradients = [to_tensor(gradient) for gradient in table.batches(1)[0]]
    step = tf.function(
        lambda values, ids, *dense: run.apply([tf.IndexedSlices(values, ids), *dense]),
        jit_compile=True,
        autograph=False,
    )
    arguments = gradients[0].values, gradients[0].indices, *gradients[1:]
    program = step.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo")
    assert program.count('custom_call_target="tf_optim_step"') == 2 + (front == "keras2")
    makers = set(re.findall(r"= \w+\[(?:130,33|3,40,35)\]\S* ([\w-]+)\(", program))
    assert makers - {"get-tuple-element"} == {"parameter"}


@pytest.mark.parametrize("shape", [(16, 16), (5, 40)])
def test_a_transposed_gradient_is_read_in_the_right_order(shape):
    run = CheckedRun("SGD", draw(0, [shape]), learning_rate=1.0, global_clipnorm=1.0)
    compiled = tf.function(lambda g: run.apply([tf.transpose(g)]), jit_compile=True)
    run.function = lambda gradients: compiled(gradients[0].numpy().T.copy())
    run.step(draw(1, [shape]))


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}, {"lazy": True}], ids=str)
@pytest.mark.usefixtures("on_cpu")
def test_a_bad_row_id_is_ignored_as_by_stock_ops(options):
    run, clean = (Run("Adam", draw(0, [(5, 2), (3,)]), mode="xla", **options) for _ in "ab")
    values, dense = draw(1, [(3, 2), (3,)])
    run.step([Rows(np.int32([5, 0, -1]), values), dense])
    clean.step([Rows(np.int32([0]), values[1:2]), dense])
    assert not changed(clean.bits(), run.bits()) and run.optimizer.iterations.numpy() == 1


def test_the_optimized_program_copies_none_of_hundreds_of_variables():
    shapes = [(11, 13)] * 300
    run = Run("Adam", draw(0, shapes), mode="xla", global_clipnorm=1.0).build()
    gradients = [tf.constant(g) for g in draw(1, shapes)]
    step = tf.function(run.apply, jit_compile=True, autograph=False)
    program = step.experimental_get_compiler_ir(gradients)(stage="optimized_hlo")
    makers = re.findall(r"= \w+\[11,13\]\S* ([\w-]+)\(", program)
    assert set(makers) - {"get-tuple-element"} == {"parameter"}
    assert makers.count("parameter") >= 4 * len(shapes)


def test_a_number_of_rows_known_only_at_run_time():
    """XLA pads what `unique` returns, and the padding must not count."""
    run = CheckedRun("LazyAdam", draw(0, [(6, 2)]), learning_rate=0.1, global_clipnorm=1.0)

    @tf.function(jit_compile=True)
    def step(table, ids):
        ids = tf.unique(ids).y
        run.apply([tf.IndexedSlices(tf.gather(table, ids), ids)])

    (values,), ids = draw(1, [(6, 2)]), np.int32([3, 3, 5, 3])
    run.function = lambda _: step(values, ids)
    run.train([[Rows(np.int32([3, 5]), values[[3, 5]])]] * 2)


def test_shapes_that_the_trace_leaves_open():
    options = {"learning_rate": 0.1, "global_clipnorm": 1.0}
    run = CheckedRun("LazyAdam", draw(0, [(6, 2), (3, 4)]), **options)
    floats = tf.TensorSpec([None, None])

    @tf.function(jit_compile=True, input_signature=[floats, tf.TensorSpec([None], "int32"), floats])
    def step(values, ids, dense):
        run.apply([tf.IndexedSlices(values, ids), dense])

    run.function = lambda given: step(given[0].values, given[0].indices, given[1])
    for ids in ([1], [5, 0, 5], [*range(6)] * 3000):
        values, dense = draw(1, [(len(ids), 2), (3, 4)])
        run.step([Rows(np.int32(ids), np.round(values * 64) / 64), dense])
    before = run.bits()
    for shapes in ([(2, 2), (3, 4)], [(1, 2), (4, 3)], [(1, 3), (3, 4)]):
        values, dense = draw(1, shapes)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"[Ss]hape"):
            step(values, np.int32([1]), dense)
    assert not changed(before, run.bits())


@pytest.mark.usefixtures("on_cpu")
def test_a_trace_made_without_xla_is_refused_by_a_compiled_caller_with_the_cure():
    run = Run("Adam", draw(0, [(3,)])).build()
    step = tf.function(lambda: run.apply([tf.ones(3)]), autograph=False)
    step()
    before = run.bits()
    with pytest.raises(ValueError, match=r"step\.python_function"):
        tf.function(lambda: step(), jit_compile=True)()
    assert not changed(before, run.bits())
    tf.function(lambda: step.python_function(), jit_compile=True)()
    assert run.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0, "use_ema": True}], ids=str)
@pytest.mark.usefixtures("on_cpu")
def test_a_portable_trace_made_without_xla_serves_a_compiled_caller(options):
    run = CheckedRun("Adam", draw(0, [(3,), ()]), learning_rate=0.1, backend="portable", **options)
    step = tf.function(run.apply, autograph=False)
    for run.function in (step, tf.function(lambda g: step(g), jit_compile=True)):
        run.step(draw(1, [(3,), ()]))
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.usefixtures("on_cpu")
def test_a_trace_made_under_xla_also_runs_without():
    run = CheckedRun("Adam", draw(0, [(3,)]), learning_rate=0.1)
    run.function = step = tf.function(run.apply, autograph=False)
    gradients = draw(1, [(3,)])
    for run.function in (tf.function(lambda g: step(g), jit_compile=True), step):
        run.step(gradients)
    assert step.experimental_get_tracing_count() == 1


def test_a_value_read_in_the_same_program_keeps_its_bits(front_end):
    variable, optimizer = tf.Variable(tf.ones(300)), front_end.SGD(0.5, backend="native")

    @tf.function(jit_compile=True)
    def step():
        before = variable.read_value()
        for _ in range(2):
            optimizer.apply_gradients([(variable.read_value(), variable)])
        return before

    outside = variable.read_value()
    assert [np.unique(x).tolist() for x in (step(), outside, variable)] == [[1], [1], [0.25]]


def test_gates_lazy_rows_scalars_and_empty_gradients():
    shapes = [(9, 7), (), (0, 3), (4, 2)]
    groups = [{"match": "w0", "gate_block": (2, 3)}]
    options = {"groups": groups, "lazy": True, "use_ema": True, "clipnorm": 1.0}
    run = CheckedRun("Adam", draw(0, shapes), mode="xla", learning_rate=0.1, **options)
    for k in (1, 2):
        rows, scalar, empty, no_rows = draw(k, [(3, 7), (), (0, 3), (0, 2)])
        run.set_gate(0, np.arange(15).reshape(5, 3) % (k + 1))
        run.step([Rows(np.int32([8, 2, 8]), rows), scalar, empty, Rows(np.int32([]), no_rows)])
