"""Saved state goes to the variable that it was saved for, and to no other."""

import copy
import json
import pickle
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import (
    Run,
    bits,
    changed,
    draw,
    first_average,
    needs_keras3,
    state_of,
    warnings_of,
)
from tf_optim import Group

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def step(optimizer, variables, seed=0):
    """Each variable's gradient depends on its name alone, wherever it stands in the list."""
    pairs = [(tf.constant(gradient_of(v, seed)), v) for v in variables]
    optimizer.apply_gradients(pairs)


def gradient_of(variable, seed):
    return draw((seed, *getattr(variable, "tag", variable.name).encode()), [variable.shape])[0]


def plain(*tags, name=None, shape=(3,), same_values=False):
    variables = []
    for tag in tags:
        value = draw(0 if same_values else ord(tag), [shape])[0]
        variables.append(tf.Variable(value, name=name or tag))
        variables[-1].tag = tag
    return variables


def moments(optimizer, variables):
    return [bits(optimizer.read_state(variable).values()) for variable in variables]


def two_layers(keras, names=("a", "b"), width=4):
    layers = [keras.layers.Dense(n, name=name) for n, name in zip((4, width), names, strict=True)]
    return keras.Sequential([keras.Input((4,)), *layers])


def fit(model, optimizer=None):
    model.compile(optimizer or model.optimizer, "mse")
    model.fit(X, np.ones((16, model.output_shape[1])), batch_size=8, shuffle=False, verbose=0)
    return model


def weights_path(front, tmp_path):
    return str(tmp_path / ("run" if front == "legacy" else "run.weights.h5"))


@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
@pytest.mark.parametrize("built", [False, True])
def test_one_layer_never_gets_the_average_of_another(
    front, front_end, keras, names, built, tmp_path
):
    model, path = two_layers(keras, names), weights_path(front, tmp_path)
    a, b = model.layers
    b.trainable = False
    fit(model, front_end.Adam(1e-6, use_ema=True)).save_weights(path)
    a.trainable, b.trainable, before = False, True, b.get_weights()[0]
    model.compile(front_end.Adam(1e-6, use_ema=True), "mse")
    if built:
        model.optimizer.build(model.trainable_variables)
    with warnings_of("restored in part") as caught:
        model.load_weights(path)
        fit(model).optimizer.finalize_variable_values(model.trainable_variables)
    assert len(caught) == 1 and f"{b.name}/kernel" in caught[0] and f"{a.name}/kernel" in caught[0]
    np.testing.assert_allclose(b.get_weights()[0], before, atol=1e-5)


@pytest.mark.parametrize("built", [False, True])
def test_a_tower_never_gets_the_state_of_one_with_the_same_paths(
    front, front_end, keras, built, tmp_path
):
    def two_towers():
        x, towers = keras.Input((4,)), []
        for name in "ab":
            inputs = keras.Input((4,))
            towers.append(keras.Model(inputs, keras.layers.Dense(4, name="top")(inputs), name=name))
        towers[1].set_weights(towers[0].get_weights())
        return keras.Model(x, towers[0](x) + towers[1](x)), *towers

    (source, trained, frozen), path = two_towers(), weights_path(front, tmp_path)
    frozen.trainable = False
    fit(source, front_end.Adam(0.01, use_ema=True)).save_weights(path)
    model, a, b = two_towers()
    a.trainable = False
    model.compile(optimizer := front_end.Adam(0.01, use_ema=True), "mse")
    if built:
        optimizer.build(model.trainable_variables)
    with warnings_of("restored in part") as caught:
        model.load_weights(path)
        optimizer.build(model.trainable_variables)
        assert not any(np.any(optimizer.read_state(v)["m"]) for v in b.weights)
    assert len(caught) == 1
    a.trainable = True
    optimizer.build(model.trainable_variables)
    assert moments(optimizer, a.weights) == moments(source.optimizer, trained.weights)


@pytest.mark.parametrize("name", [None, "Variable"])
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("with_weights", [False, True])
def test_a_reordered_list_keeps_its_moments(front_end, name, built, with_weights, tmp_path):
    (a, b), first, second = plain("a", "b", name=name), front_end.Adam(), front_end.Adam()
    step(first, [a, b])
    weights = {"a": a, "b": b} if with_weights else {}
    path = tf.train.Checkpoint(optimizer=first, **weights).write(str(tmp_path / "run"))
    second.build([b, a] * built)
    tf.train.Checkpoint(optimizer=second, **weights).read(path).assert_consumed()
    second.build([b, a])
    assert moments(second, [a, b]) == moments(first, [a, b])


