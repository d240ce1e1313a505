import contextlib
import csv

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training as models
from tests.harness import TF_VERSION, needs_keras3, warnings_of

every_wrapper = pytest.mark.parametrize("wrapper", [None, "stock", "ours"])


def compiled(front_end, keras, optimizer, wrapper, **kwargs):
    """In float16 with a wrapper. `compile` adds the stock one by itself."""
    if wrapper is None:
        return models.compiled(keras, optimizer, **kwargs)
    with models.mixed_float16(keras):
        if wrapper == "ours":
            optimizer = front_end.LossScaleOptimizer(optimizer, initial_scale=64.0)
        model = models.compiled(keras, optimizer, **kwargs)
    assert isinstance(model.optimizer, keras.mixed_precision.LossScaleOptimizer)
    return model


def averages(model):
    optimizer = models.inner(model.optimizer)
    return [optimizer.read_state(v)["average"].numpy() for v in model.trainable_variables]


def recorder(keras, model, hook):
    """A callback that appends the weights to its `seen` whenever `hook` is called."""
    callback = keras.callbacks.Callback()
    callback.seen = []
    setattr(callback, hook, lambda *args, **kwargs: callback.seen.append(model.get_weights()))
    return callback


@every_wrapper
def test_the_logs_reach_the_csv_file(front_end, keras, wrapper, tmp_path):
    groups = [
        tf_optim.Group("head", lr_scale=4, name="top"),
        tf_optim.Group("body", learning_rate=0.5**9),
    ]
    optimizer = front_end.Adam(0.5**7, groups=groups, backend="native")
    model = compiled(front_end, keras, optimizer, wrapper)
    path = tmp_path / "log.csv"
    callbacks = [front_end.callbacks.OptimizerLogger(), keras.callbacks.CSVLogger(path)]
    history = models.fit(model, epochs=2, callbacks=callbacks)
    first, last = csv.DictReader(path.read_text().splitlines())
    assert float(first["learning_rate"]) == 0.5**7
    assert float(first["learning_rate/top"]) == 0.5**5
    assert float(first["learning_rate/body"]) == 0.5**9
    assert float(last["grad_norm"]) == history["grad_norm"][-1] == optimizer.grad_norm.numpy() > 0
    assert float(last["skipped_steps"]) == 0
    assert ("loss_scale" in first) == (wrapper is not None)
    if wrapper:
        assert float(last["loss_scale"]) in ([64] if wrapper == "ours" else 2.0 ** np.arange(9, 16))


