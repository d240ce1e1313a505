"""The recipes and LoRA on keras-hub's models, built small. scripts/check_keras_hub.sh runs it."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import bits

models = pytest.importorskip("keras_hub").models
keras = pytest.importorskip("keras")

ATTENTION = {"query": "8 x 8", "key": "8 x 8", "value": "8 x 8", "attention_output": "8 x 8"}
FEEDFORWARD = {"feedforward_intermediate_dense": "8 x 16", "feedforward_output_dense": "16 x 8"}
# Each backbone, its number of depths, and Muon's matrices by their layer's or their own name.
BACKBONES = {
    "DistilBERT": (lambda: models.DistilBertBackbone(50, 2, 2, 8, 16), 4, ATTENTION | FEEDFORWARD),
    "GPT-2": (lambda: models.GPT2Backbone(50, 2, 2, 8, 16), 5, ATTENTION | FEEDFORWARD),
    "Gemma": (
        lambda: models.GemmaBackbone(50, 2, 4, 1, 8, 32, 6),
        4,
        {"query": "4 of 8 x 6", "key": "8 x 6", "value": "8 x 6", "attention_output": "24 x 8"}
        | {"ffw_gating": "8 x 16", "ffw_gating_2": "8 x 16", "ffw_linear": "16 x 8"},
    ),
    "Mixtral": (
        lambda: models.MixtralBackbone(50, 2, 4, 8, 16, 2, 3, top_k=2),
        4,
        ATTENTION
        | {"key": "8 x 4", "value": "8 x 4", "sparse_feedforward_gate_dense": "8 x 3"}
        | {f"expert_feedforward_{n}_dense": "3 of 8 x 16" for n in ("gate", "intermediate")}
        | {"expert_feedforward_output_dense": "3 of 16 x 8"},
    ),
    "ViT": (
        lambda: models.ViTBackbone((8, 8, 3), 4, 2, 2, 8, 16),
        4,
        ATTENTION | {"patch_embedding": "48 x 8", "dense_1": "8 x 16", "dense_2": "16 x 8"},
    ),
}


def specs_of(optimizer, model):
    optimizer.build(model.trainable_variables)
    return [var_state.spec for var_state in optimizer._get_state().var_states]


def matrices_in(specs):
    chosen = [spec for spec in specs if spec.config.rule.part == "Muon"]
    names = (spec.path.removesuffix("/kernel").rpartition("/")[2] for spec in chosen)
    return {
        (name, str(spec.config.rule.matrices)) for name, spec in zip(names, chosen, strict=True)
    }


@pytest.mark.filterwarnings("error::UserWarning:tf_optim")
@pytest.mark.parametrize("name", BACKBONES)
def test_the_recipes(name):
    build, depths, matrices = BACKBONES[name]
    model = build()
    groups = [*tf_optim.muon_groups(model), *tf_optim.layerwise_decay(model, 0.5)]
    undecayed = tf_optim.norms_and_biases(model)
    optimizer = tf_optim.Muon(groups=groups, exclude_from_weight_decay=undecayed)
    loaded = type(optimizer).from_config(optimizer.get_config())
    for specs in (specs_of(optimizer, model), specs_of(loaded, build())):
        assert matrices_in(specs) == set(matrices.items())
        scales = [spec.config.settings["lr_scale"] for spec in specs]
        assert scales == sorted(scales) and set(scales) == {0.5**k for k in range(depths)}
        for spec in specs:
            is_norm_or_bias = spec.path.endswith(("/bias", "/gamma", "/beta", "/scale"))
            assert (spec.config.settings.get("weight_decay") == 0) == is_norm_or_bias
    assert matrices_in(specs_of(tf_optim.Muon(), model)) <= set(matrices.items())


def with_lora(task=None):
    keras.utils.set_random_seed(0)
    task = task or models.GPT2CausalLM(models.GPT2Backbone(50, 1, 2, 8, 16, 0.0), preprocessor=None)
    task.backbone.enable_lora(2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(optimizer=tf_optim.AdamW(0.02), loss=loss, weighted_metrics=[])
    return task


def fit(task):
    ids = np.random.default_rng(0).integers(50, size=(8, 7))
    inputs = {"token_ids": ids[:, :-1], "padding_mask": np.ones((8, 6))}
    return task.fit(inputs, ids[:, 1:], epochs=20, shuffle=False, verbose=0).history["loss"]


@pytest.mark.filterwarnings("ignore:.*(was not called|Skipping variable loading)")
def test_a_tasks_adapters_go_on_learning_from_each_format(tmp_path):
    task, paths = with_lora(), [str(tmp_path / name) for name in ("a.keras", "a.weights.h5", "a")]
    fit(task), task.save(paths[0]), task.save_weights(paths[1])
    tf.train.Checkpoint(model=task, optimizer=task.optimizer).write(paths[2])
    unbroken = fit(task)
    for path in paths[:2]:
        resumed = with_lora(keras.models.load_model(paths[0]))
        resumed.load_weights(path)
        losses = fit(resumed)
        assert losses[0] == pytest.approx(unbroken[0]) and resumed.optimizer.iterations == 40
        assert losses[0] - losses[-1] > 0.3 * (unbroken[0] - unbroken[-1]) > 0
    resumed = with_lora()
    tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(paths[2]).expect_partial()
    assert fit(resumed) == unbroken and bits(resumed.weights) == bits(task.weights)