@pytest.mark.parametrize("built", [False, True])
def test_the_object_graph_tells_twins_apart(front_end, built, tmp_path):
    def run():
        variables = plain("a", "b", name="Variable", same_values=True)
        optimizer = front_end.Adam(0.0)
        return variables, optimizer, tf.train.Checkpoint(variables=variables, optimizer=optimizer)

    (old, first, saving), (new, second, loading) = run(), run()
    step(first, old)
    second.build(new[::-1] * built)
    status = loading.read(saving.write(str(tmp_path / "run")))
    second.build(new[::-1])
    status.assert_consumed()
    assert moments(second, new) == moments(first, old)


def test_twins_without_evidence_get_nothing(front_end, tmp_path):
    old, new = (plain("a", "b", name="Variable", same_values=True) for _ in range(2))
    first, second = front_end.Adam(0.0), front_end.Adam(0.0)
    step(first, old)
    second.build(new)
    path = tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "run"))
    with pytest.warns(UserWarning, match="either of two variables"):
        tf.train.Checkpoint(optimizer=second).read(path)
    assert not any(np.any(second.read_state(v)["m"]) for v in new)


def test_renumbered_paths_suffice_for_an_optimizer_that_is_saved_alone(front_end, keras, tmp_path):
    old, new = (two_layers(keras, (None, None)).trainable_variables for _ in range(2))
    first, second = front_end.Adam(), front_end.Adam()
    step(first, old)
    second.build(new[::-1])
    path = tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "run"))
    tf.train.Checkpoint(optimizer=second).read(path)
    assert moments(second, new) == moments(first, old)


def test_values_never_overrule_a_name(front_end, tmp_path):
    old, new = plain("a", "b"), plain("a", "b")
    first, second = front_end.Adam(), front_end.Adam()
    step(first, old)
    second.build(new)
    path = tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "run"))
    tf.train.Checkpoint(optimizer=second).read(path)
    new[0].assign(old[1]), new[1].assign(old[0])
    assert moments(second, new) == moments(first, old)


def test_a_configs_groups_follow_their_variables(front_end):
    optimizer = front_end.SGD(1.0, lr_map={"^a$": 0})
    optimizer.build(plain("a", "b"))
    revived, (b, a) = front_end.SGD.from_config(optimizer.get_config()), plain("b", "a")
    before = bits([a, b])
    step(revived, [b, a])
    assert changed(before, bits([a, b])) == [1]


@pytest.mark.filterwarnings("ignore:.*HDF5")
def test_a_model_that_is_saved_after_freezing_a_layer_loads(front, front_end, keras, tmp_path):
    model = two_layers(keras, (None, None))
    fit(model, front_end.Adam(0.01, groups=[Group(model.layers[1], lr_scale=0.5)]))
    model.layers[0].trainable = False
    model.save(path := str(tmp_path / ("model.h5" if front == "legacy" else "model.keras")))
    with pytest.warns(UserWarning, match="has no variable now"):
        loaded = keras.models.load_model(path)
    for each in (model, loaded):
        fit(each).layers[0].trainable = True
        fit(each)
    assert bits(loaded.weights) == bits(model.weights)


@pytest.mark.parametrize("traced", [False, True])
def test_the_heads_state_loads_into_an_unfrozen_model(front, front_end, keras, traced, tmp_path):
    source, model, path = two_layers(keras), two_layers(keras), weights_path(front, tmp_path)
    source.layers[0].trainable = False
    fit(source, front_end.Adam(0.01)).save_weights(path)
    model.compile(front_end.Adam(0.01, epsilon=1e-12), "mse")
    if traced:
        model.train_on_batch(X, X)
    with warnings_of("restored in part") as caught:
        model.load_weights(path)
        model.train_on_batch(X, X)
    assert len(caught) == 1 and re.search(r"afresh: '\S*a/kernel', '\S*a/bias'", caught[0])
    moved = np.abs(model.get_weights()[0] - source.get_weights()[0])
    np.testing.assert_allclose(moved, 0.01, 1e-3)
    assert model.optimizer.iterations.numpy() == 3


