"""Jobs in which state or a setting could go to the wrong variable, or be lost."""

import json

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.harness import Run, bits, changed, draw, needs_keras3, state_of
from tests.jobs import runner
from tests.jobs.generator import FILES, Job

X = draw(0, [(16, 4)])[0]


def fit(model, batches=4, **options):
    x = np.resize(X, (4 * batches, 4))
    return model.fit(x, np.sin(x), 4, shuffle=False, verbose=0, **options).history["loss"]


def stack(keras, *names):
    return keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)])


def reloaded(keras, model, folder):
    path = str(folder / ("model.keras" if hasattr(keras, "Variable") else "model.h5"))
    model.save(path)
    return keras.models.load_model(path)


def moments(model, variables):
    return [bits(model.optimizer.read_state(variable).values()) for variable in variables]


def moves(model, layer, **options):
    before = bits(layer.weights)
    model.compile(model.optimizer, "mse")
    fit(model, **options)
    return bits(layer.weights) != before


@needs_keras3
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
def test_lora_adapters_go_on_training(file, any_backend, tmp_path):
    import keras

    def make(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, lora_rank=2)])
        model.compile(optimizer, "mse")
        return model

    def losses(new_optimizer):
        fit(model := make(new_optimizer()))
        if file.endswith("keras"):
            model = reloaded(keras, model, tmp_path)
        else:
            model.save_weights(tmp_path / file)
            model = make(new_optimizer())
            model.optimizer.build(model.trainable_variables)
            model.load_weights(tmp_path / file)
        return fit(model, epochs=3)

    ours = losses(lambda: tf_optim.keras3.Adam(0.05, backend=any_backend))
    np.testing.assert_allclose(ours, losses(lambda: keras.optimizers.Adam(0.05)), rtol=1e-3)


def test_weights_that_change_after_a_load_keep_their_moments(front_end, keras, tmp_path):
    source, model = stack(keras, None, None), stack(keras, None, None)
    source.compile(front_end.Adam(), "mse"), model.compile(front_end.Adam(), "mse")
    fit(source)
    source.save_weights(path := str(tmp_path / "run") + ".weights.h5" * hasattr(keras, "Variable"))
    model.load_weights(path)
    model.set_weights([w * 0.999 for w in model.get_weights()])
    model.optimizer.build(model.trainable_variables)
    assert moments(model, model.weights) == moments(source, source.weights)


def test_a_scale_stays_with_its_layer_beside_one_with_equal_weights(front_end, keras, tmp_path):
    model = stack(keras, "a", "b", "head")
    a, b, _ = model.layers
    b.set_weights(a.get_weights())
    a.trainable = b.trainable = False
    model.compile(front_end.Adam(0.1, groups=[tf_optim.Group(a, lr_scale=0.0)]), "mse")
    fit(model)
    model = reloaded(keras, model, tmp_path)
    a, b, _ = model.layers
    b.trainable = True
    assert moves(model, b)
    a.trainable = True
    assert not moves(model, a)


def test_a_new_layer_with_a_frozen_ones_weights_starts_afresh(front_end, keras, tmp_path):
    model = stack(keras, "old", "head")
    model.compile(front_end.Adam(), "mse")
    fit(model)
    model.layers[0].trainable = False
    model.compile(model.optimizer, "mse")
    model = reloaded(keras, model, tmp_path)
    (new,) = stack(keras, "new").layers
    new.set_weights(model.layers[0].get_weights())
    model.optimizer.build(model.trainable_variables + new.weights)
    assert not any(np.any(model.optimizer.read_state(w)["m"]) for w in new.weights)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("setting", ["group", "scale", "multi"])
def test_nested_models_with_the_same_inner_names(front_end, keras, setting, trained, tmp_path):
    def block(name):
        inputs = keras.Input((4,))
        return keras.Model(inputs, keras.layers.Dense(4, name="dense")(inputs), name=name)

    inputs, first, second = keras.Input((4,)), block("first"), block("second")
    model = keras.Model(inputs, second(first(inputs)))
    optimizer = front_end.Adam(
        0.1, groups=[tf_optim.Group(second, lr_scale=0.0)] * (setting == "group")
    )
    if setting == "scale":
        optimizer.set_lr_scale(second, 0.0)
    if setting == "multi":
        pairs = [(optimizer, first), (front_end.SGD(0.0), second)]
        optimizer = front_end.addons.MultiOptimizer(pairs)
    model.compile(optimizer, "mse")
    if trained:
        fit(model)
    model = reloaded(keras, model, tmp_path)
    before = bits(model.weights)
    fit(model)
    assert changed(before, bits(model.weights)) == [0, 1]


