"""What `tf_optim.addons` has beyond its rules, which the shared contracts cover."""

import copy
import json

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import models, table
from tests.harness import (
    BACKENDS,
    FRONT_ENDS,
    CheckedRun,
    Run,
    assert_same_update,
    bits,
    changed,
    class_of,
    draw,
    stock_family,
    to_tensor,
)
from tests.oracle import Oracle, Rows
from tests.rules.test_reference_values import MATRIX, THREE
from tests.step.scenarios import packages


def swa(done):
    snapshots, rest = divmod(done - 1, 2)
    return (0 if done < 1 or rest else 1 / (snapshots + 1)), False


def moving(done):
    return (1 if done < 1 else 1 - min(0.2, done / (9 + done))), False


# Arguments, and the oracle's `pace`.
WRAPPERS = {
    "Lookahead": (
        {"sync_period": 2, "slow_step_size": 0.25},
        lambda done: (0.25 * (done % 2), done % 2),
    ),
    "SWA": ({"start_averaging": 1, "average_period": 2}, swa),
    "MovingAverage": ({"average_decay": 0.2, "start_step": 1, "dynamic_decay": True}, moving),
}
INNER = {
    **{"learning_rate": 0.05, "weight_decay": 0.01, "exclude_from_weight_decay": ["bias"]},
    **{"global_clipnorm": 20.0, "gradient_accumulation_steps": 2, "lazy": True},
}


def wrapped(name, front, mode="eager", kind=Run, **options):
    run = kind("addons.AdamW", table.weights(), front, mode, **INNER | options)
    inner = class_of(front, "addons.AdamW")(**run.options)
    run.optimizer = class_of(front, f"addons.{name}")(inner, **WRAPPERS[name][0])
    return run