@needs_keras3
@pytest.mark.filterwarnings("ignore:A total of")
def test_a_wider_head_starts_afresh_and_the_body_goes_on(tmp_path):
    import keras

    source, model = two_layers(keras), two_layers(keras, width=6)
    fit(source, tf_optim.keras3.Adam()).save_weights(path := weights_path("keras3", tmp_path))
    fit(model, tf_optim.keras3.Adam())
    with pytest.warns(UserWarning, match=r"afresh: '\S*b/kernel', '\S*b/bias'"):
        model.load_weights(path, skip_mismatch=True)
    assert moments(model.optimizer, model.weights[:2]) == moments(
        source.optimizer, source.weights[:2]
    )
    assert not np.any(model.optimizer.read_state(model.weights[2])["v"])
    assert fit(model).optimizer.iterations.numpy() == 4
    model.optimizer.reset_state("b/")
    assert not model.optimizer._restore.pending


@needs_keras3
def test_an_optimizer_that_keras_loads_before_its_layers_is_matched(tmp_path):
    import keras

    def new_model():
        class Adversarial(keras.Model):
            def __init__(self):
                super().__init__()
                self.critic_optimizer = tf_optim.keras3.Adam()
                self.trunk = two_layers(keras, (None, None))
                self.critic_optimizer.build(self.trunk.weights)
                self.built = True

        return Adversarial()

    old, new = new_model(), new_model()
    step(old.critic_optimizer, old.weights)
    old.save_weights(path := weights_path("keras3", tmp_path))
    with warnings_of("") as caught:
        new.load_weights(path)
        assert moments(new.critic_optimizer, new.weights) == moments(
            old.critic_optimizer, old.weights
        )
    assert not caught


@pytest.mark.filterwarnings("ignore:.*restored in part")
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_run_whose_variables_arrive_in_turn_resumes_exactly(
    front_end, state_dtype, stop, tmp_path
):
    def run():
        a, b = plain("a", "b", shape=(64, 64))
        optimizer = front_end.AdamW(0.01, state_dtype=state_dtype, use_ema=True, backend="native")
        checkpoint = tf.train.Checkpoint(a=a, b=b, optimizer=optimizer)
        return optimizer, [[b], [a, b], [a, b], [a, b]], checkpoint

    (first, lists, saving), (second, others, loading) = run(), run()
    for k, variables in enumerate(lists):
        if k == stop:
            loading.read(saving.write(str(tmp_path / "run")))
        step(first, variables, k)
        if k >= stop:
            step(second, others[k], k)
    assert bits(others[-1]) == bits(lists[-1])
    assert moments(second, others[-1]) == moments(first, lists[-1])


@pytest.mark.parametrize(
    ("old", "new"), [("float32", "int8"), ("int8", "bfloat16"), ("int8", "float32")]
)
def test_state_is_converted_to_another_format(front, old, new, tmp_path):
    shapes = [(64, 70)]
    first, second = (Run("Adam", draw(0, shapes), front, state_dtype=each) for each in (old, new))
    path = first.train([draw(1, shapes)] * 2).checkpoint().write(str(tmp_path / "run"))
    second.build().checkpoint().read(path).assert_consumed()
    saved, loaded = (run.optimizer.read_state(run.variables[0]) for run in (first, second))
    for name, value in saved.items():
        exact = new != "int8"  # which both wider formats are, for values from int8
        np.testing.assert_allclose(loaded[name], value, 0 if exact else 1 / 8, 0 if exact else 1e-7)


def test_an_average_that_was_not_saved_starts_from_the_weights(front, tmp_path):
    first, second = (Run("Adam", draw(0, [(3,)]), front, use_ema=on) for on in (False, True))
    path = first.train([draw(1, [(3,)])] * 2).checkpoint().write(str(tmp_path / "run"))
    second.build().checkpoint().read(path)
    second.optimizer.finalize_variable_values(second.variables)
    before = first.variables[0].numpy()
    for run in (first, second):
        run.step(draw(2, [(3,)]))
    assert bits(second.variables) == bits(first.variables)
    average = second.optimizer.read_state(second.variables[0])["average"]
    assert bits([average]) == bits([first_average(front, before, first.variables[0])])


