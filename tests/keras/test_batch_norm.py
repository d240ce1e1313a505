"""Batch statistics for averaged weights."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import bits, changed, warnings_of

X = np.random.default_rng(0).normal(3, 2, (21, 4)).astype("float32")


def with_norms(keras):
    norms = [keras.layers.BatchNormalization(trainable=trainable) for trainable in (True, False)]
    inner = keras.Sequential([keras.layers.Dropout(0.5, seed=1), norms[1], keras.layers.Dense(1)])
    return keras.Sequential([keras.Input((4,)), norms[0], inner]), norms[0]


def batches():
    return tf.data.Dataset.from_tensor_slices((X, X[:, :1])).batch(8)


def as_sequence(keras):
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, k):
            return X[8 * k : 8 * k + 8], X[8 * k : 8 * k + 8, :1]

    return Batches()


DATA = {
    "array": lambda keras: {"x": X, "batch_size": 8},
    "dataset": lambda keras: {"x": batches()},
    "endless": lambda keras: {"x": batches().repeat(), "steps": 3},
    "generator": lambda keras: {"x": ((x.numpy(), y.numpy()) for x, y in batches())},
    "sequence": lambda keras: {"x": as_sequence(keras)},
}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("kind", DATA)
def test_it_sets_the_means_over_the_batches_and_nothing_else(keras, kind):
    model, norm = with_norms(keras)
    before = bits(model.variables)
    tf_optim.update_bn(model, **DATA[kind](keras))
    order = np.random.default_rng(0).permutation(21) if kind == "array" else slice(None)
    variances = [part.var(0) for part in np.split(X[order], [8, 16])]
    np.testing.assert_allclose(norm.moving_mean.numpy(), X.mean(0), 1e-5)
    np.testing.assert_allclose(
        norm.moving_variance.numpy(), np.average(variances, 0, [8, 8, 5]), 1e-5
    )
    assert len(changed(before, bits(model.variables))) == 2 and norm.momentum == 0.99


def test_replicas_agree_even_if_one_has_no_samples(keras, mirrored_strategy):
    with mirrored_strategy.scope():
        model, norm = with_norms(keras)
    tf_optim.update_bn(model, X, batch_size=10)
    for copy in getattr(norm.moving_mean, "_value", norm.moving_mean).values:
        np.testing.assert_allclose(copy.numpy(), X.mean(0), 1e-5)


def test_a_shared_layer_in_a_traced_call_and_one_that_is_called_for_inference(keras):
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.fixed, self.shared = (
                keras.layers.BatchNormalization(momentum=0.999) for _ in range(2)
            )
            self.fixed.build((None, 4)), self.shared.build((None, 4))

        @tf.function
        def call(self, x, training=False):
            self.fixed(x, training=False)
            return self.shared(x, training=training) + self.shared(x + 10, training=training)

    model = Twice()
    model(X, training=True)
    before = bits(model.fixed.weights)
    tf_optim.update_bn(model, X, batch_size=21)
    np.testing.assert_allclose(model.shared.moving_mean.numpy(), X.mean(0) + 5, 1e-3)
    np.testing.assert_allclose(model.shared.moving_variance.numpy(), X.var(0), 1e-3)
    assert bits(model.fixed.weights) == before


def test_sorted_arrays_are_shuffled(keras):
    model, norm = with_norms(keras)
    tf_optim.update_bn(model, np.repeat([[-1.0] * 4, [1.0] * 4], 256, 0))
    assert norm.moving_variance.numpy().min() > 0.9


def test_bad_data_changes_nothing(keras):
    model, _ = with_norms(keras)
    before = bits(model.variables)
    for x, cause in (
        (batches().repeat(), "endless"),
        (X * np.nan, "not finite"),
        (batches().take(0), "no batch"),
    ):
        with pytest.raises(ValueError, match=cause):
            tf_optim.update_bn(model, x)
    assert not changed(before, bits(model.variables))


def images(count, seed):
    """Noise around one of four patterns."""
    random, patterns = (
        np.random.default_rng(seed),
        np.random.default_rng(0).normal(size=(4, 6, 6, 1)),
    )
    labels = random.integers(4, size=count)
    return (patterns[labels] + random.normal(0, 0.7, (count, 6, 6, 1))).astype("float32"), labels


def cnn(keras, optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((6, 6, 1))]
    for _ in range(2):
        layers += [
            keras.layers.Conv2D(8, 3),
            keras.layers.BatchNormalization(momentum=0.8),
            keras.layers.ReLU(),
        ]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(4, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


AVERAGES = {
    "EMA": lambda ours: ours.AdamW(0.05, use_ema=True, ema_momentum=0.95),
    "SWA": lambda ours: ours.addons.SWA(ours.AdamW(0.05), 4, 2),
    "schedule-free": lambda ours: ours.ScheduleFreeAdamW(0.05),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_the_logs_the_checkpoint_and_the_model_agree(front_end, keras, kind, tmp_path):
    data, held_out, path = images(512, 1), images(256, 2), str(tmp_path / "best.weights.h5")
    model = cnn(keras, AVERAGES[kind](front_end))
    callbacks = [
        keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True),
        front_end.callbacks.SwapEMAWeights(bn_data=data[0]),
    ]
    logs = model.fit(
        *data, epochs=4, validation_data=held_out, callbacks=callbacks, verbose=0
    ).history
    last = model.evaluate(*held_out, verbose=0)
    assert last == [logs["val_loss"][-1], logs["val_accuracy"][-1]] and last[1] > 0.97
    before = bits(model.weights)
    tf_optim.update_bn(model, data[0])
    assert not changed(before, bits(model.weights))
    (best := cnn(keras, AVERAGES[kind](front_end))).load_weights(path)
    assert best.evaluate(*held_out, verbose=0)[0] == min(logs["val_loss"])


def test_training_gets_its_own_statistics_back(front_end, keras):
    data, seen = images(64, 1), []
    for options in ({}, {"bn_data": data[0]}):
        model = cnn(keras, AVERAGES["EMA"](front_end))
        note = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_, m=model: seen.append(bits(m.weights))
        )
        callbacks = [front_end.callbacks.SwapEMAWeights(**options), note]
        with warnings_of("bn_data") as asked:
            model.fit(
                *data, epochs=2, validation_data=data, callbacks=callbacks, shuffle=False, verbose=0
            )
        assert bool(asked) != bool(options)
    assert seen[1] == seen[3]


def test_without_validation_and_outside_fit(front_end, keras):
    data, model = images(64, 1), cnn(keras, AVERAGES["EMA"](front_end))
    swap = front_end.callbacks.SwapEMAWeights(bn_data=data[0])
    model.fit(*data, callbacks=[swap], verbose=0)
    before = bits(model.weights)
    tf_optim.update_bn(model, data[0])
    assert not changed(before, bits(model.weights))
    model.train_on_batch(*data)
    before, score = bits(model.weights), model.evaluate(*data, callbacks=[swap], verbose=0)
    assert not changed(before, bits(model.weights))
    with model.optimizer.averaged_weights():
        tf_optim.update_bn(model, data[0])
        assert model.evaluate(*data, verbose=0) == score
