"""Groups, rate maps and rate callbacks."""

import re

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import harness, models
from tests.harness import BACKENDS, CheckedRun, Run, bits, changed, draw
from tests.oracle import Rows
from tf_optim import Group

PATHS = [
    "embeddings/table",
    "layer_1/kernel",
    "layer_1/norm/bias",
    "layer_10/kernel",
    "decoder/transpose/kernel",
    "head/kernel",
]


def zeros():
    return [tf.Variable(np.zeros(2, np.float32), name=path) for path in PATHS]


def unit_step(optimizer, variables):
    """How far a gradient of ones moves each variable, which under SGD is its rate."""
    before = [variable.numpy().astype(np.float64) for variable in variables]
    optimizer.apply_gradients([(tf.ones(v.shape), v) for v in variables])
    return [np.mean(old - new.numpy()) for old, new in zip(before, variables, strict=True)]


STYLES = {
    "substring multipliers, first wins": (
        {"lr_map": {"norm": 0.2, "layer_1": 0.1, "head": 10}},
        [1, 0.1, 0.2, 0.1, 1, 10],
    ),
    "grouped substrings": (
        {"groups": [Group(["table", "head"], lr_scale=3), Group(["kernel"], lr_scale=0.5)]},
        [3, 0.5, 1, 0.5, 0.5, 3],
    ),
    "absolute rate": ({"groups": [Group("transpose", learning_rate=0.25)]}, [1, 1, 1, 1, 0.25, 1]),
    "patterns with rates": (
        {"groups": [Group([r"_\d/", "^head"], learning_rate=2.0), Group("ker", learning_rate=4.0)]},
        [1, 2, 2, 4, 4, 2],
    ),
    "exact names": (
        {"lr_map": {f"^{re.escape(path)}$": k + 2 for k, path in enumerate(PATHS)}},
        [2, 3, 4, 5, 6, 7],
    ),
    "prefixes, last wins": (
        {"lr_map": dict(reversed({"^layer_1": 0.5, "^layer_1/norm": 0.25}.items()))},
        [1, 0.5, 0.25, 0.5, 1, 1],
    ),
    "layer decay": (
        {
            "groups": tf_optim.layerwise_decay(
                ["embeddings/", "layer_1/", "layer_10/", "head/"], 0.5
            )
        },
        [0.125, 0.25, 0.25, 0.5, 1, 1],
    ),
    "each setting by itself, groups before the map": (
        {
            "groups": [Group("head", learning_rate=3.0), Group("head|table", lr_scale=2)],
            "lr_map": {"head|decoder": 5},
        },
        [2, 1, 1, 1, 5, 6],
    ),
}


@pytest.mark.parametrize(("options", "expected"), STYLES.values(), ids=STYLES)
def test_a_style_holds_on_every_step_and_survives_the_config(front_end, options, expected):
    optimizer = front_end.SGD(1.0, backend="native", **options)
    revived = front_end.SGD.from_config(optimizer.get_config())
    for each in (optimizer, revived):
        variables = zeros()
        for _ in range(2):
            assert unit_step(each, variables) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_has_its_own_betas_and_schedule_on_sparse_amsgrad(front_end, keras, backend):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.5)
    groups = [{"match": "w1", "learning_rate": schedule, "beta_1": 0.5, "beta_2": 0.7}]
    front, shapes = front_end.__name__.split(".")[-1], [(4, 3)] * 2
    options = {"amsgrad": True, "decay": 0.5, "groups": groups, "backend": backend}
    run = CheckedRun("Adam", draw(0, shapes), front, learning_rate=0.1, **options)
    run.train([Rows(np.int32([1, 3, 1, 0]), g) for g in draw(k, shapes)] for k in range(3))


def test_a_group_rate_in_a_variable_is_not_frozen_by_tracing(front_end):
    rate, variables = tf.Variable(0.5), zeros()
    optimizer = front_end.SGD(1.0, groups=[Group("head", learning_rate=rate)], backend="native")

    @tf.function
    def step():
        optimizer.apply_gradients([(tf.ones(2), v) for v in variables])

    step(), rate.assign(0.125), step()
    assert variables[-1].numpy()[0] == -0.625


def test_decay_uses_the_variables_own_rate_and_inclusion_beats_exclusion(front_end):
    variables = [tf.Variable([1.0], name=path) for path in PATHS]
    optimizer = front_end.AdamWeightDecay(
        0.5,
        0.25,
        lr_map={"head": 2},
        exclude_from_weight_decay=["layer_"],
        include_in_weight_decay=["norm"],
        backend="native",
    )
    optimizer.exclude_from_weight_decay(var_list=variables[:1], var_names=["transpose"])
    optimizer.apply_gradients([(tf.zeros(1), v) for v in variables])
    assert [v.numpy()[0] for v in variables] == [1, 1, 0.875, 1, 1, 0.75]
    with pytest.raises(ValueError, match="before `build`"):
        optimizer.exclude_from_weight_decay(var_names=["head"])


def test_a_pattern_that_matches_nothing_warns_with_the_nearest_paths(front_end):
    with pytest.warns(UserWarning, match="'haed/kernel' matches none.*head/kernel"):
        front_end.SGD(lr_map={"haed/kernel": 2}).build(zeros())


