"""Names and configs as Keras, Addons and Hugging Face save them."""

import json

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import table, training
from tests.conftest import keras_of
from tests.harness import FRONT_ENDS, Run, assert_same_update, stock_family, warnings_of

HUGGING_FACE = """{'inner_optimizer': {'class_name': 'AdamWeightDecay', 'config': {
'name': 'AdamWeightDecay', 'learning_rate': {'module': 'transformers.optimization_tf',
'class_name': 'WarmUp', 'config': {'initial_learning_rate': 2e-05, 'decay_schedule_fn':
{'class_name': 'PolynomialDecay', 'config': {'initial_learning_rate': 2e-05, 'decay_steps': 10,
'end_learning_rate': 0.0, 'power': 1.0, 'cycle': False, 'name': None},
'__passive_serialization__': True}, 'warmup_steps': 4, 'power': 1.0, 'name': None},
'registered_name': 'WarmUp'}, 'decay': 0.0, 'beta_1': 0.8999999761581421, 'beta_2': 0.999,
'epsilon': 1e-08, 'amsgrad': False, 'weight_decay_rate': 0.01}}, 'dynamic': True,
'initial_scale': 1024.0, 'dynamic_growth_steps': 2000}"""
ADDONS_ADAMW = {
    **{"name": "AdamW", "learning_rate": 0.01, "decay": 0.0, "beta_1": 0.9, "beta_2": 0.999},
    **{"epsilon": 1e-7, "amsgrad": False, "weight_decay": 1e-3, "exclude_from_weight_decay": None},
}


@pytest.mark.parametrize("writer", FRONT_ENDS)
@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop", "Adagrad", "Nadam", "Adamax"])
def test_a_stock_config_means_the_same_in_each_family(writer, front, front_end, name):
    options = {"momentum": 0.5} if name == "SGD" else {"epsilon": 0.1}
    stock = Run(name, table.weights(), writer)
    stock.optimizer = getattr(stock_family(writer), name)(0.1, **options)
    saved = keras_of(writer).optimizers.serialize(stock.optimizer)
    bare = stock.optimizer.get_config() | {"name": f"{name.lower()}_2"}
    batches = [
        [
            tf.IndexedSlices(tf.constant(rows.values), k * tf.range(12), tf.constant([130, 33])),
            *map(tf.constant, others),
        ]
        for k, (rows, *others) in enumerate(table.batches(3), 1)
    ]
    if (name, writer) == ("Nadam", "legacy"):  # only `legacy` has its sparse form
        batches = [[None, *others] for _, *others in batches]
    for gradients in batches:
        stock.apply(gradients)
    loaded = [tf_optim.load_config(config, front_end=front) for config in (saved, bare)]
    for optimizer in [*loaded, front_end.get(saved)]:
        assert type(optimizer) is getattr(front_end, name)
        run = Run(name, table.weights(), front)
        run.optimizer = optimizer
        for gradients in batches:
            run.apply(gradients)
        rows = slice((name, front) == ("Nadam", "legacy") and 1, None)
        triples = zip(run.variables, stock.variables, table.weights().values(), strict=True)
        for values in list(triples)[rows]:
            assert_same_update(*values, 1e-4)


def test_the_package_stands_in_for_the_module(front, front_end, keras):
    assert type(front_end.get("adamw")) is front_end.AdamW
    for optimizer in (front_end.Lion(), stock_family(front).SGD()):
        assert front_end.get(optimizer) is optimizer
    schedule = front_end.schedules.CosineDecay(0.1, 9)
    assert type(schedule) is keras.optimizers.schedules.CosineDecay
    optimizer = front_end.LossScaleOptimizer(front_end.AdamW(schedule, lr_map={"a": 2}))
    saved = json.loads(json.dumps(front_end.serialize(optimizer)))
    for revived in (front_end.deserialize(saved), tf_optim.load_config(saved, front_end=front)):
        assert type(revived) is type(optimizer) and revived.lr_map == {"a": 2}
    wrapped = keras.mixed_precision.LossScaleOptimizer(stock_family(front).SGD(), initial_scale=4.0)
    saved = keras.optimizers.serialize(wrapped)
    for revived in (front_end.deserialize(saved), tf_optim.load_config(saved, front_end=front)):
        assert type(revived.inner_optimizer) is front_end.SGD and revived.initial_scale == 4
    with pytest.raises(ValueError, match="Did you mean `Adam`"):
        front_end.get("adan")


