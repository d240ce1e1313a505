"""Starting afresh: `reset_state`, and zeroing the optimizer's variables."""

import numpy as np
import pytest
import tensorflow as tf

from tests import table
from tests.harness import Run, bits, changed, draw, first_average, state_of


def rewind(run):
    for variable, value in zip(run.variables, run.weights.values(), strict=True):
        variable.assign(value)


@table.covering(1, ["native"])
def test_a_reset_optimizer_repeats_its_run(name, front, backend, state_dtype):
    options = table.options_for(name, state_dtype=state_dtype)
    used, fresh = (Run(name, table.weights(), front, "graph", **options) for _ in range(2))
    for run in (used, fresh):
        run.build().optimizer.set_lr_scale("kernel", 0.25)
    used.train(table.batches(5, seed=2)).optimizer.reset_state()
    rewind(used)
    assert not changed(used.bits(), fresh.bits())
    assert not changed(*(run.train(table.batches(4)).bits() for run in (used, fresh)))


def test_a_reset_of_some_variables_leaves_the_others(front):
    shapes = [(3,), (4,)]
    run = Run("Adam", draw(0, shapes), front, learning_rate=0.1, use_ema=True)
    run.train([draw(1, shapes)] * 5)
    kept, before = bits(run.arrays(0).values()), run.variables[1].numpy()
    run.optimizer.reset_state("w1")
    assert bits(run.arrays(0).values()) == kept and run.optimizer.iterations.numpy() == 5
    run.step(draw(2, shapes))
    np.testing.assert_allclose(np.abs(run.variables[1].numpy() - before), 0.1, 1e-4)
    assert bits([run.arrays(1)["average"]]) == bits(
        [first_average(front, before, run.variables[1])]
    )


@pytest.mark.parametrize("how", ["assign", "set_weights"])
@pytest.mark.parametrize("name", ["AdamW", "YellowFin", "SGD"])
def test_zeroed_variables_are_a_fresh_optimizer(front, front_end, name, how):
    options = table.options_for(name, state_dtype="int8", param_qspec="e5f10")
    used, fresh = (Run(name, table.weights(), front, **options) for _ in range(2))
    for run in (used, fresh):
        run.optimizer = front_end.LossScaleOptimizer(run.optimizer, initial_scale=4.0)
    used.train(table.batches(5, seed=2)).optimizer.set_lr_scale("kernel", 0.0)
    zeros = [np.zeros_like(variable.numpy()) for variable in state_of(used.optimizer)]
    if how == "set_weights":
        used.optimizer.set_weights(zeros)
    for variable, zero in (
        zip(state_of(used.optimizer), zeros, strict=True) if how == "assign" else ()
    ):
        variable.assign(zero)
    used.optimizer.learning_rate = options["learning_rate"]
    rewind(used)
    assert not changed(*(bits(run.train(table.batches(7)).variables) for run in (used, fresh)))


def test_a_wrappers_reset_includes_its_scale(front, front_end):
    wrapper, variable = front_end.LossScaleOptimizer(front_end.SGD()), tf.Variable([1.0])
    wrapper.build([variable])
    before = bits(state_of(wrapper))
    wrapper.apply_gradients([(tf.constant([np.inf]), variable)])
    assert changed(before, bits(state_of(wrapper)))
    wrapper.reset_state()
    assert not changed(before, bits(state_of(wrapper)))
