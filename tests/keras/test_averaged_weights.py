"""No save, interrupt or order of callbacks loses the training weights or the average."""

import numpy as np
import pytest

import tf_optim
from tests import training
from tests.harness import TF_VERSION, bits, class_of

HELD_OUT = {"validation_data": training.make_data(1)}
AVERAGES = ["ema", "ScheduleFreeAdamW", "SWA", "MovingAverage", "Lookahead"]


def new_optimizer(front_end, kind="ema", **options):
    if kind == "ema":
        return front_end.Adam(0.05, use_ema=True, ema_momentum=0.8, **options)
    if kind == "ScheduleFreeAdamW":
        return front_end.ScheduleFreeAdamW(0.05, **options)
    own = {"SWA": {"average_period": 2}, "Lookahead": {"sync_period": 3}}.get(kind, {})
    return getattr(front_end.addons, kind)(front_end.Adam(0.05, **options), **own)


def compiled(front_end, keras, *args, **options):
    return training.compiled(keras, new_optimizer(front_end, *args, **options))


def swap(front_end):
    return front_end.callbacks.SwapEMAWeights()


def score(model):
    return model.evaluate(*HELD_OUT["validation_data"], verbose=0)


def interrupt(keras):
    class Interrupt(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    return Interrupt()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", AVERAGES)
def test_the_file_has_the_weights_that_were_scored_and_resumes_exactly(
    front, front_end, keras, kind, order, any_backend, tmp_path
):
    model = compiled(front_end, keras, kind, backend=any_backend)
    path = str(tmp_path / ("{epoch}.keras" if front == "keras3" else "{epoch}.h5"))
    callbacks = [swap(front_end), keras.callbacks.ModelCheckpoint(path)][::order]
    logs = training.fit(model, epochs=2, callbacks=callbacks, **HELD_OUT)
    loaded = keras.models.load_model(path.format(epoch=1))
    assert score(loaded) == logs["val_loss"][0] and score(model) == logs["val_loss"][1]
    training.fit(loaded, callbacks=[swap(front_end)])
    assert bits(loaded.weights) == bits(model.weights)


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_returns_the_weights_that_were_scored(front_end, keras, order):
    model = compiled(front_end, keras)
    stop = keras.callbacks.EarlyStopping(patience=1, min_delta=9, restore_best_weights=True)
    logs = training.fit(model, epochs=4, callbacks=[swap(front_end), stop][::order], **HELD_OUT)
    assert len(logs["val_loss"]) == 2 and score(model) == logs["val_loss"][0]


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("loads", [False, True])
def test_an_interrupt_during_validation_loses_nothing(front_end, keras, loads, swaps):
    model, twin = compiled(front_end, keras), compiled(front_end, keras)
    for each, callbacks in ((model, [swap(front_end)]), (twin, [])):
        with pytest.raises(KeyboardInterrupt):
            training.fit(each, callbacks=[*callbacks, interrupt(keras)], **HELD_OUT)
        if loads:
            each.set_weights(training.make_model(keras).get_weights())
    seen = []
    for each in (model, twin):
        look = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, each=each: seen.append(bits(each.weights))
        )
        training.fit(each, callbacks=[look, *[swap(front_end)] * swaps])
    assert seen[0] == seen[1]


def test_swa_that_has_not_started_ends_with_the_trained_weights(front_end, keras):
    model = training.compiled(keras, front_end.addons.SWA(front_end.SGD(0.1), start_averaging=9))
    plain = training.compiled(keras, front_end.SGD(0.1))
    training.fit(model, callbacks=[swap(front_end)], **HELD_OUT), training.fit(plain)
    assert bits(model.weights) == bits(plain.weights)


@pytest.mark.parametrize("kind", ["ema", "MovingAverage", "Lookahead"])
def test_weights_that_are_set_on_a_frozen_layer_stay(front_end, keras, kind, any_backend):
    model = compiled(front_end, keras, kind, backend=any_backend)
    training.fit(model, callbacks=[swap(front_end)])
    body = model.get_layer("body")
    body.trainable = False
    body.set_weights([w + 1 for w in body.get_weights()])
    before = bits(body.weights)
    model.compile(model.optimizer, "mse")
    logs = training.fit(model, callbacks=[swap(front_end)], **HELD_OUT)
    assert bits(body.weights) == before and score(model) == logs["val_loss"][0]


def test_flush_after_fit_is_right_or_refused(front_end, keras):
    late, timely, bare = (compiled(front_end, keras, gradient_accumulation_steps=3) for _ in "abc")
    flush = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: timely.optimizer.flush())
    training.fit(timely, 7, callbacks=[flush, swap(front_end)])
    training.fit(late, 7, callbacks=[swap(front_end)])
    late.optimizer.flush()
    assert bits(late.weights) == bits(timely.weights)
    training.fit(bare, 7)
    bare.optimizer.finalize_variable_values(bare.trainable_variables)
    with pytest.raises(RuntimeError, match="has ended with the average"):
        bare.optimizer.flush()


def test_schedule_free_goes_on_after_early_stopping_restores_weights(front, front_end, keras):
    model = compiled(front_end, keras, "ScheduleFreeAdamW")
    stop = keras.callbacks.EarlyStopping("loss", 9, patience=2, restore_best_weights=True)
    # Keras 2.15 restores before `fit` finalises, so there only the callback shows it the average.
    needs_swap = front == "legacy" or TF_VERSION == (2, 15)
    swaps = [front_end.callbacks.SwapEMAWeights(swap_on_epoch=True)] * needs_swap
    training.fit(model, epochs=9, callbacks=[*swaps, stop])
    restored, seen = model.get_weights(), []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.extend(model.get_weights()))
    model.optimizer.learning_rate = 1e-6
    training.fit(model, 1, callbacks=[look])
    for now, before in zip(seen, restored, strict=True):
        np.testing.assert_allclose(now, before, atol=1e-4)


@pytest.mark.parametrize("swaps", [False, True])
def test_v2_schedule_free_weights_fit_a_built_twin(swaps):
    from tests.conftest import keras_of

    keras, legacy = keras_of("legacy"), tf_optim.legacy
    model, twin = (compiled(legacy, keras, "ScheduleFreeAdamW") for _ in "ab")
    training.fit(model, callbacks=[class_of("legacy", "callbacks.SwapEMAWeights")()] * swaps)
    twin.optimizer.build(twin.trainable_variables)
    twin.set_weights(model.get_weights())
    twin.optimizer.set_weights(model.optimizer.get_weights())
    training.fit(model), training.fit(twin)
    assert bits(twin.weights) == bits(model.weights)