def test_hugging_faces_model_card_gives_adamw_with_its_warm_up(front, front_end, tmp_path):
    (path := tmp_path / "card.yaml").write_text(HUGGING_FACE)
    wrapper = tf_optim.load_config(path, front_end=front, exclude_from_weight_decay=["bias"])
    inner = wrapper.inner_optimizer
    assert type(inner) is front_end.AdamW and inner.bias_correction
    assert (inner.weight_decay, wrapper.initial_scale) == (0.01, 1024)
    schedule = type(inner).from_config(inner.get_config())._lr_source()
    rates = [float(schedule(step)) for step in (0, 1, 4, 9, 14)]
    assert rates == pytest.approx([0, 5e-6, 2e-5, 1e-5, 0])
    with pytest.raises(ValueError, match="Hugging Face's AdamWeightDecay is our AdamW"):
        tf_optim.load_config({"optimizer": "AdamWeightDecay", "weight_decay_rate": 0.1})


def test_addons_names(front, front_end, keras):
    saved = {"class_name": "Addons>AdamW", "config": ADDONS_ADAMW}
    average = {
        "name": "MovingAverage",
        "optimizer": saved,
        "average_decay": 0.5,
        "num_updates": None,
    }
    average = {"class_name": "Addons>MovingAverage", "config": average}
    load = lambda config: tf_optim.load_config(config, front_end=front)  # noqa: E731
    # In a model file of tf_keras they stay what they were, OptimizerV2s.
    in_files = tf_optim.legacy if front == "keras2" else front_end
    ways = {
        keras.optimizers.deserialize: in_files,
        front_end.deserialize: front_end,
        load: front_end,
    }
    for revive, package in ways.items():
        assert type(revive(dict(saved))) is package.addons.AdamW
        assert type(revive(dict(average))) is package.addons.MovingAverage
    assert type(load(ADDONS_ADAMW)) is front_end.addons.AdamW


def test_an_h5_file_of_addons_goes_on_from_its_moments(tmp_path):
    """Without decay Addons' AdamW is the stock Adam, and saves the same arrays."""
    keras, path = keras_of("legacy"), str(tmp_path / "run.h5")
    model = training.compiled(keras, keras.optimizers.legacy.Adam(0.01))
    training.fit(model)
    model.save(path)
    with h5py.File(path, "a") as file:
        config = json.loads(file.attrs["training_config"])
        own = {"class_name": "Addons>AdamW", "config": ADDONS_ADAMW | {"weight_decay": 0.0}}
        file.attrs["training_config"] = json.dumps(config | {"optimizer_config": own})
    resumed, start = keras.models.load_model(path), model.get_weights()
    for each in (model, resumed):
        training.fit(each)
    for values in zip(resumed.weights, model.weights, start, strict=True):
        assert_same_update(*values, 1e-4)


def test_a_multi_optimizer_over_part_of_a_model(front_end, keras):
    model = training.make_model(keras)
    before, pairs = model.get_weights(), [(front_end.Adam(), model.get_layer("head"))]
    model.compile(front_end.addons.MultiOptimizer(pairs), "mse")
    with warnings_of("table.*not trained") as warned:
        training.fit(model, epochs=2)
    same = [np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)]
    assert (same, len(warned)) == ([True, True, True, False, False], 1)


@pytest.mark.parametrize("update_weights", [False, True])
def test_average_model_checkpoint(front_end, keras, update_weights, tmp_path):
    model = training.compiled(keras, front_end.addons.MovingAverage(front_end.SGD(0.1), 0.5))
    path = str(tmp_path / "run.weights.h5")
    callback = front_end.addons.AverageModelCheckpoint(update_weights, path, save_weights_only=True)
    training.fit(model, callbacks=[callback])
    (saved := training.make_model(keras)).load_weights(path)
    for variable, value in zip(model.weights, saved.get_weights(), strict=True):
        np.testing.assert_array_equal(value, model.optimizer.read_state(variable)["average"])
        assert np.array_equal(value, variable.numpy()) == update_weights


def test_assign_average_vars_skips_what_is_no_variable(front_end, keras):
    words = keras.layers.TextVectorization(vocabulary=["a"], output_mode="count")
    optimizer, weight = front_end.addons.SWA("sgd", 0, 1), tf.Variable([0.0])
    for _ in range(2):
        optimizer.apply_gradients([(tf.ones([1]), weight)])
    optimizer.assign_average_vars([*words.variables, object(), weight])
    assert float(weight[0]) == pytest.approx(-0.015)