def test_a_velocity_of_another_meaning_is_not_loaded(front, tmp_path):
    first, second = (
        Run("SGD", draw(0, [(3,)]), front, momentum=0.9, rate_in_velocity=x) for x in (1, 0)
    )
    path = first.train([draw(1, [(3,)])]).checkpoint().write(str(tmp_path / "run"))
    with pytest.warns(UserWarning, match="another optimizer.*'w0'"):
        second.build().checkpoint().read(path)
    assert not np.any(second.arrays(0)["momentum"])


@pytest.mark.parametrize(("saved", "expected"), [(0.5, 0.5), (None, 0.0)])
def test_a_restored_scale_replaces_an_earlier_one(front_end, saved, expected, tmp_path):
    (a,), first, second = plain("a"), front_end.SGD(1.0), front_end.SGD(1.0)
    first.build([a]), second.set_lr_scale("a", 0)
    if saved:
        first.set_lr_scale("a", saved)
    path = tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "run"))
    tf.train.Checkpoint(optimizer=second).read(path)
    before = a.numpy()
    second.apply_gradients([(tf.ones(3), a)])
    np.testing.assert_allclose(before - a, expected, atol=1e-6)


@pytest.mark.parametrize("by", ["pattern", "variable"])
def test_a_scale_that_is_set_before_the_build_is_saved(front_end, by, tmp_path):
    old, new, first, second = plain("a", "b"), plain("b", "a"), front_end.SGD(), front_end.SGD()
    first.set_lr_scale("^a" if by == "pattern" else old[0], 0)
    path = tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "run"))
    tf.train.Checkpoint(optimizer=second).read(path)
    before = bits(new)
    step(second, new)
    assert changed(before, bits(new)) == [0]


def test_restored_state_passes_whole_through_a_second_checkpoint(front, tmp_path):
    shapes = [(64, 64), (3,)]
    runs = [Run("Adam", draw(0, shapes), front, use_ema=True, state_dtype="int8") for _ in range(3)]
    runs[0].train([draw(1, shapes)] * 2).optimizer.set_lr_scale("w1", 0.5)
    with warnings_of("") as caught:
        for k in range(2):
            runs[k + 1].checkpoint().read(runs[k].checkpoint().write(str(tmp_path / str(k))))
        for run in runs[::2]:
            run.optimizer.finalize_variable_values(run.variables)
    assert not caught and not changed(runs[0].bits(), runs[2].bits())


@pytest.mark.parametrize("kind", ["checkpoint", "weights"])
@pytest.mark.parametrize(
    "wrappers", [("ours", None), (None, "ours"), ("stock", None), (None, "stock")]
)
def test_state_passes_between_a_bare_and_a_wrapped_optimizer(
    front, front_end, keras, kind, wrappers, tmp_path
):
    if (front, kind, wrappers[1]) == ("keras2", "weights", "stock"):
        pytest.skip("that wrapper raises on any such file before it is built")
    classes = {
        "ours": front_end.LossScaleOptimizer,
        "stock": keras.mixed_precision.LossScaleOptimizer,
    }
    inners, models = [front_end.Adam(), front_end.Adam()], [two_layers(keras), two_layers(keras)]
    for model, inner, wrapper in zip(models, inners, wrappers, strict=True):
        model.compile(classes[wrapper](inner) if wrapper else inner, "mse")
    models[0].train_on_batch(X, X)
    with warnings_of("Skipping the optimizer's|in part") as caught:
        if kind == "weights":
            models[0].save_weights(weights_path(front, tmp_path))
            models[1].load_weights(weights_path(front, tmp_path))
        else:
            first, second = (tf.train.Checkpoint(model=m, optimizer=m.optimizer) for m in models)
            second.read(first.write(str(tmp_path / "run"))).expect_partial()
        assert moments(inners[1], models[1].weights) == moments(inners[0], models[0].weights)
    assert not caught and inners[1]._update_counter().numpy() == 1


