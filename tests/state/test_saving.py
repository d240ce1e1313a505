"""Models and optimizers saved in the middle of a run."""

import copy
import re
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import models, table
from tests.harness import FRONT_ENDS, Run, bits, changed, draw, needs_keras3, state_of, warnings_of
from tf_optim import Group
from tf_optim._base import front_ends


def compiled(front_end, keras, name="AdamW", state_dtype="int8"):
    """With a map, a group given a layer, a schedule and every stage of the step."""
    model = models.model(keras)
    options = table.options_for(name, state_dtype=state_dtype, backend="native")
    options |= {"groups": [Group(model.get_layer("body"), lr_scale=0.5)], "lr_map": {"head": 2}}
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    options["lr_factor" if name == "YellowFin" else "learning_rate"] = schedule
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*gives a schedule the number of updates")
        model.compile(getattr(front_end, name)(**options), "mse")
    return model


def train(model, seeds):
    """Eager steps, which unlike `fit` do not end by adopting the average."""
    for seed in seeds:
        x, y = models.data(8, seed)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tf.constant(x, tf.int32)) - y) ** 2)
        variables = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return model


def snapshot(model):
    return bits([*model.trainable_variables, *state_of(model.optimizer)])


def is_legacy(front_end):
    return front_end.__name__.endswith("legacy")


@pytest.mark.filterwarnings("ignore:.*(number of updates|HDF5)")
@pytest.mark.parametrize(
    ("name", "state_dtype", "stop"),
    [
        ("AdamW", "int8", 4),
        ("LazyAdam", "bfloat16", 5),
        ("Adafactor", "float32", 3),
        ("YellowFin", "int8", 7),
        ("Ftrl", "bfloat16", 1),
        ("SGD", "float32", 0),
    ],
)
def test_a_whole_model_resumes_bit_for_bit(front_end, keras, name, state_dtype, stop, tmp_path):
    unbroken = train(compiled(front_end, keras, name, state_dtype), range(stop))
    path = str(tmp_path / ("model.h5" if is_legacy(front_end) else "model.keras"))
    unbroken.save(path)
    resumed = keras.models.load_model(path)
    assert type(resumed.optimizer) is type(unbroken.optimizer)
    assert not changed(*(snapshot(train(model, range(stop, 9))) for model in (unbroken, resumed)))


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_weights_resume_bit_for_bit(front_end, keras, state_dtype, built, tmp_path):
    unbroken, resumed = (compiled(front_end, keras, "AdamW", state_dtype) for _ in range(2))
    path = str(tmp_path / ("checkpoint" if is_legacy(front_end) else "model.weights.h5"))
    train(unbroken, range(4)).save_weights(path)
    train(resumed, [9] * built).load_weights(path)
    assert not changed(*(snapshot(train(model, range(4, 6))) for model in (unbroken, resumed)))


def test_a_checkpoint_of_the_model_alone_holds_its_optimizer(front_end, keras, tmp_path):
    unbroken, resumed = (compiled(front_end, keras) for _ in range(2))
    path = tf.train.Checkpoint(model=train(unbroken, range(4))).write(str(tmp_path / "run"))
    tf.train.Checkpoint(model=resumed).read(path)
    assert not changed(*(snapshot(train(model, range(4, 6))) for model in (unbroken, resumed)))


@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_changed_rate_is_restored(front, tmp_path):
    first, second = (Run("Adam", draw(0, [(3,)]), front) for _ in range(2))
    first.train([draw(1, [(3,)])]).optimizer.learning_rate = 0.25
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run")))
    assert not changed(*(run.train([draw(2, [(3,)])]).bits() for run in (first, second)))


def test_groups_keep_their_variables_when_paths_change(front_end):
    def variables(*names, size=1):
        return [tf.Variable(tf.zeros(size), name=name) for name in names]

    optimizer = front_end.SGD(1.0, lr_map={"dense_30": 2}, backend="native")
    optimizer.build(variables("dense_29", "dense_30"))
    for size, expected in [(1, [-1, -2]), (2, [-2, -1])]:  # other shapes resolve the rules again
        renamed = variables("dense_30", "dense_31", size=size)
        revived = front_end.SGD.from_config(optimizer.get_config())
        revived.apply_gradients([(tf.ones(size), variable) for variable in renamed])
        assert [variable.numpy()[0] for variable in renamed] == expected


@pytest.mark.parametrize("edited", ["config", "attribute"])
def test_a_changed_pattern_overrules_the_saved_positions(front_end, edited):
    variables = [tf.Variable([0.0], name=name) for name in ("body", "head")]
    optimizer = front_end.SGD(1.0, lr_map={"head": 2}, backend="native")
    optimizer.build(variables)
    if edited == "config":
        revived = front_end.SGD.from_config(optimizer.get_config() | {"lr_map": {"body": 3}})
    else:
        revived = front_end.SGD.from_config(optimizer.get_config())
        revived.lr_map = {"body": 3}
    revived.apply_gradients([(tf.ones(1), variable) for variable in variables])
    assert [variable.numpy()[0] for variable in variables] == [-3, -1]


