"""`rowwise=True`: one second moment for each row."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import models, table
from tests.harness import (
    BACKENDS,
    FORMATS,
    FRONT_ENDS,
    CheckedRun,
    Run,
    assert_close,
    assert_same_update,
    changed,
    class_of,
    draw,
    run_python,
    warnings_of,
)
from tests.oracle import Rows, rules
from tests.oracle.step import PRESETS
from tests.step.test_random_steps import Draw, redraw_gates

NAMES = ["Adagrad", "RMSprop", *(name for name in PRESETS if PRESETS[name][0] is rules.adam)]


def options_for(name, **others):
    options = table.options_for(name, rowwise=True, **others)
    return options | ({"centered": False} if name == "RMSprop" else {})


@pytest.mark.parametrize("backend", BACKENDS)
def test_adagrad_by_hand(front, backend):
    options = {"initial_accumulator_value": 0.5, "epsilon": 0.0, "rowwise": True, "lazy": True}
    run = Run("Adagrad", [np.zeros((3, 2), np.float32)], front, backend=backend, **options)
    run.optimizer.learning_rate = 1.0
    run.step([Rows(np.array([2, 0, 2]), np.float32([[1, 2], [4, 1], [0, 4]]))])
    state = run.optimizer.read_state(run.variables[0])
    np.testing.assert_array_equal(state["accumulator"], [9, 0.5, 19])
    assert_close(run.variables[0], [[-4 / 3, -1 / 3], [0, 0], np.divide([-1, -6], 19**0.5)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(24))
def test_random_options_follow_the_oracle(seed, backend):
    random, name = Draw(seed), NAMES[seed % 4]
    front, weights = random.one(FRONT_ENDS), random.weights()
    options = random.options(name, front) | ({"centered": False} if name == "RMSprop" else {})
    (options if seed % 3 else options["groups"][seed % 2])["rowwise"] = True
    run = CheckedRun(name, weights, front, backend=backend, **options)
    for _ in range(5):
        redraw_gates(random, run)
        run.step([random.gradient(w, []) for w in weights])


@pytest.mark.parametrize(
    ("name", "mode", "state_dtype"),
    [(name, ("graph", "xla")[k % 2], FORMATS[k % 3]) for k, name in enumerate(NAMES)],
)
def test_each_optimizer_in_a_traced_step(name, mode, state_dtype):
    options = options_for(name, state_dtype=state_dtype, lazy=True, warmup_steps=3)
    run = CheckedRun(name, table.weights(), mode=mode, **options).train(table.batches(6))
    assert run.arrays(0)["accumulator" if name == "Adagrad" else "v"].shape == (130,)


@pytest.mark.parametrize("outer", ["SWA", "MultiOptimizer"])
def test_it_holds_inside_the_classes_of_addons(front, front_end, outer):
    options = {"learning_rate": 0.05, "rowwise": True, "clipnorm": 9.0, "warmup_steps": 3}
    alone, run = (Run("Adam", table.weights(), front, **options) for _ in range(2))
    inside = run.optimizer if outer == "SWA" else [(run.optimizer, run.variables)]
    run.optimizer = getattr(front_end.addons, outer)(inside)
    assert alone.train(table.batches(3)).bits()[:3] == run.train(table.batches(3)).bits()[:3]
    assert run.arrays(0)["v"].shape == (130,)


@pytest.mark.parametrize("name", sorted(table.OPTIMIZERS.keys() - NAMES))
def test_other_rules_refuse_it_by_name(front, name):
    make = functools.partial(class_of(front, name), **table.REQUIRED.get(name, {}))
    for options in ({"rowwise": True}, {"groups": [tf_optim.Group("w", rowwise=True)]}):
        with pytest.raises(ValueError, match=f"`rowwise=True` is for .* not for {name}.$"):
            make(**options)


def test_other_refusals(front_end):
    with pytest.raises(ValueError, match="`rowwise=True` does not go with `centered=True`"):
        front_end.RMSprop(centered=True, rowwise=True)
    group = tf_optim.Group("w", rowwise=True, optimizer=front_end.Lion())
    with pytest.raises(ValueError, match="not for Lion"):
        front_end.Adam(groups=[group]).build([tf.Variable([1.0], name="w")])
    with pytest.raises(ValueError, match="not for Lamb"):
        front_end.addons.SWA(front_end.Lamb(), rowwise=True)
    with pytest.raises(ValueError, match="`rowwise` belongs to the optimizers inside"):
        front_end.addons.MultiOptimizer([("adam", "w")], rowwise=True)
    optimizer = front_end.Adam()
    optimizer.build([tf.Variable(tf.ones([2, 2]))])
    with pytest.raises(ValueError, match="cannot change now"):
        optimizer.rowwise = True


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_simulated_format_rounds_the_rows_moments(backend):
    options = {"rowwise": True, "var_qspec": "e6f7", "backend": backend}
    run = Run("Adam", draw(0, [(5, 7)]), **options).train([draw(1, [(5, 7)])])
    v = run.arrays(0)["v"].numpy()
    assert v.all() and (v.astype(tf.bfloat16.as_numpy_dtype) == v).all()


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_a_checkpoint_resumes_exactly(front, state_dtype, tmp_path):
    def make():
        return Run("Adam", table.weights(), front, **options_for("Adam", state_dtype=state_dtype))

    first, batches = make().train(table.batches(4)), table.batches(5, seed=2)
    second = make()
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "c")))
    assert not changed(first.train(batches).bits(), second.train(batches).bits())


def test_saved_moments_are_converted_either_way(tmp_path):
    def loaded(source, **options):
        run = Run("Adagrad", table.weights(), **options).build()
        with warnings_of("") as texts:
            run.checkpoint().read(source.checkpoint().write(str(tmp_path / "c")))
        assert not texts
        return run, run.optimizer.read_state(run.variables[1])["accumulator"].numpy()

    full = Run("Adagrad", table.weights(), state_dtype="int8").train(table.batches(2))
    squares = full.optimizer.read_state(full.variables[1])["accumulator"].numpy()
    by_rows, means = loaded(full, rowwise=True)
    assert_close(means, squares.mean((1, 2)))
    np.testing.assert_array_equal(loaded(by_rows)[1], means[:, None, None] + 0 * squares)


def test_rows_of_one_weight_follow_the_stock_optimizer(front_end, keras):
    def fitted(optimizer):
        layer = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((3,)), layer])
        model.compile(optimizer, "mse")
        return models.fit(model).get_weights()[0]

    ours, stock = front_end.Adagrad(0.1, rowwise=True), keras.optimizers.Adagrad(0.1)
    assert_same_update(fitted(ours), fitted(stock), np.ones((3, 1)))


def test_no_other_array_is_as_large_as_the_table(tmp_path):
    printed = run_python(
        """
        import sys
        import tensorflow as tf
        import tf_optim

        def job(rows, backend):
            table = tf.Variable(tf.ones([rows, 64]), name="table")
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # starts the peak again
            before = peak()
            optimizer = tf_optim.Adagrad(
                rowwise=True, lazy=True, global_clipnorm=1.0, state_dtype="int8", backend=backend
            )

            def step():
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(tf.gather(table, [3, 3, 9]))
                optimizer.apply_gradients([(tape.gradient(loss, table), table)])

            for run in (step, tf.function(step, autograph=False)) * 2:
                run()
            saved = tf.train.Checkpoint(optimizer=optimizer)
            saved.read(saved.write(f"{sys.argv[1]}/{rows}{backend}"))
            step()
            return (peak() - before) / (rows * 64 * 4)

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

        with tf.device("/CPU:0"):
            for backend in ("native", "portable"):
                job(100, backend)
                print(job(2_000_000, backend))
        """,
        tmp_path,
    )
    assert max(map(float, printed.split())) < 0.25