@pytest.mark.parametrize(("own", "warns"), [(1e-5, True), (0.02, False), (0.01, False)])
def test_a_loaded_rate_that_replaces_another_is_named(front, own, warns, tmp_path):
    first, second = (Run("AdamW", draw(0, [(3,)]), front, learning_rate=x) for x in (0.02, own))
    first.train([draw(1, [(3,)])]).optimizer.learning_rate = 0.01
    with warnings_of(r"0\.01, replaces .* 1e-05.*learning_rate = 1e-05` after|replaces") as caught:
        second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run")))
    assert len(caught) == warns and all("0.01" in text and "1e-05" in text for text in caught)
    assert float(second.optimizer.learning_rate.numpy()) == np.float32(0.01)


@pytest.mark.parametrize(("saved", "warns"), [("same", False), ("other", True), ("number", True)])
def test_a_new_schedule_that_continues_a_run_is_named(front, keras, saved, warns, tmp_path):
    cosine = keras.optimizers.schedules.CosineDecay
    before = {"same": cosine(0.01, 2), "other": cosine(0.1, 2), "number": 0.01}[saved]
    first, second = (
        Run("AdamW", draw(0, [(3,)]), front, learning_rate=x) for x in (before, cosine(0.01, 2))
    )
    path = first.train([draw(1, [(3,)])] * 2).checkpoint().write(str(tmp_path / "run"))
    with warnings_of("schedule goes on from its update 2, at 0") as caught:
        second.checkpoint().read(path)
    assert len(caught) == warns


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("names", ["ba", "bc"])
def test_state_follows_weights_that_keras_loads_into_other_names(
    front, front_end, keras, names, built, tmp_path
):
    source, model, path = two_layers(keras), two_layers(keras, names), weights_path(front, tmp_path)
    fit(source, front_end.Adam(0.01)).save_weights(path)
    model.compile(front_end.Adam(0.01), "mse")
    if built:
        model.optimizer.build(model.trainable_variables)
    with warnings_of("restored in part") as caught:
        model.load_weights(path)
        assert bits(fit(model).weights) == bits(fit(source).weights)
    assert not caught


def damaged(store):
    """Stores that each have one fault, with a word of the error that names it."""
    manifest = json.loads(store["manifest"].tobytes())

    def with_manifest(text):
        return store | {"manifest": np.frombuffer(text.encode(), np.uint8)}

    yield {name: value for name, value in store.items() if name != "1_v"}, "lacks '1_v'"
    yield store | {"0_m": np.zeros(5, np.float32)}, "'0_m' is float32 of shape"
    yield store | {"first_steps_0": np.full(2, np.nan)}, "not finite"
    yield with_manifest("{"), "damaged manifest"
    yield with_manifest(json.dumps(manifest | {"format": 3})), "version 3.*Upgrade"
    for key in ("variables", "rules", "arrays", "ledgers", "shared"):
        yield with_manifest(json.dumps(manifest | {key: [7]})), "damaged manifest"


@needs_keras3
@pytest.mark.parametrize("built", [False, True])
def test_damaged_state_is_refused_and_changes_nothing(built):
    shapes, store = [(3,), (4,)], {}
    Run("Adam", draw(0, shapes), "keras3").train(
        [draw(1, shapes)] * 2
    ).optimizer.save_own_variables(store)
    run = Run("Adam", draw(0, shapes), "keras3").train([draw(2, shapes)] * built)
    before = run.bits()
    for faulty, message in damaged(store):
        with pytest.raises(ValueError, match=message):
            run.optimizer.load_own_variables(faulty)
        assert not changed(before, run.bits())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("with_variables", [False, True])
def test_a_copy_of_a_used_optimizer_v2_works_by_itself(clone, with_variables):
    variables = plain("a", "b", name="Variable")
    original = tf_optim.legacy.Adam(0.1, groups=[Group(variables[1], lr_scale=0.5)])
    step(original, variables)
    start, before = [v.numpy() for v in variables], bits(state_of(original))
    copied, own = clone((original, variables)) if with_variables else (clone(original), variables)
    gradients = [tf.constant(gradient_of(variable, 1)) for variable in variables]
    copied.apply_gradients(zip(gradients[::-1], own[::-1], strict=True))
    result = bits(own)
    assert bits(state_of(original)) == before and copied.iterations.numpy() == 2
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    original.apply_gradients(zip(gradients, variables, strict=True))
    assert bits(variables) == result