SHAPES = [(64, 64), (3,)]
MISMATCHES = {
    "slots": (SHAPES, {"amsgrad": True}, "with other slots, these start afresh: 'w0', 'w1'", []),
    "shape": ([(64, 64), (4,)], {}, "no saved state, and start afresh: 'w1'", [0]),
    "count": (SHAPES[:1], {}, "has no variable now.*'w1'", [0]),
}


def saver(kind, tmp_path):
    """Returns functions that save an optimizer alone, and load it."""
    path, store = str(tmp_path / "run"), {}
    if kind == "keras":
        return (lambda o: o.save_own_variables(store)), (lambda o: o.load_own_variables(store))
    return (
        lambda o: tf.train.Checkpoint(optimizer=o).write(path),
        lambda o: tf.train.Checkpoint(optimizer=o).read(path).expect_partial(),
    )


WAYS = pytest.mark.parametrize(
    ("front", "kind"),
    [(front, "checkpoint") for front in FRONT_ENDS]
    + [pytest.param("keras3", "keras", marks=needs_keras3)],
)


@WAYS
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("shapes", "options", "message", "kept"), MISMATCHES.values(), ids=MISMATCHES
)
def test_what_does_not_fit_starts_afresh(
    front, kind, built, shapes, options, message, kept, tmp_path
):
    save, load = saver(kind, tmp_path)
    source = Run("Adam", draw(0, SHAPES), front).train([draw(1, SHAPES)] * 2)
    save(source.optimizer)
    run = Run("Adam", draw(0, shapes), front, **options).train([draw(2, shapes)] * built)
    with warnings_of("") as caught:
        load(run.optimizer)
        run.build()
    assert len(caught) == 1 and re.search(message, caught[0])
    for index in range(len(shapes)):
        if index in kept:
            assert bits(run.arrays(index).values()) == bits(source.arrays(index).values())
        else:
            assert not any(np.any(array) for array in run.arrays(index).values())


@WAYS
@pytest.mark.parametrize("other", ["ours", "stock"])
def test_another_optimizers_state_warns_and_starts_afresh(front, kind, other, tmp_path):
    save, load = saver(kind, tmp_path)
    source, run, fresh = (Run(name, draw(0, SHAPES), front) for name in ("Lion", "Adam", "Adam"))
    if other == "stock":
        keras = __import__("keras" if front == "keras3" else front_ends.legacy_package())
        source.optimizer = (
            keras.optimizers if front == "keras3" else keras.optimizers.legacy
        ).Adam()
    save(source.train([draw(1, SHAPES)]).optimizer)
    with pytest.warns(UserWarning, match="another optimizer"):
        load(run.build().optimizer)
    assert not changed(*(each.train([draw(2, SHAPES)]).bits() for each in (run, fresh)))


@needs_keras3
def test_weights_saved_without_an_optimizer_load(tmp_path):
    import keras

    path = str(tmp_path / "model.weights.h5")
    source = models.model(keras)
    source.set_weights([2 * weights for weights in source.get_weights()])
    source.save_weights(path)
    model = compiled(tf_optim.keras3, keras)
    with pytest.warns(UserWarning, match="none was saved"):
        model.load_weights(path)
    assert not changed(bits(source.weights), bits(model.weights))


@needs_keras3
def test_a_later_format_version_is_refused():
    run, store = Run("Adam", draw(0, SHAPES), "keras3").build(), {}
    run.optimizer.save_own_variables(store)
    text = store["manifest"].tobytes().replace(b'"format":2', b'"format":99')
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        run.optimizer.load_own_variables(store | {"manifest": np.frombuffer(text, np.uint8)})


@pytest.mark.parametrize("front", FRONT_ENDS)
def test_set_weights_assigns_all_or_nothing(front):
    first, second = (Run("Adam", draw(0, SHAPES), front, state_dtype="int8") for _ in range(2))
    values = [v.numpy() for v in state_of(first.train([draw(1, SHAPES)]).optimizer)]
    before = second.build().bits()
    for wrong in (values[:-1], [*values[:-1], np.zeros(9, np.float32)]):
        with pytest.raises(ValueError, match="Nothing was loaded"):
            second.optimizer.set_weights(wrong)
    assert not changed(before, second.bits())
    second.optimizer.set_weights(values)
    assert not changed(*(bits(state_of(run.optimizer)) for run in (first, second)))


@needs_keras3
@pytest.mark.filterwarnings("ignore:.*number of updates")
def test_a_deep_copy_of_a_model_continues_by_itself():
    import keras

    original = train(compiled(tf_optim.keras3, keras), range(4))
    clone = copy.deepcopy(original)
    assert not changed(*(snapshot(train(model, range(4, 6))) for model in (original, clone)))


@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_deep_copy_of_an_unbuilt_optimizer_is_independent(front):
    first, second = (Run("Adam", draw(0, SHAPES), front, lr_map={"w0": 2}) for _ in range(2))
    second.optimizer = copy.deepcopy(first.optimizer)
    assert not changed(*(run.train([draw(1, SHAPES)] * 2).bits() for run in (first, second)))