def test_the_logs_reach_tensorboard(front_end, keras, tmp_path):
    model = models.compiled(keras, front_end.Adam(0.25, lr_map={r"^head/|body": 0.5}))
    board = keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
    history = models.fit(model, callbacks=[front_end.callbacks.OptimizerLogger(), board])
    written = {
        value.tag: tf.make_ndarray(value.tensor)
        for path in tmp_path.glob("train/events*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert written["epoch_grad_norm"] == history["grad_norm"][0]
    assert written["epoch_learning_rate/^head/|body"] == 0.125


def test_yellowfin_and_a_fixed_scale_are_logged(front_end, keras):
    optimizer = front_end.YellowFin(loss_scale_factor=8, lr_map={"": 1.0}, backend="native")
    model = models.compiled(keras, optimizer)
    history = models.fit(model, epochs=2, callbacks=[front_end.callbacks.OptimizerLogger()])
    assert len(set(history["tuned_rate"])) == len(set(history["tuned_momentum"])) == 2
    np.testing.assert_allclose(history["learning_rate/"], history["tuned_rate"], rtol=1e-6)
    assert history["loss_scale"] == [8, 8]


def test_a_schedule_is_logged(front_end, keras):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.25, 4, 0.5)
    model = models.compiled(keras, front_end.SGD(schedule))
    history = models.fit(model, epochs=2, callbacks=[front_end.callbacks.OptimizerLogger()])
    assert history["learning_rate"] == [0.125, 0.0625]


@pytest.mark.parametrize("wrapper", ["stock", "ours"])
def test_every_column_exists_when_the_whole_first_epoch_overflows(front_end, keras, wrapper):
    optimizer = front_end.Adam(lr_map={"head": 2.0})
    model = compiled(front_end, keras, optimizer, wrapper, run_eagerly=True)
    ids, targets = models.make_data(1)
    callbacks = [front_end.callbacks.OptimizerLogger()]
    history = model.fit(ids, targets * np.inf, callbacks=callbacks, verbose=0).history
    assert history["learning_rate/head"] == pytest.approx([2e-3])
    assert history["skipped_steps"] == [wrapper == "ours"]
    assert history["loss_scale"] == [32 if wrapper == "ours" else 2**14]


def test_an_unsuitable_optimizer_is_refused_before_training(front_end, keras):
    for optimizer, callback, message in [
        ("adam", front_end.callbacks.OptimizerLogger(), "needs a tf_optim optimizer"),
        ("adam", front_end.callbacks.SwapEMAWeights(), "needs a tf_optim optimizer"),
        (front_end.Adam(), front_end.callbacks.SwapEMAWeights(), "use_ema=True"),
    ]:
        model = models.compiled(keras, optimizer)
        with pytest.raises(ValueError, match=message):
            models.fit(model, callbacks=[callback])
        assert model.optimizer.iterations.numpy() == 0


@every_wrapper
def test_validation_sees_the_average_and_training_keeps_its_bits(front_end, keras, wrapper):
    optimizer = front_end.Adam(0.05, use_ema=True, ema_momentum=0.8, backend="native")
    model = compiled(front_end, keras, optimizer, wrapper)
    before, during = (recorder(keras, model, "on_test_begin") for _ in range(2))
    after = recorder(keras, model, "on_epoch_end")
    callbacks = [before, front_end.callbacks.SwapEMAWeights(), during, after]
    models.fit(model, 8, epochs=2, validation_data=models.make_data(1), callbacks=callbacks)
    plain = front_end.Adam(0.05, use_ema=True, ema_momentum=0.8, backend="native")
    twin = compiled(front_end, keras, plain, wrapper)
    unswapped = recorder(keras, twin, "on_epoch_end")
    models.fit(twin, 8, epochs=2, callbacks=[unswapped])
    models.assert_same(before.seen, unswapped.seen)
    models.assert_same(after.seen, during.seen)
    models.assert_same(during.seen[-1], averages(model))
    assert not np.array_equal(during.seen[-1][0], before.seen[-1][0])
    models.assert_same(model.get_weights(), averages(model))


def test_checkpoints_hold_what_their_place_in_the_list_says(front_end, keras, tmp_path):
    def run(*callbacks):
        optimizer = front_end.Adam(0.05, use_ema=True, ema_momentum=0.8, backend="native")
        model = models.compiled(keras, optimizer)
        trained = recorder(keras, model, "on_epoch_end")
        models.fit(model, epochs=2, callbacks=[trained, *callbacks])
        return model, trained.seen

    paths = [str(tmp_path / f"{name}.weights.h5") for name in ("training", "average")]
    first, second = (keras.callbacks.ModelCheckpoint(p, save_weights_only=True) for p in paths)
    model, trained = run(first, front_end.callbacks.SwapEMAWeights(swap_on_epoch=True), second)
    models.assert_same(trained, run()[1])
    average = averages(model)
    models.assert_same(model.get_weights(), average)
    for path, expected in zip(paths, (trained[-1], average), strict=True):
        model.load_weights(path)
        models.assert_same(model.get_weights(), expected)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_early_stopping_restores_the_best_weights(front_end, keras, swap_on_epoch):
    if not swap_on_epoch and TF_VERSION == (2, 15):
        pytest.skip("Keras 2.15 restores before `fit` ends, so it needs swap_on_epoch=True")
    model = models.compiled(keras, front_end.Adam(0.02, use_ema=True, ema_momentum=0.5))
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    epochs = recorder(keras, model, "on_epoch_end")
    swap = front_end.callbacks.SwapEMAWeights(swap_on_epoch)
    models.fit(model, epochs=5, callbacks=[swap, epochs, stop])
    assert len(epochs.seen) == 2
    models.assert_same(model.get_weights(), epochs.seen[0])


def test_evaluate_and_predict_use_an_average_loaded_before_the_build(front_end, keras, tmp_path):
    def create():
        # Weights that are within a bfloat16 step of their average stay, so it must move further.
        options = {"use_ema": True, "ema_momentum": 0.5, "ema_dtype": "bfloat16"}
        return models.compiled(keras, front_end.Adam(0.05, **options))

    model, data = create(), models.make_data(1)
    models.loop(model, model.optimizer, 3)
    with model.optimizer.averaged_weights():
        expected = model(data[0]).numpy()
    path = tf.train.Checkpoint(model.optimizer).write(f"{tmp_path}/optimizer")

    model = create()
    tf.train.Checkpoint(model.optimizer).read(path)
    with pytest.raises(ValueError, match="not built"), model.optimizer.averaged_weights():
        pass
    weights, swap = model.get_weights(), front_end.callbacks.SwapEMAWeights()
    predicted = model.predict(data[0], callbacks=[swap], verbose=0)
    np.testing.assert_allclose(predicted, expected, atol=1e-6)
    loss = model.evaluate(*data, callbacks=[swap], verbose=0)
    assert loss == pytest.approx(np.mean((expected - data[1]) ** 2), rel=1e-5)
    models.assert_same(model.get_weights(), weights)


def test_a_fit_interrupted_while_swapped_goes_on_from_the_training_weights(front_end, keras):
    model = models.compiled(keras, front_end.Adam(0.05, use_ema=True))
    swap, trained = front_end.callbacks.SwapEMAWeights(True), recorder(keras, model, "on_epoch_end")
    crash = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        models.fit(model, callbacks=[trained, swap, crash])
    resumed = recorder(keras, model, "on_epoch_begin")
    models.fit(model, callbacks=[swap, resumed])
    models.assert_same(resumed.seen, trained.seen)


def test_averaged_weights_restores_after_an_error(front, front_end):
    weight, optimizer = tf.Variable(1.0), front_end.SGD(1.0, use_ema=True, ema_momentum=0.5)
    with optimizer.averaged_weights():
        assert weight == 1
    for _ in range(2):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    with pytest.raises(KeyError), optimizer.averaged_weights():
        assert weight == (-0.25 if front == "keras2" else -0.5)  # its EMA starts a step earlier
        raise KeyError
    assert weight == -1


@every_wrapper
def test_the_swap_of_keras_3_works_too(front_end, keras, wrapper):
    if not hasattr(keras.callbacks, "SwapEMAWeights"):
        pytest.skip("tf_keras has none")
    optimizer = front_end.Adam(0.05, use_ema=True, ema_momentum=0.8, backend="native")
    model = compiled(front_end, keras, optimizer, wrapper)
    before, during = (recorder(keras, model, "on_test_begin") for _ in range(2))
    after = recorder(keras, model, "on_epoch_end")
    callbacks = [before, keras.callbacks.SwapEMAWeights(), during, after]
    models.fit(model, 8, validation_data=models.make_data(1), callbacks=callbacks)
    for actual, expected in [(after.seen[0], before.seen[0]), (during.seen[0], averages(model))]:
        models.assert_close(dict(enumerate(actual)), dict(enumerate(expected)))
    assert not np.allclose(during.seen[0][0], before.seen[0][0], atol=1e-3)


@every_wrapper
def test_rate_callbacks_halve_every_step_and_keep_the_multipliers(front_end, keras, wrapper):
    """The loss is linear in the two biases, so each step is its rate times a fixed gradient."""
    inputs = keras.Input((1,))
    optimizer = front_end.SGD(0.5, lr_map={"slow": 0.1}, backend="native")
    with models.mixed_float16(keras) if wrapper else contextlib.nullcontext():
        layers = [keras.layers.Dense(1, name=name) for name in ("slow", "fast")]
        model = keras.Model(inputs, keras.layers.Add()([layer(inputs) for layer in layers]))
        optimizer = front_end.LossScaleOptimizer(optimizer) if wrapper == "ours" else optimizer
        model.compile(optimizer, lambda _, output: tf.cast(output, tf.float32) / 4)
    for callback in [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch == 2 else rate),
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, mode="max"),
    ]:
        model.optimizer.learning_rate = 0.5
        epochs = recorder(keras, model, "on_epoch_begin")
        model.fit(np.zeros((1, 1)), np.zeros(1), epochs=4, callbacks=[callback, epochs], verbose=0)
        steps = -np.diff([np.concatenate(weights[1::2]) for weights in epochs.seen], axis=0)
        np.testing.assert_allclose(steps * 4, np.outer([0.5, 0.5, 0.25], [0.1, 1]), rtol=1e-5)


