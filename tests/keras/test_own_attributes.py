"""A subclass was written for the stock class, and knows nothing of tf_optim's other names."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import stock_family
from tests.keras.subclasses import assert_like_stock, trained, variables_of


def added_names(front, front_end):
    ours, stock = front_end.Adam, stock_family(front).Adam()
    names = [name for name in inspect.signature(ours).parameters if not hasattr(stock, name)]
    return [*names, "decay", "grad_norm", "skipped_steps"]


@pytest.mark.parametrize("where", ["__init__", "build"])
def test_every_name_that_stock_lacks_is_its_own(front, front_end, where):
    names = added_names(front, front_end)
    assert {"groups", "warmup_steps", "bias_correction"} <= set(names)
    method = "_create_slots" if (front, where) == ("legacy", "build") else where

    def make(base):
        def assign(self, *args, **kwargs):
            getattr(base, method)(self, *args, **kwargs)
            for name in names:
                setattr(self, name, 3)

        return type("Mine", (base,), {method: assign})(0.1)

    optimizer = assert_like_stock(front, make, front_end.Adam, stock_family(front).Adam)
    assert {getattr(optimizer, name) for name in names} == {3}
    assert optimizer.active_backend == "native" and "warmup_steps" not in optimizer.get_config()


def test_a_stock_name_is_the_setting_and_an_unclear_one_is_refused(front, front_end):
    class Mine(front_end.Adam):
        def __init__(self, **kwargs):
            super().__init__(0.1, **kwargs)
            self.beta_1, self.lr_map = 0.5, "mine"

    mine = Mine(lr_map={"bias": 2.0})
    expected = trained(front_end.Adam(0.1, 0.5, lr_map={"bias": 2.0}), variables_of(front))
    np.testing.assert_equal(trained(mine, variables_of(front)), expected)
    mine.lr_map = "still mine"
    for name in ("warmup_steps", "decay"):
        with pytest.raises(AttributeError, match=f"`{name}` could be Mine's own"):
            setattr(mine, name, 5)


def test_a_private_name_of_ours_is_refused(front_end):
    class Counting(front_end.Adam):
        def __init__(self):
            super().__init__()
            self._step = 0

    with pytest.raises(TypeError, match="its own `_step`"):
        Counting()
    with pytest.raises(TypeError, match="its own `_run`"):
        type("Mine", (front_end.Adam,), {"_run": None})


def test_assigning_the_learning_rate_within_an_update_is_refused(front, front_end):
    def update(self, *args, **kwargs):
        self.learning_rate.assign(0.0)

    method = "_resource_apply_dense" if front == "legacy" else "update_step"
    optimizer = type("Mine", (front_end.SGD,), {method: update})()
    with pytest.raises(TypeError, match="`learning_rate` cannot be assigned"):
        trained(optimizer, variables_of(front), sparse=False)


def test_it_may_list_a_list_or_none_among_its_variables(front, front_end):
    class Mine(front_end.SGD):
        def __init__(self):
            super().__init__()
            self.count = tf.Variable(3.0)
            listed = self._weights if front == "legacy" else self._variables
            listed += [None, [self.count]]

    optimizer = Mine()
    trained(optimizer, variables_of(front))
    assert any(variable is optimizer.count for variable in optimizer._get_state().shared.values())