@pytest.mark.parametrize("mode", ["graph", "mirrored"])
def test_the_same_variables_match_in_a_graph_and_mirrored(front_end, mode, mirrored_strategy):
    strategy = mirrored_strategy if mode == "mirrored" else tf.distribute.get_strategy()
    with strategy.scope():
        variables = zeros()
        optimizer = front_end.SGD(1.0, lr_map={"^layer_1/": 0.5, "kernel$": 2}, backend="native")
    share = np.full(2, 1 / strategy.num_replicas_in_sync, np.float32)

    def apply():
        optimizer.apply_gradients([(tf.constant(share), v) for v in variables])

    tf.function(lambda: strategy.run(apply))()
    assert [-v.numpy()[0] for v in variables] == [1, 0.5, 0.5, 2, 2, 2]


def block(keras, name):
    x = keras.Input((2,))
    return keras.Model(x, keras.layers.Dense(2, name="dense")(x), name=name)


def test_a_block_is_told_from_another_with_equally_named_sublayers(front_end, keras):
    first, second = block(keras, "first"), block(keras, "second")
    model = keras.Sequential([keras.Input((2,)), first, second])
    optimizer = front_end.SGD(1.0, groups=[Group(second, lr_scale=0.5)], backend="native")
    assert unit_step(optimizer, model.trainable_variables) == pytest.approx([1, 1, 0.5, 0.5])


def test_a_nested_backbone_is_reached_alone(front_end, keras):
    backbone = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
    model = keras.Sequential([keras.Input((32, 32, 3)), backbone, keras.layers.Dense(2)])
    optimizer = front_end.SGD(1.0, groups=[Group(backbone, lr_scale=0.25)], backend="native")
    expected = [0.25] * len(backbone.trainable_variables) + [1, 1]
    assert unit_step(optimizer, model.trainable_variables) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("callback", "policy"),
    [("plateau", "float32"), ("plateau", "mixed_float16"), ("scheduler", "mixed_float16")],
)
def test_rate_callbacks_halve_the_steps_and_keep_their_ratio(front_end, keras, callback, policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        x = keras.Input((1,))
        layers = [keras.layers.Dense(1, use_bias=False, name=name) for name in ("slow", "fast")]
        model = keras.Model(x, keras.layers.Add(dtype="float32")([layer(x) for layer in layers]))
        model.set_weights([np.zeros((1, 1))] * 2)
        optimizer = front_end.SGD(0.5, lr_map={"slow": 0.1}, backend="native")
        model.compile(optimizer, loss=lambda _, y: tf.reduce_mean(y))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    seen = [np.zeros(2)]
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(np.ravel(model.get_weights()))
    )
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / (1 + (epoch > 1)))
    if callback == "plateau":
        halve = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, mode="max")
    model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=3, callbacks=[record, halve], verbose=0)
    np.testing.assert_allclose(-np.diff(seen, axis=0), np.outer([0.5, 0.5, 0.25], [0.1, 1]), 1e-5)


def test_a_callback_unfreezes_a_backbone_without_recompiling(front_end, keras):
    optimizer = front_end.AdamW(0.01, groups=[Group("table|body", lr_scale=0)], backend="native")
    model = models.model(keras, optimizer)
    seen = [bits(model.trainable_variables)]

    def unfreeze(epoch, logs):
        seen.append(bits(model.trainable_variables))
        moments = bits(optimizer.read_state(model.trainable_variables[-1]).values())
        optimizer.set_lr_scale([model.get_layer("table"), "body"], 0.1)
        assert moments == bits(optimizer.read_state(model.trainable_variables[-1]).values())

    models.fit(model, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=unfreeze)])
    assert changed(seen[0], seen[1]) == [3, 4]
    assert changed(seen[1], seen[2]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("front", harness.FRONT_ENDS)
def test_set_lr_scale_replaces_the_scale_and_is_checkpointed(front, tmp_path):
    options = {"learning_rate": 1.0, "lr_map": {"w0": 4}}
    first, second = (Run("SGD", draw(0, [(2,)] * 2), front, **options) for _ in range(2))
    first.optimizer.set_lr_scale("w0", 0.5)
    assert unit_step(first.optimizer, first.variables) == pytest.approx([0.5, 1])
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run")))
    assert unit_step(second.optimizer, second.variables) == pytest.approx([0.5, 1])


def test_summary_shows_each_variables_rule_rate_decay_and_state(front_end, keras, capsys):
    groups = [Group("bias", weight_decay=0, name="biases"), Group("table", state_dtype="int8")]
    optimizer = front_end.AdamW(0.01, 0.1, groups=groups, lr_map={"head": 10}, backend="native")
    with pytest.raises(ValueError, match="not built"):
        optimizer.summary()
    optimizer.build(models.model(keras).trainable_variables)
    optimizer.summary()
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["table/embeddings", "(70, 64)", "table", "0.01", "0.1", "int8", "9,032"]
    assert lines[5] == ["head/bias", "(1,)", "biases; head", "0.1", "0", "float32", "8"]
    assert "native" in lines[-1][0]
