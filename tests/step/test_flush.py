"""`flush` after k micro-steps is the update of an optimizer that accumulates k."""

import numpy as np
import pytest
import tensorflow as tf

from tests import table, training
from tests.harness import BACKENDS, FRONT_ENDS, Run, assert_same_update, bits, changed
from tests.keras import subclasses

MODES = ["eager", "graph", "xla"]


def flush(run, mode):
    if mode == "eager":
        run.optimizer.flush()
    else:
        tf.function(lambda: run.optimizer.flush() and None, jit_compile=mode == "xla")()


@pytest.mark.parametrize(("k", "name"), list(enumerate(table.OPTIMIZERS)))
def test_it_equals_a_shorter_accumulation(k, name):
    mode = "xla" if k % 12 == 0 else MODES[k % 4 == 2]
    options = table.options_for(name, backend=BACKENDS[k % 3 == 1])
    runs = [
        Run(name, table.weights(), FRONT_ENDS[k % len(FRONT_ENDS)], **options | accumulation)
        for accumulation in ({"gradient_accumulation_steps": n} for n in (5, 2))
    ]
    batches = table.batches(4)
    for pair in (batches[:2], batches[2:]):
        flush(runs[0].train(pair), mode)
        runs[1].train(pair)
    assert int(runs[0].optimizer.iterations) == 2
    for ours, expected, start in zip(
        *(r.variables for r in runs), table.weights().values(), strict=True
    ):
        assert_same_update(ours.numpy(), expected.numpy(), start)


@pytest.mark.parametrize("mode", MODES)
def test_with_no_micro_step_nothing_changes(front, mode):
    for options in ({}, {"gradient_accumulation_steps": 2}):
        run = Run("Adam", table.weights(), front, use_ema=True, global_clipnorm=1.0, **options)
        run.optimizer.flush()
        before = run.train(table.batches(2)).bits()
        flush(run, mode)
        assert not changed(before, run.bits())


def test_a_rule_written_in_python(front, front_end):
    results = []
    for count in (5, 2):
        made = subclasses.sign_momentum(front, front_end.Optimizer)
        optimizer = made(gradient_accumulation_steps=count)
        variables = subclasses.variables_of(front)
        subclasses.trained(optimizer, variables, range(2))
        optimizer.flush()
        results.append([variable.numpy() for variable in variables])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("locally", [False, True])
def test_after_fit_on_two_replicas(front_end, keras, mirrored_strategy, locally):
    results = []
    for count in (4, 3):
        with mirrored_strategy.scope():
            inner = front_end.Adam(
                0.1, gradient_accumulation_steps=count, accumulate_locally=locally, lazy=True
            )
            model = training.compiled(keras, front_end.LossScaleOptimizer(inner))
        training.fit(model, 3)
        model.optimizer.flush()
        assert (inner.iterations.numpy(), inner.skipped_steps.numpy()) == (1, 0)
        results.append(model.get_weights())
    for ours, expected, start in zip(
        *results, training.make_model(keras).get_weights(), strict=True
    ):
        assert_same_update(ours, expected, start)


def test_loaded_micro_steps_are_not_forgotten(front, tmp_path):
    run, other = (Run("SGD", table.weights(), front, gradient_accumulation_steps=3) for _ in "ab")
    other.checkpoint().read(run.train(table.batches(2)).checkpoint().write(str(tmp_path / "c")))
    with pytest.raises(ValueError, match="not built"):
        other.optimizer.flush()
    other.build().optimizer.flush()
    run.optimizer.flush()
    assert int(other.optimizer.iterations) == 1 and not changed(run.bits(), other.bits())


def test_it_goes_on_from_the_training_weights_while_the_average_is_in_the_model(front):
    options = {"use_ema": True, "gradient_accumulation_steps": 2}
    run, plain = (
        Run("SGD", table.weights(), front, **options).train(table.batches(5)) for _ in "ab"
    )
    plain.optimizer.flush()
    with run.optimizer.averaged_weights(), plain.optimizer.averaged_weights():
        run.optimizer.flush()
        assert not changed(bits(run.variables), bits(plain.variables))
    assert int(run.optimizer.iterations) == 3 and not changed(run.bits(), plain.bits())