def test_a_group_on_one_of_two_like_named_layers_is_not_placed_by_its_neighbour(front):
    groups = ("first", {"lr_scale": 2.0}), ("head", {"lr_scale": 0.0})
    actions = tuple((kind, "head", FILES[front][0], 0) for kind in ("reload", "eager"))
    runner.check(Job("unbroken", front, "SGD", {}, groups, None, ("like-named",), actions), None)


@needs_keras3
@pytest.mark.filterwarnings("ignore:.*restored in part")
@pytest.mark.parametrize("shift", [-1, 1, 10])
def test_numbers_that_move_onto_other_layers_names_mislead_neither_state_nor_groups(
    shift, tmp_path
):
    import keras

    numbers = [1]

    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.own = [keras.layers.Dense(4, name=f"dense_{numbers[0] + k + 1}") for k in range(4)]

        def call(self, x):
            for layer in self.own:
                x = layer(x)
            return x

    model = Net()
    model(X)
    model.own[0].trainable = False
    model.compile(
        tf_optim.keras3.Adam(0.02, groups=[tf_optim.Group(model.own[1], lr_scale=0.1)]), "mse"
    )
    fit(model)
    numbers[0] += shift
    with keras.saving.custom_object_scope({"Net": Net}):
        loaded = reloaded(keras, model, tmp_path)
    for each in (model, loaded):
        each.own[0].trainable = True
        moves(each, each.own[0])
    assert bits(loaded.weights) == bits(model.weights)


@needs_keras3
def test_a_group_on_a_frozen_layer_outlasts_the_renumbering_of_those_inside(tmp_path):
    import keras

    class Block(keras.layers.Layer):
        def build(self, shape):
            self.inner = keras.layers.Dense(4)
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

    base = Block(name="base", trainable=False)
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(4, name="head")])
    model.compile(tf_optim.keras3.Adam(groups=[tf_optim.Group(base, lr_scale=0.0)]), "mse")
    fit(model)
    with keras.saving.custom_object_scope({"Block": Block}):
        loaded = reloaded(keras, model, tmp_path)
    loaded.layers[0].trainable = True
    assert loaded.layers[0].trainable_weights and not moves(loaded, loaded.layers[0])


@needs_keras3
def test_a_python_rule_can_be_built_for_its_frozen_variables_after_a_load(tmp_path):
    import keras

    class Heavy(tf_optim.keras3.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]

        def update_step(self, gradient, variable, learning_rate):
            total = self.sums[self._get_variable_index(variable)]
            self.assign_add(total, gradient)
            self.assign_sub(variable, learning_rate * total)

    model = stack(keras, "a", "b")
    model.compile(Heavy(0.01), "mse")
    fit(model)
    model.layers[0].trainable = False
    with keras.saving.custom_object_scope({"Heavy": Heavy}):
        loaded = reloaded(keras, model, tmp_path)
    for each in (model, loaded):
        each.layers[0].trainable = True
        moves(each, each.layers[0])
    assert bits(loaded.weights) == bits(model.weights)


def test_a_renumbered_layer_with_new_weights_keeps_its_moments(front):
    kinds = "eager", "reload", "set weights", "reload", "eager"
    files = None, "checkpoint", None, FILES[front][1], None
    actions = tuple((kind, "table", file, 182) for kind, file in zip(kinds, files, strict=True))
    runner.check(Job("unbroken", front, "Adam", {}, (), None, ("unnamed",), actions), None)


def test_a_group_survives_a_save_while_its_state_is_pending(front):
    kinds, groups = (
        ("eager", "freeze", "reload", "reload", "eager"),
        (("table", {"lr_scale": 2.0}),),
    )
    files = None, None, FILES[front][1], FILES[front][0], None
    actions = tuple((kind, "second", file, 0) for kind, file in zip(kinds, files, strict=True))
    runner.check(Job("unbroken", front, "Adam", {}, groups, None, (), actions), None)


@pytest.mark.parametrize("file", range(3))
@pytest.mark.parametrize(
    ("rule", "options"),
    [("Adam", {"gradient_accumulation_steps": 3}), ("SGD", {"use_ema": True}), ("Nadam", {})],
)
def test_a_run_that_is_saved_with_a_frozen_layer_resumes_exactly(front, rule, options, file):
    two = ["eager"] * 2
    kinds = [*two, "freeze", *two, "reload", "eager", "unfreeze", *two, *two, "swap"]
    actions = tuple((kind, "first", FILES[front][file], k) for k, kind in enumerate(kinds))
    runner.check(Job("unbroken", front, rule, options, (), None, (), actions), None)


