"""Addons does not run on a current TensorFlow, so stand-ins hold state where its wrappers do."""

import pytest

import tf_optim
from tests import table
from tests.harness import Run, assert_same_update
from tests.step.scenarios import packages

STOCK = packages("legacy")[1].optimizers.legacy
BATCHES = table.batches(7)


def stand_in(name, **attributes):
    cls = type(name, (STOCK.Optimizer,), {"__module__": "tensorflow_addons.optimizers.any"})
    wrapper = cls(name)
    vars(wrapper).update(attributes)
    return wrapper


def assert_same_weights(actual, expected):
    for variables in zip(actual, expected, table.weights().values(), strict=True):
        assert_same_update(*variables)


def runs():
    return [Run("SGD", table.weights(), "legacy") for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "slot", "hypers"),
    [
        ("Lookahead", "slow", {"sync_period": 5, "slow_step_size": 0.25}),
        ("SWA", "average", {"start_averaging": 8, "average_period": 2}),
    ],
)
def test_a_wrapper_goes_on(name, slot, hypers):
    unbroken, switched = runs()
    unbroken.optimizer = getattr(tf_optim.legacy.addons, name)(STOCK.SGD(0.1, 0.5), **hypers)
    switched.optimizer = STOCK.SGD(0.1, 0.5)
    wrapper = stand_in(name, _optimizer=switched.optimizer)
    for key, value in hypers.items():
        wrapper._set_hyper(key, value)
    wrapper.iterations.assign(3)
    with pytest.raises(ValueError, match="restored but is not built"):
        tf_optim.from_keras(wrapper)
    for variable in switched.variables:
        wrapper.add_slot(variable, slot, variable if name == "Lookahead" else "zeros")
    switched.train(BATCHES[:3])
    switched.optimizer = tf_optim.from_keras(wrapper, backend="native")
    assert_same_weights(switched.train(BATCHES[3:]).variables, unbroken.train(BATCHES).variables)
    if name == "SWA":  # not the zeros that Addons has before a snapshot
        switched.optimizer.assign_average_vars(switched.variables)
        assert_same_weights(switched.variables, unbroken.variables)


def test_a_multi_optimizer_goes_on():
    unbroken, switched = runs()
    names = [variable.name for variable in switched.variables]

    def specs():
        pairs = (STOCK.Adamax(0.1), names[:1]), (STOCK.Adam(0.05, clipvalue=0.5), names[1:])
        return [{"optimizer": optimizer, "weights": own} for optimizer, own in pairs]

    unbroken.optimizer = tf_optim.legacy.addons.MultiOptimizer(optimizer_specs=specs())
    wrapper, variables = stand_in("MultiOptimizer", optimizer_specs=specs()), switched.variables
    for spec, own in zip(wrapper.optimizer_specs, (slice(1), slice(1, 3)), strict=True):
        if own.start:
            with pytest.raises(ValueError, match=r"have taken \[3, 0\] steps"):
                tf_optim.from_keras(wrapper)
        switched.optimizer, switched.variables = spec["optimizer"], variables[own]
        switched.train(gradients[own] for gradients in BATCHES[:3])
    switched.optimizer, switched.variables = tf_optim.from_keras(wrapper), variables
    assert_same_weights(switched.train(BATCHES[3:]).variables, unbroken.train(BATCHES).variables)


@pytest.mark.parametrize(("momentum", "lazy"), [(0.0, False), (0.5, True)])
def test_addons_config_keeps_the_inner_optimizers_way_with_sparse_rows(momentum, lazy):
    cls = tf_optim.legacy.addons.SWA
    inner = {"class_name": "SGD", "config": STOCK.SGD(0.1, momentum).get_config()}
    assert cls.from_config({"optimizer": inner}).lazy is lazy
    assert not cls.from_config(
        cls(tf_optim.legacy.SGD(0.1, momentum, lazy=False)).get_config()
    ).lazy
