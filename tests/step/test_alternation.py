"""One optimizer that accumulates for two sets of variables trains both, or says that it cannot."""

import numpy as np
import pytest
import tensorflow as tf


def steps_of(front_end, traced, micro_steps=2):
    optimizer = front_end.SGD(1.0, gradient_accumulation_steps=micro_steps)
    variables = {name: tf.Variable([0.0], name=name) for name in "ab"}
    optimizer.build(list(variables.values()))
    actions = {
        name: lambda v=v: optimizer.apply_gradients([(tf.ones(1), v)])
        for name, v in variables.items()
    }

    def flush():
        optimizer.flush()

    actions["."] = flush
    if traced:
        actions = {name: tf.function(action, autograph=False) for name, action in actions.items()}
    return actions, list(variables.values())


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("turns, micro_steps", [("ab", 2), ("ab", 3), ("aabb", 4)])
def test_turns_within_an_accumulation_are_refused(front_end, traced, turns, micro_steps):
    actions, _ = steps_of(front_end, traced, micro_steps)
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps.*before any update"):
        for name in turns * 3:
            actions[name]()


def test_so_are_two_turns_in_one_function(front_end):
    actions, _ = steps_of(front_end, traced=False)
    both = tf.function(lambda: [actions[name]() for name in "ab"], autograph=False)
    with pytest.raises(ValueError, match="'a' are again left out"):
        for _ in range(2):
            both()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("turns", ["aabb", "a.b."])
def test_whole_accumulations_may_take_turns(front_end, traced, turns):
    actions, variables = steps_of(front_end, traced)
    for name in turns * 4:
        actions[name]()
    np.testing.assert_array_equal([v.numpy() for v in variables], [[-4], [-4]])


def test_a_variable_may_join_for_each_update(front_end):
    optimizer = front_end.SGD(1.0, gradient_accumulation_steps=2)
    variables = [tf.Variable([0.0], name=name) for name in "ab"]
    for count in (1, 2) * 4:
        optimizer.apply_gradients([(tf.ones(1), v) for v in variables[:count]])
    np.testing.assert_array_equal([v.numpy() for v in variables], [[-4], [-2]])