def test_a_layer_that_is_frozen_within_an_accumulation_stays(front_end, keras, any_backend):
    model = stack(keras, "a", "b")
    model.compile(front_end.AdamW(0.1, gradient_accumulation_steps=4, backend=any_backend), "mse")
    fit(model, 5)
    model.layers[0].trainable = False
    assert not moves(model, model.layers[0], batches=8)


@pytest.mark.parametrize("start", ["reset", "checkpoint"])
def test_a_layer_that_is_unfrozen_later_has_its_own_bias_correction(
    front, any_backend, start, tmp_path
):
    run, grads = Run("Adam", [np.zeros(3, "f")] * 2, front, backend=any_backend), np.ones(3, "f")
    path = run.build().checkpoint().write(str(tmp_path / "start"))
    run.step([grads, grads])
    run.optimizer.reset_state() if start == "reset" else run.checkpoint().read(path)
    for _ in range(20):
        run.optimizer.apply_gradients([(grads, run.variables[0])])
    before = run.variables[1].numpy()
    run.step([grads, grads])
    np.testing.assert_allclose(before - run.variables[1].numpy(), 0.001, rtol=1e-4)


def test_an_optimizer_that_has_only_its_counters_loads_whole(front_end, keras, tmp_path, caplog):
    model = stack(keras, "a")
    model.compile(front_end.Adam(), "mse")
    model.optimizer.reset_state()
    fit(reloaded(keras, model, tmp_path))
    assert "Error in loading" not in caplog.text


def test_keras_loss_scale_survives_unfreezing_in_stages(front_end, keras, tmp_path):
    model = stack(keras, "a", "b")
    model.layers[0].trainable = False
    wrapper = keras.mixed_precision.LossScaleOptimizer
    model.compile(wrapper(front_end.Adam(), initial_scale=4.0, dynamic_growth_steps=2), "mse")
    fit(model)
    model.layers[0].trainable = True
    moves(model, model.layers[0])
    if hasattr(keras, "Variable"):
        scale = reloaded(keras, model, tmp_path).optimizer.dynamic_scale
    else:  # its .h5 file holds no scale, with any optimizer
        model.save_weights(str(tmp_path / "run"))
        model = stack(keras, "a", "b")
        model.compile(wrapper(front_end.Adam()), "mse")
        model.load_weights(str(tmp_path / "run"))
        scale = model.optimizer.loss_scale
    assert float(scale.numpy()) == 64


@needs_keras3
def test_a_damaged_group_changes_nothing(tmp_path):
    import keras

    model = training.compiled(keras, tf_optim.keras3.Adam(lr_map={"head": 0.5}))
    training.fit(model)
    model.save_weights(path := tmp_path / "run.weights.h5")
    with h5py.File(path, "a") as file:
        manifest = json.loads(file["optimizer/vars"].pop("manifest")[()].tobytes())
        manifest["variables"][-1]["memberships"][0][0] = [7]
        file["optimizer/vars/manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    training.fit(model)
    before = bits(state_of(model.optimizer))
    with pytest.raises(ValueError, match="group 7, which does not exist"):
        model.load_weights(path)
    assert not changed(before, bits(state_of(model.optimizer)))


def test_the_work_for_many_variables_is_linear(front_end, tmp_path, monkeypatch):
    """It counts the variables' keys and paths that are read, since a time would vary."""
    calls = []
    for name in ("key_of", "path_of"):
        read = getattr(tf_optim._base.views, name)
        monkeypatch.setattr(tf_optim._base.views, name, lambda v, r=read: calls.append(0) or r(v))

    def work(count):
        variables = [tf.Variable([k + 2.0], name=f"v{k}") for k in range(count)]
        calls.clear()
        first = front_end.Adam(groups=[tf_optim.Group(v, lr_scale=0.5) for v in variables])
        first.build(variables)
        for variable in variables:
            first.set_lr_scale(variable, 2.0)
        path, second = tf.train.Checkpoint(o=first).write(str(tmp_path / "run")), front_end.Adam()
        tf.train.Checkpoint(o=second).read(path)
        assert all("m" in second.read_state(variable) for variable in variables)
        return len(calls)

    assert work(80) < 4.5 * work(20)
