"""Which variables Muon orthogonalises, and how it flattens them."""

import re

import numpy as np
import pytest

import tf_optim
from tests import models
from tests.harness import (
    BACKENDS,
    CheckedRun,
    Run,
    as_float64,
    assert_same_update,
    draw,
    needs_keras3,
)
from tests.oracle.rules import newton_schulz
from tf_optim import Group


def updates_in(optimizer):
    """The summary's column, by the last two parts of each path."""
    header, *rows, _ = (
        re.split("  +", line) for line in optimizer.summary(len, per_variable=True).splitlines()
    )
    column = header.index("Update")
    return {"/".join(row[0].split("/")[-2:]): row[column] for row in rows if len(row) > 1}


def mixed_model(keras):
    layers, ids = keras.layers, keras.Input((6,), dtype="int32")
    x = layers.Embedding(20, 12, name="tokens")(ids)
    x = layers.MultiHeadAttention(2, 5, name="attention")(x, x)
    x = layers.LayerNormalization([1, 2], name="norm")(x)
    x = layers.Conv1D(8, 3, name="conv")(x)
    x = layers.GRU(4, return_sequences=True)(x)
    x = layers.Conv2D(5, 3, padding="same", name="plane")(layers.Reshape((2, 2, 4))(x))
    x = layers.DepthwiseConv2D(2, padding="same", name="apart")(x)
    x = layers.Conv2DTranspose(3, 2, name="up")(x)
    return keras.Model(ids, layers.Dense(2, name="head")(layers.Flatten()(x)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("by_layers", [False, True])
def test_variables_are_routed_by_their_roles(front_end, keras, by_layers):
    model = mixed_model(keras)
    groups = tf_optim.muon_groups(model) if by_layers else []
    optimizer = front_end.Muon(exclude_layers=["^head/"], groups=groups)
    optimizer.build(model.trainable_variables)
    updates = updates_in(optimizer)
    assert {path: text for path, text in updates.items() if text != "AdamW"} == {
        "query/kernel": "Muon, 12 x 10",
        "key/kernel": "Muon, 12 x 10",
        "value/kernel": "Muon, 12 x 10",
        "attention_output/kernel": "Muon, 10 x 12",
        "conv/kernel": "Muon, 36 x 8",
        "gru_cell/kernel": "Muon, 8 x 12",
        "gru_cell/recurrent_kernel": "Muon, 4 x 12",
        "plane/kernel": "Muon, 36 x 5",
        "up/kernel": "Muon, 12 x 5",
    }
    assert {"query/bias", "norm/gamma", "gru_cell/bias", "tokens/embeddings"} < updates.keys()


def test_what_is_not_surely_a_linear_map_gets_adamw():
    shapes = {"cls_token": (1, 1, 8), "pos_embed": (1, 5, 8), "block/kernel": (1, 1, 1, 8)}
    shapes |= {"query/kernel": (2, 8, 4), "experts/gate": (3, 8, 16), "mix/kernel": (3, 8, 16)}
    assert set(updates_in(Run("Muon", draw(0, shapes), "legacy").build().optimizer).values()) == {
        "AdamW"
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_matrix_of_a_stack_gets_its_own_step(backend):
    shapes = {"query": (12, 2, 5), "attention_output": (2, 5, 12), "conv": (2, 2, 3, 10)}
    start, gradients = draw(0, shapes), draw(1, shapes.values())
    gradients[1] *= 1e4
    named = {f"{layer}/kernel": value for layer, value in start.items()}
    run = Run("Muon", named, "legacy", learning_rate=0.1, weight_decay=None, backend=backend)
    run.step(gradients)
    for variable, old, g, rows in zip(
        run.variables, start.values(), gradients, (12, 10, 12), strict=True
    ):
        step = 0.1 * 0.2 * 12**0.5 * newton_schulz(1.95 * as_float64(g).reshape(rows, -1))
        assert_same_update(variable, old - step.reshape(old.shape), old)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_overrides_the_routing_and_the_flattening(backend):
    shapes = {"experts": (3, 4, 6), "embeddings": (9, 4), "kernel": (5, 4), "bias": (4,)}
    groups = [
        {"match": "experts", "fan_in_axes": (1,)},
        {"match": "embeddings|bias", "orthogonalize": True},
        {"match": "kernel", "orthogonalize": False},
    ]
    run = CheckedRun("Muon", draw(0, shapes), learning_rate=0.1, groups=groups, backend=backend)
    run.train(draw(k, shapes.values()) for k in (1, 2))
    expected = ["Muon, 3 of 4 x 6", "Muon, 9 x 4", "AdamW", "AdamW"]
    assert list(updates_in(run.optimizer).values()) == expected
    with pytest.raises(ValueError, match="decides which state"):
        run.optimizer.groups = []


def test_routing_that_makes_no_sense_is_refused():
    with pytest.raises(ValueError, match=r"`orthogonalize`.*has none"):
        tf_optim.AdamW(groups=[Group("", orthogonalize=True)])
    with pytest.raises(ValueError, match="neighbouring axes"):
        Group("", fan_in_axes=(0, 2))
    with pytest.raises(ValueError, match="no axis for the fan-out of 'w0'"):
        Run("Muon", draw(0, [(3, 4)]), groups=[Group("", fan_in_axes=1)]).build()


@pytest.mark.parametrize("scale", [0.0, 1e25])
def test_a_gradient_of_any_scale_gives_a_finite_step(scale):
    run = Run("Muon", draw(0, [(5, 4)]), weight_decay=None).train([draw(1, [(5, 4)], scale)])
    moved = np.abs(run.variables[0].numpy() - draw(0, [(5, 4)])[0]).max()
    assert 1e-5 < moved < 1e-3 if scale else moved == 0


@needs_keras3
def test_from_keras_restarts_only_what_it_routes_otherwise():
    import keras

    shapes = {"kernel": (5, 4), "pointwise_kernel": (2, 3, 4), "bias": (2, 3)}
    run = Run("Muon", draw(0, shapes))
    run.optimizer = stock = keras.optimizers.Muon()
    run.step(draw(1, shapes.values()))
    with pytest.warns(UserWarning, match=r"routes \['pointwise_kernel', 'bias'\] otherwise"):
        ours = tf_optim.from_keras(stock)
    kernel, conv, bias = map(ours.read_state, run.variables)
    np.testing.assert_array_equal(kernel["momentum"], stock.momentums[0].numpy())
    assert not np.any(conv["momentum"]) and not np.any(bias["m"])


def test_fit_under_xla_equals_fit_without(front_end, keras):
    start = models.model(keras).get_weights()
    made = (models.model(keras, front_end.Muon(0.01), jit_compile=jit) for jit in (True, False))
    for weights in zip(*(models.fit(model).get_weights() for model in made), start, strict=True):
        assert_same_update(*weights, tolerance=1e-3)  # the iteration magnifies rounding 485 times
