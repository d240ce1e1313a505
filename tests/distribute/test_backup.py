"""BackupAndRestore on one device, where an exception stands in for a kill."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training as models
from tests.distribute import jobs
from tf_optim.distribute._backup import BackupAndRestore


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch, batch):
        super().__init__()
        self.place, self.epoch = (epoch, batch), None

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) >= self.place:
            raise InterruptedError


def rows():
    return tf.data.Dataset.from_tensor_slices(jobs.samples(20))


INPUTS = {
    "arrays": lambda: dict(zip("xy", jobs.samples(20), strict=False)) | {"batch_size": 4},
    "reshuffled": lambda: {"x": rows().shuffle(20, seed=1).batch(4), "shuffle": False},
    "of unknown length": lambda: {"x": rows().batch(4).filter(lambda *_: True), "shuffle": False},
}


def make_model(**options):
    def make():
        return jobs.classifier(keras.layers.Dropout(0.3, seed=1))

    groups = [tf_optim.Group("body/kernel", gate_block=(2, 1))]
    optimizer = jobs.everything(learning_rate=0.1, groups=groups)
    return jobs.compiled(tf.distribute.get_strategy(), optimizer, make, **options)


def job(folder, inputs, *more, **options):
    """Each of these callbacks changes the result, by what it saw before the interruption."""
    keras.utils.set_random_seed(0)
    model = make_model(**options)
    callbacks = [
        BackupAndRestore(folder, save_freq=2),
        tf_optim.keras3.sparsity.Pruning(0.4, begin=2, end=8, frequency=2),
        tf_optim.keras3.callbacks.SwapEMAWeights(swap_on_epoch=True),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=9),
        keras.callbacks.EarlyStopping("loss", min_delta=9, patience=3, restore_best_weights=True),
    ]
    history = model.fit(**INPUTS[inputs](), epochs=9, callbacks=[*callbacks, *more], verbose=0)
    state = {f"state {k}": variable.numpy() for k, variable in enumerate(model.optimizer.variables)}
    return model, jobs.results(model, history) | state


@pytest.mark.parametrize(
    ("inputs", "place", "options"),
    [
        ("arrays", (2, 0), {}),
        ("reshuffled", (2, 3), {}),
        ("of unknown length", (1, 4), {"steps_per_execution": 2}),
    ],
)
def test_an_interrupted_fit_ends_as_an_unbroken_one(tmp_path, inputs, place, options):
    _, unbroken = job(tmp_path, inputs, **options)
    assert len(unbroken["loss"]) == 4
    with pytest.raises(InterruptedError):
        job(tmp_path, inputs, Interrupt(*place), **options)
    model, resumed = job(tmp_path, inputs, **options)
    for name in ("loss", "learning_rate", "sparsity"):
        np.testing.assert_array_equal(resumed.pop(name), unbroken.pop(name)[place[0] :])
    models.assert_same(resumed, unbroken)
    assert not list(tmp_path.iterdir())
    assert model.fit(**INPUTS[inputs](), verbose=0).epoch == [0]


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_begin"])
def test_a_stop_between_epochs_loses_none(tmp_path, hook):
    def fit(*more):
        keras.utils.set_random_seed(0)
        model, slower = make_model(), lambda epoch, rate: rate * 0.5
        callbacks = [keras.callbacks.LearningRateScheduler(slower), BackupAndRestore(tmp_path)]
        history = model.fit(**INPUTS["reshuffled"](), epochs=4, callbacks=[*callbacks, *more])
        return history.history["loss"], model.get_weights()

    def stop(epoch, logs):
        if epoch == 1 + (hook == "on_epoch_begin"):
            raise InterruptedError

    losses, weights = fit()
    with pytest.raises(InterruptedError):
        fit(keras.callbacks.LambdaCallback(**{hook: stop}))
    models.assert_same(fit(), (losses[2:], weights))


def test_a_resumed_fit_that_is_interrupted_or_ends_early_leaves_the_model_usable(tmp_path):
    data = tf.data.Dataset.from_tensor_slices(jobs.samples(20)).batch(4).repeat()

    def fit(model, epochs, *more):
        callbacks = [BackupAndRestore(tmp_path, delete_checkpoint=False), *more]
        held_out = {"validation_data": jobs.samples(8), "steps_per_epoch": 3, "shuffle": False}
        return model.fit(data, epochs=epochs, callbacks=callbacks, verbose=0, **held_out)

    def fail(logs):
        raise InterruptedError

    fit(make_model(), 2)
    with pytest.raises(InterruptedError):
        fit(model := make_model(), 3, keras.callbacks.LambdaCallback(on_train_begin=fail))
    model.fit(**INPUTS["arrays"](), verbose=0)
    assert model.optimizer.iterations == 2
    short, model = make_model(), make_model()
    assert fit(short, 1).epoch == [] and short.optimizer.iterations == 3
    assert fit(model, 3).epoch == [2] and fit(make_model(), 3).epoch == []
    next(tmp_path.iterdir()).unlink()
    fit(first := make_model(), 3)
    models.assert_same(model.get_weights(), first.get_weights())


def test_a_backup_that_does_not_fit_is_refused(tmp_path):
    def fit(model):
        backup = BackupAndRestore(tmp_path, delete_checkpoint=False)
        model.fit(**INPUTS["arrays"](), epochs=2, callbacks=[backup], verbose=0)

    fit(make_model())
    with pytest.raises(ValueError, match="of a model with other metrics"):
        fit(make_model(metrics=["accuracy"]))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(ValueError, match=r"is damaged .* Remove it"):
        fit(make_model())


@pytest.mark.parametrize(
    "wrong",
    [{"backup_dir": ""}, {"save_freq": 0}, {"save_freq": "batch"}, {"delete_checkpoint": 2}],
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        BackupAndRestore(**{"backup_dir": "folder"} | wrong)
