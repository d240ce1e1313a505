"""`gradient_transformers` see summed, unscaled gradients, before clipping."""

import numpy as np
import pytest
import tensorflow as tf

from tests import training
from tests.harness import bits
from tests.keras.subclasses import assert_same_training, gradients, trained, variables_of


def squashed(pairs):
    return [(tf.tanh(3 * tf.convert_to_tensor(g)), variable) for g, variable in pairs]


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_they_come_after_unscaling_and_before_clipping(front, front_end, mode):
    options = {"learning_rate": 0.1, "momentum": 0.5, "global_clipnorm": 2.0}
    optimizer = front_end.SGD(**options, gradient_transformers=[squashed], loss_scale_factor=4.0)
    actual = trained(optimizer, variables_of(front), mode=mode)
    plain, twins = front_end.SGD(**options), variables_of(front)
    for k in range(3):
        unscaled = [tf.convert_to_tensor(g) / 4 for g in gradients(k)]
        plain.apply_gradients(squashed(zip(unscaled, twins, strict=True)))
    assert_same_training(actual, [twin.numpy() for twin in twins])


def test_two_replicas_in_a_wrapper_equal_one_without(keras, front_end, mirrored_strategy):
    single = training.compiled(keras, front_end.SGD(0.1, gradient_transformers=[squashed]))
    with mirrored_strategy.scope():
        inner = front_end.SGD(0.1, gradient_transformers=[squashed])
        model = training.compiled(keras, front_end.LossScaleOptimizer(inner))
    training.fit(single, 2), training.fit(model, 2)
    training.assert_close(*(training.snapshot(m, m.optimizer) for m in (model, single)))
    assert inner.active_backend == "native"


def test_one_cannot_hide_an_overflow_from_the_wrapper(front, front_end):
    inner, variables = front_end.SGD(gradient_transformers=[squashed]), variables_of(front)
    before, grads = bits(variables), gradients(0, sparse=False)
    wrapper = front_end.LossScaleOptimizer(inner)
    wrapper.apply_gradients(zip([*grads[:2], grads[2] * np.inf], variables, strict=True))
    assert (bits(variables), inner.skipped_steps.numpy()) == (before, 1)


def test_one_may_drop_a_variable(front, front_end):
    variables = variables_of(front)
    before = bits(variables)
    trained(front_end.SGD(gradient_transformers=[lambda pairs: pairs[:0:-1]]), variables)
    assert [old == new for old, new in zip(before, bits(variables), strict=True)] == [1, 0, 0]


def test_a_config_names_them(keras, front_end):
    optimizer = front_end.SGD(gradient_transformers=[squashed])
    with pytest.warns(UserWarning, match="gradient_transformers"):
        front_end.SGD.from_config(optimizer.get_config())
    with keras.utils.custom_object_scope({"squashed": squashed}):
        copy = front_end.SGD.from_config(optimizer.get_config())
    assert copy.gradient_transformers == [squashed]


@pytest.mark.parametrize("given", [squashed, [3], [lambda pairs: None], [lambda p: [p[0][0]]]])
def test_a_wrong_one_is_named(front, front_end, given):
    with pytest.raises(ValueError, match=r"gradient.transformer"):
        trained(front_end.SGD(gradient_transformers=given), variables_of(front))


def test_assigning_a_function_after_a_trace_warns(front, front_end):
    optimizer = front_end.SGD(0.1)
    trained(optimizer, variables_of(front), mode="graph")
    with pytest.warns(UserWarning, match="keeps the old `gradient_transformers`"):
        optimizer.gradient_transformers = [squashed]
    if front != "keras3":
        with pytest.warns(UserWarning, match="keeps the old `gradient_aggregator`"):
            optimizer.gradient_aggregator = squashed
