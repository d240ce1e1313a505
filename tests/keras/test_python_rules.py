"""An optimizer that was written for stock Keras, with `tf_optim.Optimizer` as its new base."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.harness import bits, draw, stock_family, warnings_of
from tests.keras import subclasses
from tests.keras.subclasses import SHAPES, assert_same_training, gradients, trained, variables_of


@pytest.fixture
def ours(front, front_end):
    return subclasses.sign_momentum(front, front_end.Optimizer)


@pytest.fixture
def stock(front, keras):
    family = stock_family(front)
    return subclasses.sign_momentum(front, family.Optimizer)


def apply(optimizer, grads, variables):
    optimizer.apply_gradients(zip(grads, variables, strict=True))


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_it_trains_as_on_the_stock_base(front, ours, stock, mode):
    optimizer = subclasses.assert_like_stock(
        front, lambda cls: cls(clipnorm=2.0), ours, stock, mode=mode
    )
    assert (optimizer.active_backend, optimizer.calls.numpy()) == ("hooks", 9)
    assert "hooks" in optimizer.summary(lambda _: None)


def test_it_gains_groups(front, ours, stock):
    groups = [tf_optim.Group("table", learning_rate=0.3)]
    actual = trained(ours(groups=groups, lr_map={"kernel": 0.5}), variables_of(front))
    rates = enumerate((0.3, 0.05, 0.1))
    expected = [trained(stock(rate), variables_of(front))[k] for k, rate in rates]
    assert_same_training(actual, expected)


def test_a_group_may_have_a_built_in_rule(front, front_end, ours, stock):
    groups = [tf_optim.Group("bias", optimizer=front_end.Adam(0.02))]
    actual = trained(ours(groups=groups), variables_of(front))
    python, adam = (trained(o, variables_of(front)) for o in (stock(), front_end.Adam(0.02)))
    assert_same_training(actual, [*python[:2], adam[2]])


def test_a_frozen_variable_keeps_its_bits(front, ours):
    variables = variables_of(front)
    before, optimizer = bits(variables), ours(lr_map={"table|bias": 0}, weight_decay=0.1)
    trained(optimizer, variables)
    assert [old == new for old, new in zip(before, bits(variables), strict=True)] == [1, 0, 1]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_it_gains_accumulation_skipping_and_the_average(front, ours, stock, mode):
    optimizer = ours(
        gradient_accumulation_steps=2, skip_nonfinite=True, use_ema=True, ema_momentum=0.75
    )
    variables, reference, twins, average = variables_of(front), stock(), variables_of(front), None
    average = [twin.numpy() for twin in twins] if front == "keras2" else None
    step = lambda grads: apply(optimizer, grads, variables)  # noqa: E731
    step = tf.function(step) if mode == "graph" else step
    for k in (0, 2):
        first, second = gradients(k, sparse=False), gradients(k + 1, sparse=False)
        for grads in (first, [*first[:2], first[2] * np.nan], second):
            step(grads)
        apply(reference, [(a + b) / 2 for a, b in zip(first, second, strict=True)], twins)
        now = [twin.numpy() for twin in twins]
        average = [0.75 * a + 0.25 * w for a, w in zip(average or now, now, strict=True)]
    assert_same_training([variable.numpy() for variable in variables], now)
    assert (optimizer.skipped_steps.numpy(), optimizer.calls.numpy()) == (2, 6)
    optimizer.finalize_variable_values(variables)
    assert_same_training([variable.numpy() for variable in variables], average)


def test_it_clips_after_the_sum_over_replicas(keras, ours, mirrored_strategy):
    single = training.make_model(keras)
    training.loop(single, ours(global_clipnorm=0.5), 3)
    with mirrored_strategy.scope():
        model, optimizer = training.make_model(keras), ours(global_clipnorm=0.5)
    training.loop(model, optimizer, 3, mirrored_strategy)
    for actual, expected in zip(model.weights, single.weights, strict=True):
        first, second = getattr(actual, "_value", actual).values
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(first, expected.numpy(), atol=2e-6)
    assert optimizer.calls.numpy() == 15


def test_a_late_variable_leaves_the_state_of_the_others(front, ours):
    optimizer, variables = ours(), variables_of(front)
    apply(optimizer, gradients(0)[1:], variables[1:])
    before = bits(map(optimizer.trace_of, variables[1:]))
    if front != "legacy":  # whose `build` makes lists for all the variables at once
        with pytest.raises(ValueError, match="'table' is new, but SignMomentum has a `build`"):
            apply(optimizer, gradients(1)[:1], variables[:1])
        assert bits(map(optimizer.trace_of, variables[1:])) == before
        return
    apply(optimizer, gradients(1)[:1], variables[:1])
    assert bits(map(optimizer.trace_of, variables[1:])) == before
    trace = tf.convert_to_tensor(gradients(1)[0])
    np.testing.assert_array_equal(optimizer.trace_of(variables[0]).numpy(), trace)
    assert optimizer.calls.numpy() == 3


@pytest.mark.parametrize("built", [False, True])
def test_its_state_follows_its_variables_through_a_checkpoint(front, ours, built, tmp_path):
    def checkpoint(optimizer, variables):
        held = [getattr(variable, "_value", variable) for variable in variables]
        return tf.train.Checkpoint(optimizer=optimizer, variables=held)

    optimizer, variables = ours(), variables_of(front)
    trained(optimizer, variables)
    path = checkpoint(optimizer, variables).write(tmp_path / "run")
    expected = trained(optimizer, variables, [3])

    optimizer, variables = ours(), variables_of(front, seed=1)
    if built:
        optimizer.build(variables[::-1])
    checkpoint(optimizer, variables).read(path)
    apply(optimizer, gradients(3)[::-1], variables[::-1])
    np.testing.assert_equal([variable.numpy() for variable in variables], expected)
    assert optimizer.calls.numpy() == 12


def test_a_whole_model_resumes_after_a_layer_is_frozen(front, keras, ours, tmp_path):
    model = training.compiled(keras, ours(lr_map={"head": 0.5}, beta=0.6))
    training.fit(model)
    model.get_layer("table").trainable = False
    model.compile(model.optimizer, "mse")
    path = str(tmp_path / ("run.h5" if front == "legacy" else "run.keras"))
    model.save(path)
    with warnings_of("table"):
        resumed = keras.models.load_model(path, custom_objects={"SignMomentum": ours})
    for each in (model, resumed):
        training.fit(each)
    assert bits(resumed.weights) == bits(model.weights)
    assert resumed.optimizer.calls.numpy() == model.optimizer.calls.numpy() == 36


def test_a_reset_includes_its_state(front, ours):
    optimizer, variables = ours(), variables_of(front)
    first = trained(optimizer, variables)
    optimizer.reset_state()
    for variable, value in zip(variables, draw(0, SHAPES).values(), strict=True):
        variable.assign(value)
    np.testing.assert_equal(trained(optimizer, variables), first)
    assert optimizer.calls.numpy() == 9


def test_it_runs_in_our_wrapper(keras, front_end, ours, stock):
    wrapped = training.compiled(keras, front_end.LossScaleOptimizer(ours()))
    plain = training.compiled(keras, stock())
    for model in (wrapped, plain):
        training.fit(model, 2)
    for actual, expected in zip(wrapped.weights[1:], plain.weights[1:], strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=2e-6)


@pytest.mark.parametrize(
    "name, value", [("state_dtype", "int8"), ("lazy", True), ("backend", "native")]
)
def test_what_needs_a_built_in_rule_is_refused_by_name(front, ours, name, value):
    with pytest.raises((ValueError, RuntimeError), match=name):
        trained(ours(**{name: value}), variables_of(front))


def test_the_base_alone_names_the_method_to_write(front, front_end):
    optimizer = front_end.Optimizer(0.1 if front == "keras3" else "bare")
    if front == "keras2":
        optimizer.learning_rate = 0.1
    with pytest.raises(NotImplementedError, match=r"update_step|_resource_apply_dense"):
        trained(optimizer, variables_of(front))
