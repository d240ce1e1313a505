"""Groups that are read from a model, and warnings of groups that do nothing."""

import pydoc
import re

import numpy as np
import pytest

from tests import training
from tests.harness import ROOT, class_of, new_variable, warnings_of
from tf_optim import Group, layerwise_decay, muon_groups, norms_and_biases

pytestmark = pytest.mark.filterwarnings("error:.*(sets nothing|misses|matches none|holds none)")


def nested(keras):
    layers = keras.layers

    class Rms(layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight(name="weight", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.weight

    class Block(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.scale = Rms()
            self.heads = layers.EinsumDense("btd,ndh->btnh", (None, 2, 3), bias_axes="nh")
            self.join = layers.EinsumDense("btnh,dnh->btd", (None, 4))

        def call(self, x):
            return x + self.join(self.heads(self.scale(x)))

    class Stack(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.blocks = [Block(), Block()]

        def call(self, x):
            return self.blocks[1](self.blocks[0](x))

    base = keras.Sequential([layers.Embedding(12, 4), Stack(), layers.BatchNormalization()])
    top = [layers.PReLU(), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), base, *top])
    model(training.make_data(1)[0])
    return model, {cls.__name__: cls for cls in (Rms, Block, Stack)}


def settings_of(model):
    model.optimizer.build(model.trainable_variables)
    specs = [model.optimizer._get_state().of(v).spec for v in model.trainable_variables]
    return [
        (
            s.config.settings["lr_scale"],
            s.config.settings.get("weight_decay") == 0,
            s.config.rule.describe(),
        )
        for s in specs
    ]


@pytest.mark.parametrize("trains", [False, True])
def test_the_three_recipes_on_a_nested_model_survive_a_save(
    front, front_end, keras, trains, tmp_path
):
    model, classes = nested(keras)
    groups = [*muon_groups(model), *layerwise_decay(model, 0.5)]
    model.compile(
        front_end.Muon(groups=groups, exclude_from_weight_decay=norms_and_biases(model)), "mse"
    )
    if trains:
        training.fit(model)
    model.save(path := str(tmp_path / ("run.h5" if front == "legacy" else "run.keras")))
    block = [(True, "AdamW"), (False, "Muon, 2 of 4 x 3"), (True, "AdamW"), (False, "Muon, 4 x 6")]
    expected = [
        (1 / 32, False, "AdamW"),
        *((scale, *each) for scale in (1 / 16, 1 / 8) for each in block),
        *[(1 / 4, True, "AdamW")] * 2,
        (1 / 2, False, "AdamW"),
        *[(1, False, "Muon, 12 x 1"), (1, True, "AdamW")],
    ]
    assert settings_of(model) == expected
    assert settings_of(keras.models.load_model(path, classes)) == expected


def test_norms_and_biases_serve_as_a_match_and_in_addons(front_end, keras):
    model = training.make_model(keras)
    chosen = norms_and_biases(model)
    for optimizer in (
        front_end.AdamW(groups=[Group(chosen, weight_decay=0)]),
        front_end.addons.AdamW(0.1, exclude_from_weight_decay=chosen),
        front_end.addons.LAMB(weight_decay=0.1, exclude_from_weight_decay=chosen),
    ):
        optimizer.build(model.trainable_variables)
        decays = [
            v.spec.config.settings.get("weight_decay") for v in optimizer._get_state().var_states
        ]
        assert decays == [None, None, 0, None, 0]
    for recipe in (norms_and_biases, muon_groups, lambda model: layerwise_decay(model, 0.5)):
        with pytest.raises(ValueError, match="no weights yet"):
            recipe(keras.Sequential([keras.layers.Dense(1)]))


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("Muon", {"exclude_layers": ["haed"]}, "'haed' matches none"),
        ("addons.LAMB", {"exclude_from_layer_adaptation": ["bais"]}, "'bais' matches none"),
        ("Adam", {"groups": [Group("", lr_scale=2)], "lr_map": {"head": 3}}, "'head' sets nothing"),
        ("Adam", {"groups": [Group("head")]}, "it has no setting"),
        ("Adam", {"groups": [Group("bias", gate_block=(1, 1))]}, "'bias' sets nothing"),
        ("AdamW", {"include_in_weight_decay": ["head"]}, "'head' sets nothing"),
        (
            "AdamW",
            {"exclude_from_weight_decay": "bias", "groups": [Group("bias", weight_decay=1)]},
            "sets nothing",
        ),
        ("Adam", {"groups": layerwise_decay(["body", "head"], 0.5)}, "misses '.*table/embeddings'"),
        (
            "Adam",
            {"groups": layerwise_decay(["table", "body"], 0.5), "lr_map": {"bias|head": 2}},
            "ignored for '[^ ]*body/bias', which",
        ),
    ],
)
def test_what_sets_nothing_warns_once(front, keras, name, options, warning):
    optimizer = class_of(front, name)(**options)
    with warnings_of("") as caught:
        optimizer.build(training.make_model(keras).trainable_variables)
    assert len(caught) == 1 and re.search(warning, caught[0]), caught


def test_the_log_has_the_learning_rate_that_applies(front_end, keras):
    model = training.compiled(keras, front_end.Adam(1e-3, warmup_steps=500))
    history = training.fit(model, callbacks=[front_end.callbacks.OptimizerLogger()])
    assert history["learning_rate"] == pytest.approx([1e-5])


def test_a_large_model_is_summarised_by_group(front, front_end, capsys):
    variables = [new_variable(front, f"w{k}", np.ones(k + 1, np.float32)) for k in range(40)]
    optimizer = front_end.AdamW(groups=[Group(variables[:30], lr_scale=2)])
    optimizer.build(variables)
    text = optimizer.summary()
    assert [re.split("  +", line) for line in text.splitlines()[:-1]] == [
        ["Group", "Variables", "Parameters", "Learning rate", "Weight decay", "State", "Bytes"],
        ["w0 and 29 more", "30", "465", "0.002", "0.004", "float32", "3,720"],
        ["-", "10", "355", "0.001", "0.004", "float32", "2,840"],
    ]
    assert capsys.readouterr().out == text + "\n" and hasattr(text, "_ipython_display_")
    assert len(optimizer.summary(len, per_variable=True).splitlines()) == 42


def test_help_and_editors_show_the_arguments(front_end):
    text = pydoc.render_doc(front_end.AdamW, renderer=pydoc.plaintext)
    assert "AdamW(learning_rate=0.001, weight_decay=0.004," in text and "state_dtype:" in text
    assert max(map(len, text.splitlines())) < 400


def test_jedi_sees_the_arguments_and_the_docstring():
    jedi = pytest.importorskip("jedi")
    script = jedi.Script("import tf_optim\ntf_optim.AdamW(", path=ROOT / "program.py")
    (signature,) = script.get_signatures()
    assert [p.name for p in signature.params[:2]] == ["learning_rate", "weight_decay"]
    assert "decoupled weight decay" in signature.docstring(raw=True)