def test_the_largest_norm_is_that_of_the_epochs_worst_batch(front_end, keras):
    groups = [tf_optim.Group("head", name="top"), tf_optim.Group("body|table", name="rest")]
    model = models.compiled(keras, front_end.Adam(1e-3, groups=groups), steps_per_execution=2)
    ids, targets = models.make_data(4)
    targets[0] = 1e6
    loss = keras.losses.MeanSquaredError()
    with tf.GradientTape() as tape:
        value = loss(targets[: models.BATCH], model(ids[: models.BATCH]))
    gradients = map(tf.convert_to_tensor, tape.gradient(value, model.trainable_variables))
    spike, logger = tf.linalg.global_norm(list(gradients)), front_end.callbacks.OptimizerLogger()

    options = {"batch_size": models.BATCH, "shuffle": False, "verbose": 0, "callbacks": [logger]}
    logs = model.fit(ids, targets, **options).history
    assert logs["grad_norm_max"] == [pytest.approx(float(spike), rel=1e-5)]
    assert logs["grad_norm"][0] < 100 < spike
    whole = np.hypot(logs["grad_norm/top"], logs["grad_norm/rest"])
    np.testing.assert_allclose(whole, logs["grad_norm"], rtol=1e-6)
    assert 0 < models.fit(model, callbacks=[logger])["grad_norm_max"][0] < 100


