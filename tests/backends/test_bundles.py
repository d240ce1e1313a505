"""Steps with enough slots that a graph captures them as one."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Run, bits, changed, draw, warnings_of
from tf_optim._backends.native import bundle, library

pytestmark = pytest.mark.usefixtures("on_cpu")
SHAPES = [(3,)] * bundle.FEWEST_MEMBERS


def make(front, name="Adam", **options):
    return Run(name, draw(0, SHAPES), front, **options).build()


def gradients(seed=1):
    return [tf.constant(g) for g in draw(seed, SHAPES)]


def slot_of(run):
    return run.arrays(len(SHAPES) - 1)["m"]


def assert_like_eager(run, steps):
    eager = Run(run.name, draw(0, SHAPES), run.front_end)
    eager.train([draw(1, SHAPES)] * steps)
    np.testing.assert_allclose(slot_of(run), slot_of(eager), rtol=1e-6)
    np.testing.assert_allclose(run.variables[0].numpy(), eager.variables[0].numpy(), rtol=1e-6)


def test_the_function_captures_no_slot_and_gives_an_eager_runs_bits(front):
    options = {"use_ema": True, "global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
    run, eager = make(front, mode="graph", **options), make(front, **options)
    for each in (run, eager):
        each.train([draw(k, SHAPES) for k in range(5)])
    assert not changed(run.bits(), eager.bits())
    assert len(run.function.get_concrete_function(gradients()).captured_inputs) < len(SHAPES) + 20


def in_cond(work):
    yes = tf.Variable(True)
    return lambda: tf.cond(yes, work, lambda: None)


def in_loop(work):
    return lambda: tf.while_loop(lambda k: k < 1, lambda k: [(work(), k + 1)[1]], [tf.constant(0)])


NESTINGS = {
    "plain": lambda work: work,
    "function": lambda work: tf.function(work, autograph=False),
    "cond": in_cond,
    "loop": in_loop,
    "function in cond in loop": lambda work: in_loop(in_cond(tf.function(work, autograph=False))),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_ops_on_a_slot_keep_their_place_around_the_step(nesting):
    run, grads = make("legacy"), gradients()
    step, slot = NESTINGS[nesting](lambda: run.apply(grads)), slot_of(run)
    read = tf.function(lambda: slot + 0)

    @tf.function(autograph=False)
    def work():
        slow_zero = tf.reduce_min(tf.abs(tf.linalg.inv(tf.random.normal([150, 150])))) * 0
        slot.assign(tf.fill([3], 10 + slow_zero))
        before = slot.read_value()
        step()
        return before, slot.read_value(), read()

    for _ in range(3):
        before, *after = work()
        np.testing.assert_array_equal(before, 10)
        np.testing.assert_allclose(after, [9 + 0.1 * grads[-1]] * 2, rtol=1e-6)


def test_a_trace_from_before_an_export_takes_the_slots_along(tmp_path):
    run, module = make("legacy"), tf.Module()
    module.optimizer, module.weights = run.optimizer, run.variables

    @tf.function(autograph=False)
    def train(g):
        run.apply(tf.unstack(g))
        return {"m": slot_of(run) + 0}

    g = tf.stack(gradients())
    train(g)
    with warnings_of("was traced before this export") as texts:
        tf.saved_model.save(module, str(tmp_path), {"train": train.get_concrete_function(g)})
    assert texts
    loaded, before = tf.saved_model.load(str(tmp_path)), run.bits()
    m = loaded.signatures["train"](g=g)["m"]
    assert not changed(before, run.bits())
    np.testing.assert_array_equal(m, train(g)["m"])
    assert bits(loaded.weights) == bits(run.variables)


def test_a_concrete_function_as_an_attribute_is_refused_with_its_cure(tmp_path):
    run, module = make("legacy"), tf.Module()
    module.optimizer, module.weights, grads = run.optimizer, run.variables, gradients()
    module.train = tf.function(lambda: run.apply(grads), autograph=False).get_concrete_function()
    with warnings_of(""), pytest.raises(ValueError, match="with an `input_signature`"):
        tf.saved_model.save(module, str(tmp_path))


def test_each_replica_has_its_own(front, mirrored_strategy):
    with mirrored_strategy.scope():
        run = make(front)
    grads = gradients()

    @tf.function(autograph=False)
    def step():
        mirrored_strategy.run(lambda: run.apply([g / 2 for g in grads]))

    step(), step()
    assert_like_eager(run, 2)
    np.testing.assert_array_equal(*slot_of(run).values)


def test_a_key_that_names_no_bundle_is_refused():
    state = [tf.Variable([1.0]).handle, tf.Variable(np.uint64(7)).handle]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a bundle"):
        library.load().ops.tf_optim_apply(state, [[1.0]], [0.0], "v2 variables=1\nsgd id=0")