@pytest.mark.parametrize(
    ("backend", "mode", "front"),
    [
        ("native", "eager", FRONT_ENDS[0]),
        ("native", "graph", "legacy"),
        ("native", "xla", FRONT_ENDS[0]),
        ("portable", "eager", "legacy"),
    ],
)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_follows_the_oracle(name, backend, mode, front):
    run = wrapped(name, front, mode, CheckedRun, backend=backend)
    run.oracle = Oracle("addons.AdamW", run.weights, WRAPPERS[name][1], **INNER)
    batches = table.batches(11)
    batches[4][2][0] = np.nan
    run.train(batches)
    assert run.optimizer.active_backend == backend
    assert run.optimizer._optimizer.iterations.numpy() == 5


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Lookahead", {"sync_period": 2}, [0.975, -2.005, 2.975]),
        ("MovingAverage", {"dynamic_decay": True}, [0.986636, -2.021955, 2.976682]),
        ("SWA", {"average_period": 2}, [0.985, -2.02, 3]),
    ],
)
def test_addons_own_results_around_a_stock_optimizer(front, keras, name, options, expected):
    stock = stock_family(front).SGD(0.1)
    run = Run(f"addons.{name}", [np.float32(MATRIX)], front, optimizer=stock, **options)
    run.train([g] for g in THREE)
    if name != "Lookahead":
        run.optimizer.assign_average_vars(run.variables)
    np.testing.assert_allclose(run.variables[0].numpy()[0], expected, rtol=0, atol=3e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_leaves_a_frozen_variable_alone(name, backend):
    run = wrapped(name, "legacy", backend=backend).train(table.batches(6))

    def state():
        return bits([*run.variables, run.optimizer.read_state(run.variables[2])["average"]])

    before = state()
    for gradients in table.batches(8, seed=2):
        run.optimizer.apply_gradients(
            zip(map(to_tensor, gradients), run.variables[:2], strict=False)
        )
    assert changed(before, state()) == [0, 1]


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adamax", "Adam"])
def test_a_stock_optimizer_v2_inside_keeps_its_way_with_sparse_rows(name):
    keras = packages("legacy")[1]
    options = {"momentum": 0.5} if name in ("SGD", "RMSprop") else {}
    ours, stock = (Run("SGD", table.weights(), "legacy") for _ in range(2))
    stock.optimizer, inner = (getattr(keras.optimizers.legacy, name)(0.1, **options) for _ in "ab")
    ours.optimizer = tf_optim.legacy.addons.SWA(inner)
    runs = (run.train(table.batches(3)).variables for run in (ours, stock))
    for variables in zip(*runs, table.weights().values(), strict=True):
        assert_same_update(*variables)


def test_a_wrapper_adds_no_pass():
    run = Run("addons.Lookahead", table.weights(), optimizer="RectifiedAdam").build()
    gradients = list(map(to_tensor, table.batches(1)[0]))
    graph = tf.function(run.apply, autograph=False).get_concrete_function(gradients).graph
    kinds = [op.type for op in graph.get_operations()]
    assert "TfOptimMeasure" not in kinds
    start, step = (
        op.get_attr("plan") for op in graph.get_operations() if op.type == "TfOptimApply"
    )
    assert b"sgd" in start and b"addons_adam" in step  # only the first update runs the former
    read = [op.outputs[0] for op in graph.get_operations() if op.type == "ReadVariableOp"]
    assert max(x.shape.num_elements() for x in read) == len(gradients)  # the ledger's


@pytest.mark.parametrize("name", ["Lookahead", "MultiOptimizer"])
def test_replicas_equal_one_device(name, front_end, keras, mirrored_strategy):
    def trained(strategy):
        with strategy.scope():
            model = compiled(front_end, keras, name)
        return models.fit(model).get_weights()

    runs = map(trained, (mirrored_strategy, tf.distribute.get_strategy()))
    for weights in zip(*runs, models.model(keras).get_weights(), strict=True):
        assert_same_update(*weights, tolerance=1e-4)


def test_settings_act_through_the_wrapper_and_the_optimizer_inside(front_end):
    inner = front_end.SGD(1.0, momentum=0.5)
    wrapper = front_end.addons.SWA(inner, clipvalue=0.5)
    variable = tf.Variable(0.0)

    def step():
        before = float(variable)
        wrapper.apply_gradients([(tf.constant(1.0), variable)])
        return before - float(variable)

    assert step() == inner.clipvalue == 0.5
    wrapper.learning_rate, inner.momentum = 2.0, 0.25
    assert step() == 1.125 and float(inner.learning_rate.numpy()) == 2.0
    inner.learning_rate, wrapper.momentum, inner.clipvalue = 4.0, 0.5, None
    assert step() == 4.5625
    for target, name in ((inner, "use_ema"), (wrapper, "ema_warmup")):
        with pytest.raises(ValueError, match=f"`{name}` cannot be set"):
            setattr(target, name, True)


def test_a_used_optimizer_keeps_its_moments_when_it_is_wrapped(front):
    options = {"learning_rate": 0.1, "momentum": 0.9}
    plain, late = (Run("SGD", table.weights(), front, **options) for _ in range(2))
    late.train(table.batches(2))
    late.optimizer = class_of(front, "addons.SWA")(late.optimizer, start_averaging=5)
    late.train(table.batches(4)[2:])
    assert bits(late.variables) == bits(plain.train(table.batches(4)).variables)
    late.optimizer.assign_average_vars(late.variables)
    assert bits(late.variables) == bits(plain.variables)  # there is no snapshot yet


def test_swap_weights_is_exact(front):
    run = wrapped("MovingAverage", front)
    run.optimizer.shadow_copy(run.variables)
    before = run.bits()
    run.optimizer.swap_weights()
    assert not changed(before, run.bits())
    before = run.train(table.batches(6)).bits()
    averages = bits(run.optimizer.read_state(v)["average"] for v in run.variables)
    run.optimizer.swap_weights()
    assert bits(run.variables) == averages != before[:3]
    run.optimizer.swap_weights()
    assert not changed(before, run.bits())


def test_num_updates_is_read_at_each_step():
    count = tf.Variable(0)
    run = Run(
        "addons.MovingAverage", [np.float32(0)], optimizer=tf_optim.SGD(1.0), num_updates=count
    )
    run.step([np.float32(-1)])
    count.assign(8)
    run.step([np.float32(-1)])
    assert float(run.optimizer.read_state(run.variables[0])["average"]) == pytest.approx(1.45)


def test_what_a_wrapper_cannot_do_is_refused(front_end):
    addons = front_end.addons

    class Own(front_end.SGD):
        def update_step(self, *args): ...

        def _resource_apply_dense(self, *args): ...

    for inner, cause in [
        (addons.SWA("sgd"), "already keeps an average"),
        (front_end.ScheduleFreeAdamW(), "already keeps an average"),
        (Own(), "cannot call what Own overrides"),
        (front_end.LossScaleOptimizer(front_end.SGD()), "goes around"),
        (front_end.SGD(clipnorm=2.0), "Both the wrapper and"),
        ("adamm", "Did you mean `Adam`"),
        (3, "must be an optimizer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            addons.Lookahead(inner, clipnorm=1.0)
    with pytest.raises(ValueError, match="`sync_period` must be an integer from 1"):
        addons.Lookahead("sgd", 0)


def compiled(front_end, keras, name):
    model, addons = models.model(keras), front_end.addons
    rate = addons.Triangular2CyclicalLearningRate(0.01, 0.05, 3)
    optimizer = addons.AdamW(0.01, rate, exclude_from_weight_decay=["bias:0"], clipnorm=1.0)
    if name == "MultiOptimizer":
        _, table_, *middle, head = model.layers  # one has no weights, and that does not warn
        pairs = [(optimizer, table_), (addons.LAMB(0.02), middle), (optimizer, head)]
        optimizer = addons.MultiOptimizer(pairs)
    elif name != "AdamW":
        optimizer = getattr(addons, name)(optimizer, **WRAPPERS[name][0])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("name", ["AdamW", "Lookahead", "MovingAverage", "MultiOptimizer"])
def test_a_saved_model_goes_on(name, front, front_end, keras, tmp_path, recwarn):
    model = models.fit(compiled(front_end, keras, name), count=24)
    path = str(tmp_path / ("model.h5" if front == "legacy" else "model.keras"))
    model.save(path)
    loaded = keras.models.load_model(path)
    assert type(loaded.optimizer) is type(model.optimizer)
    assert bits(models.fit(loaded).weights) == bits(models.fit(model).weights)
    for pair in zip(loaded.trainable_variables, model.trainable_variables, strict=True):
        states = (m.optimizer.read_state(v) for m, v in zip((loaded, model), pair, strict=True))
        np.testing.assert_equal(*({n: x.numpy() for n, x in each.items()} for each in states))
    assert not [w.message for w in recwarn if "optimizer" in str(w.message).lower()]


@pytest.mark.parametrize("name", ["SWA", "MultiOptimizer"])
def test_configs_and_copies_recreate_it(name, front, front_end, keras):
    optimizer = compiled(front_end, keras, name).optimizer
    config = json.loads(json.dumps(optimizer.get_config()))
    assert type(optimizer).from_config(config).get_config() == optimizer.get_config()
    assert tf_optim.load_config(config, front_end=front).get_config() == optimizer.get_config()
    assert copy.deepcopy(optimizer).get_config() == optimizer.get_config()


def test_a_config_file_names_a_wrapper_and_its_optimizer(front, front_end):
    rate = {"schedule": "TriangularCyclicalLearningRate", "step_size": 2}
    rate |= {"initial_learning_rate": 0.25, "maximal_learning_rate": 1}
    inner = {"optimizer": "addons.adamw", "weight_decay": rate, "learning_rate": rate}
    config = {"optimizer": "lookahead", "sync_period": 3, "inner_optimizer": inner}
    optimizer = tf_optim.load_config(config, front_end=front)
    assert type(optimizer._optimizer) is front_end.addons.AdamW
    assert optimizer.sync_period == 3 and float(optimizer.weight_decay(2)) == 1
    for name, key in (("SWA", "inner_optimizer"), ("SGDW", "weight_decay")):
        with pytest.raises(ValueError, match=f"`{key}` is missing"):
            tf_optim.load_config({"optimizer": name}, front_end=front)


def test_fit_ends_with_the_average_only_under_the_callback(front_end, keras):
    plain = models.fit(compiled(front_end, keras, "AdamW"))
    model = models.fit(compiled(front_end, keras, "SWA"))
    assert bits(model.weights) == bits(plain.weights)
    model.optimizer.assign_average_vars(model.weights)
    swap = front_end.callbacks.SwapEMAWeights()
    swapped = models.fit(compiled(front_end, keras, "SWA"), callbacks=[swap])
    assert bits(swapped.weights) == bits(model.weights) != bits(plain.weights)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_optimizer_of_a_multi_optimizer_clips_its_own(front, backend):
    parts = [
        ("Adam", {"global_clipnorm": 3.0, "epsilon": 0.1}, slice(0, 2)),
        ("SGD", {"clipvalue": 0.1}, slice(2, 3)),
    ]
    run, start = Run("SGD", table.weights(), front), list(table.weights().values())
    pairs = [(class_of(front, n)(**options), run.variables[own]) for n, options, own in parts]
    run.optimizer = class_of(front, "addons.MultiOptimizer")(pairs, backend=backend)
    run.train(table.batches(3))
    for name, options, own in parts:
        oracle = Oracle(name, start[own], **options)
        for gradients in table.batches(3):
            oracle.apply(gradients[own])
        for variables in zip(run.variables[own], oracle.weights, start[own], strict=True):
            assert_same_update(*variables)


def test_a_multi_optimizer_refuses_what_it_would_get_wrong(front_end):
    multi, first, second = front_end.addons.MultiOptimizer, tf.Variable(1.0), tf.Variable(2.0)
    with pytest.raises(ValueError, match="two optimizers"):
        multi([("sgd", [first]), ("adam", [first, second])]).build([first, second])
    with pytest.raises(ValueError, match="no `learning_rate` of its own"):
        multi([("sgd", [first])]).learning_rate = 0.1
    with pytest.raises(ValueError, match="`weight_decay` belongs to the optimizers inside"):
        multi([("sgd", [first])], weight_decay=0.1)


@pytest.mark.parametrize("name", ["addons.AdamW", "addons.SGDW"])
def test_the_decay_ignores_the_rate_and_spares_what_it_is_told_to(name, front):
    options = {"weight_decay": 0.5, "lr": 0.0, "exclude_from_weight_decay": ["w0:0"]}
    run = Run(name, np.ones((3, 2), "f"), front, warmup_steps=9, **options)
    run.step([np.ones(2, "f"), np.ones(2, "f"), Rows(np.int64([1]), np.float32([0]))])
    np.testing.assert_allclose([v.numpy() for v in run.variables], [[1, 1], [0.5, 0.5], [1, 0.5]])
    run.optimizer.learning_rate = 1e-20
    pairs = [(tf.zeros(2), variable) for variable in run.variables]
    run.optimizer.apply_gradients(pairs, decay_var_list=run.variables[:1])
    if front == "legacy":
        loss = lambda: tf.add_n(run.variables) * 0  # noqa: E731
        run.optimizer.minimize(loss, run.variables, decay_var_list=run.variables[:1])
    first = 0.25 if front == "legacy" else 0.5
    np.testing.assert_allclose([v.numpy()[0] for v in run.variables], [first, 0.5, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["addons.RectifiedAdam", "addons.AdaBelief"])
def test_rectified_steps_begin_at_the_sixth_update(name, backend):
    options = {"learning_rate": 0.1, "beta_2": 0.9999, "weight_decay": 0.1, "backend": backend}
    CheckedRun(name, table.weights(), **options).train(table.batches(8))
    run, moves = Run(name, [np.float32(0)], **options | {"weight_decay": 0.0}), []
    for _ in range(6):
        moves.append(float(run.train([[np.float32(-1000)]]).variables[0].numpy()))
    assert np.diff(moves) == pytest.approx([100, 100, 100, 100, 0], abs=0.1)


def test_lamb_exempts_from_the_ratio_what_it_exempts_from_decay(front):
    options = {"learning_rate": 0.1, "exclude_from_weight_decay": ["w0"]}
    run = Run("addons.LAMB", np.full((2, 1), 8, "f"), front, weight_decay_rate=0.5, **options)
    run.step(draw(0, [(1,)]) * 2)
    np.testing.assert_allclose([v.numpy()[0] for v in run.variables], [7.9, 7.2], 1e-6)


def test_the_cyclical_schedules(front_end, keras):
    addons, steps = front_end.addons, tf.range(9, dtype=tf.int64)
    halved = addons.Triangular2CyclicalLearningRate(0.1, 1.0, 2)
    np.testing.assert_allclose(halved(steps), [0.1, 0.55, 1, 0.55, 0.1, 0.325, 0.55, 0.325, 0.1])
    assert float(addons.TriangularCyclicalLearningRate(0, 1, 2)(2**40 + 1)) == 0.5
    falling = addons.ExponentialCyclicalLearningRate(0, 1, 1, gamma=0.5)
    np.testing.assert_allclose(falling(steps[:4]), [0, 0.5, 0, 0.125])
    own = addons.CyclicalLearningRate(0, 1, 1, inverse)
    np.testing.assert_allclose(own(steps[:4]), [0, 1, 0, 0.5])
    for schedule in (halved, falling, own):
        saved = json.loads(
            json.dumps(keras.optimizers.schedules.serialize(schedule), default=name_of)
        )
        revived = keras.optimizers.schedules.deserialize(saved, {"inverse": inverse})
        np.testing.assert_array_equal(revived(steps), schedule(steps))
    with pytest.raises(ValueError, match="`step_size` must be finite and > 0"):
        addons.TriangularCyclicalLearningRate(0, 1, 0)
    with pytest.raises(ValueError, match="scale_mode"):
        addons.Triangular2CyclicalLearningRate(0, 1, 1, "cycles")
    saved = falling.get_config() | {"scale_mode": "step", "name": "own"}
    loaded = type(falling).from_config(saved)
    assert float(loaded(3)) == float(falling(3)) and loaded.get_config()["name"] == "own"


def inverse(cycle):
    return 1 / cycle


def name_of(function):
    """As tf_keras writes a function to a file."""
    return function.__name__


@pytest.mark.parametrize("inner", ["group", "multi"])
@pytest.mark.parametrize("name", ["Lookahead", "MovingAverage"])
def test_a_wrapper_paces_the_variables_of_a_groups_optimizer(name, inner, front, front_end):
    def make():
        return front_end.Adagrad(0.1, rowwise=True)

    alone, run = (Run("SGD", table.weights(), front) for _ in range(2))
    if inner == "group":
        outer = front_end.SGD(groups=[tf_optim.Group(run.variables, optimizer=make())])
    else:
        outer = front_end.addons.MultiOptimizer([(make(), run.variables)])
    for each, inside in ((alone, make()), (run, outer)):
        each.optimizer = getattr(front_end.addons, name)(inside, **WRAPPERS[name][0])
        each.train(table.batches(3))
    assert bits(run.variables) == bits(alone.variables)
    assert bits([run.arrays(1)["average"]]) == bits([alone.arrays(1)["average"]])


@pytest.mark.parametrize("inner", ["keras2", "legacy", "stock", "stock OptimizerV2"])
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5", "model.h5"])
def test_a_keras2_wrapper_resumes_around_either_family(inner, file, tmp_path):
    keras = tf_optim.keras2.Optimizer._keras
    stock = {"stock": keras.optimizers, "stock OptimizerV2": keras.optimizers.legacy}
    family = stock.get(inner) or getattr(tf_optim, inner)

    def create():
        return models.model(keras, tf_optim.keras2.addons.Lookahead(family.Adam(0.01), 3))

    model, path = models.fit(create()), str(tmp_path / file)
    model.optimizer.learning_rate = 0.02
    if "weights" in file:
        model.save_weights(path)
        (loaded := create()).load_weights(path)
    else:
        model.save(path)
        loaded = keras.models.load_model(path)
    assert isinstance(loaded.optimizer, keras.optimizers.Optimizer)
    assert bits(models.fit(loaded).weights) == bits(models.fit(model).weights)