def test_steps_reach_event_files_and_each_epoch_warns_of_its_skips(front_end, keras, tmp_path):
    rate = keras.optimizers.schedules.ExponentialDecay(0.5**6, 1, 0.5)
    model = models.compiled(keras, front_end.SGD(rate, global_clipnorm=1.0))
    ids, targets = models.make_data(4)
    targets[0] = np.nan
    logger = front_end.callbacks.OptimizerLogger(log_dir=tmp_path, update_freq=2)
    with warnings_of("skipped") as texts:
        options = {"batch_size": models.BATCH, "shuffle": False, "verbose": 0, "epochs": 2}
        logs = model.fit(ids, targets, callbacks=[logger], **options).history
    assert texts == [f"In epoch {k}, the optimizer skipped 1 steps." for k in (1, 2)]

    found = {}
    for record in tf.data.TFRecordDataset(list(map(str, tmp_path.iterdir()))):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    assert found["skipped_steps"] == {2: 1, 4: 1, 6: 2, 8: 2}
    assert found["learning_rate"] == {2: 0.5**7, 4: 0.5**9, 6: 0.5**10, 8: 0.5**12}
    assert [found["grad_norm"][4], found["grad_norm"][8]] == logs["grad_norm"]


@pytest.mark.parametrize("stopper_first", [False, True])
def test_early_stopping_restores_the_average_that_scored_best(front_end, keras, stopper_first):
    model = models.compiled(keras, front_end.SGD(0.3, use_ema=True, ema_momentum=0.8))
    ids, targets = models.make_data(4)
    stopper = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    callbacks = [front_end.callbacks.SwapEMAWeights(), stopper][:: -1 if stopper_first else 1]
    losses = models.fit(model, epochs=30, validation_data=(ids, -targets), callbacks=callbacks)
    assert losses["val_loss"][-1] > 1.01 * min(losses["val_loss"])
    assert model.evaluate(ids, -targets, verbose=0) == pytest.approx(min(losses["val_loss"]))
    with model.optimizer.averaged_weights():
        assert model.evaluate(ids, -targets, verbose=0) == pytest.approx(min(losses["val_loss"]))
    assert "on_epoch_end" not in vars(stopper)


def test_a_model_with_two_optimizers_names_one_to_each_callback(front_end, keras):
    inner = models.make_model(keras, width=16)
    table, rest = inner.trainable_variables[:1], inner.trainable_variables[1:]
    first = front_end.SGD(0.5, use_ema=True)
    second = front_end.Adam(0.25, groups=[tf_optim.Group("body/kernel", gate_block=(8, 5))])

    class Pair(keras.Model):
        def call(self, ids):
            return self.inner(ids)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(inner(data[0]) - data[1]))
            for optimizer, own, gradients in zip(
                (first, second), (table, rest), tape.gradient(loss, [table, rest]), strict=True
            ):
                optimizer.apply_gradients(zip(gradients, own, strict=True))
            return {"loss": loss}

    model = Pair()
    model.inner = inner
    model.compile()
    with pytest.raises(ValueError, match="`optimizer=`"):
        models.fit(model, callbacks=[front_end.callbacks.OptimizerLogger()])
    callbacks = [
        front_end.callbacks.OptimizerLogger(first),
        front_end.callbacks.OptimizerLogger(optimizer=second),
        front_end.callbacks.SwapEMAWeights(optimizer=first),
        front_end.sparsity.Pruning(0.5, optimizer=second),
    ]
    logs = models.fit(model, callbacks=callbacks)
    assert (logs["learning_rate"], logs["optimizer_2/learning_rate"]) == ([0.5], [0.25])
    assert logs["sparsity"] == [0.5]
    np.testing.assert_array_equal(table[0].numpy(), first.read_state(table[0])["average"])
    assert (len(first.gradient_norms()), len(second.gradient_norms())) == (1, 4)


@needs_keras3
def test_the_logger_takes_one_optimizer_of_a_multi_optimizer():
    import keras

    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("needs a newer Keras")
    head, rest = tf_optim.keras3.SGD(0.5**3), tf_optim.keras3.Adam(0.5**8)
    model = models.compiled(
        keras, keras.optimizers.MultiOptimizer(lambda v: head if "head" in v.path else rest)
    )
    logs = models.fit(model, callbacks=[tf_optim.keras3.callbacks.OptimizerLogger(head)])
    assert logs["grad_norm"] == [pytest.approx(np.hypot(*head.gradient_norms().values()))]


@needs_keras3
def test_a_keras_3_callback_names_the_import_for_a_tf_keras_model():
    import tf_keras

    model = models.compiled(tf_keras, tf_optim.keras2.Adam(use_ema=True))
    with pytest.raises(ValueError, match=r"tf_optim\.keras2\.callbacks"):
        models.fit(model, callbacks=[tf_optim.keras3.callbacks.SwapEMAWeights()])
