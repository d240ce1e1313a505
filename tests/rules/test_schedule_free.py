"""Schedule-free AdamW's two sets of weights: those that train, and those to evaluate."""

import inspect

import numpy as np
import pytest

import tf_optim
from tests import models, table
from tests.harness import (
    BACKENDS,
    FRONT_ENDS,
    Run,
    assert_same_update,
    bits,
    changed,
    draw,
    needs_keras3,
    run_python,
)
from tests.rules.test_reference_values import MATRIX, THREE
from tests.step.scenarios import packages


def compiled(front_end, keras, **options):
    options = {"warmup_steps": 2, "weight_decay": 0.1, "backend": "native"} | options
    return models.model(keras, front_end.ScheduleFreeAdamW(0.05, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_average_is_the_published_one(backend):
    options = {"learning_rate": 0.1, "weight_decay": 0.1, "warmup_steps": 2, "backend": backend}
    run = Run("ScheduleFreeAdamW", [np.float32(MATRIX)], **options).train([g] for g in THREE)
    before = run.bits()
    with run.optimizer.averaged_weights():
        expected = [0.982690, -2.037436, 2.865905]
        np.testing.assert_allclose(run.variables[0].numpy()[0], expected, rtol=0, atol=3e-6)
    assert not changed(before, run.bits())


def test_weights_that_are_loaded_after_the_build_count():
    built, fresh = (Run("ScheduleFreeAdamW", draw(seed, [(5,)])) for seed in (0, 1))
    built.build().variables[0].assign(fresh.variables[0])
    assert not changed(*(run.train([draw(2, [(5,)])] * 2).bits() for run in (built, fresh)))


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "lazy": True, "use_ema": True}])
def test_a_second_fit_goes_on_as_if_the_first_had_not_ended(front_end, keras, options):
    unbroken, stopped = (compiled(front_end, keras, **options) for _ in range(2))
    seen = []

    def look(epoch, logs):
        with unbroken.optimizer.averaged_weights():
            averages = bits(unbroken.weights)
        seen.append((bits(unbroken.weights), averages))

    models.fit(unbroken, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=look)])
    # tf_keras does not tell an OptimizerV2 that `fit` ends.
    callbacks = [front_end.callbacks.SwapEMAWeights()] * (front_end is tf_optim.legacy)
    for training, averages in seen:
        assert bits(models.fit(stopped, callbacks=callbacks).weights) == averages != training
    with stopped.optimizer.averaged_weights(), unbroken.optimizer.averaged_weights():
        assert bits(stopped.weights) == bits(unbroken.weights)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_the_callback_validates_the_average_and_changes_no_step(front_end, keras, swap_on_epoch):
    plain, swapping = models.fit(compiled(front_end, keras), epochs=2), compiled(front_end, keras)
    callbacks = [front_end.callbacks.SwapEMAWeights(swap_on_epoch)]
    models.fit(swapping, epochs=2, callbacks=callbacks, validation_data=models.data())
    last = swapping.history.history["val_loss"][-1]
    plain.optimizer.finalize_variable_values(plain.trainable_variables)
    assert bits(swapping.weights) == bits(plain.weights)
    assert last == pytest.approx(plain.evaluate(*models.data(), batch_size=8, verbose=0), rel=1e-6)


def test_a_layer_that_is_frozen_between_fits_keeps_its_average(front_end, keras):
    model = models.fit(compiled(front_end, keras))
    before = bits(model.weights)
    model.get_layer("table").trainable = False
    model.optimizer.set_lr_scale("body", 0.0)
    model.compile(model.optimizer, "mse")
    assert changed(before, bits(models.fit(model).weights)) == [3, 4]


def test_weights_that_are_set_between_fits_count(front_end, keras):
    model = models.fit(compiled(front_end, keras))
    wanted = [weights + 1 for weights in model.get_weights()]
    model.set_weights(wanted)
    model.optimizer.learning_rate = 0.0
    for actual, expected in zip(models.fit(model).get_weights(), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_custom_loop_goes_on_from_the_training_point(lazy):
    options = {"learning_rate": 0.1, "lazy": lazy}
    runs = [Run("ScheduleFreeAdamW", table.weights(), mode="graph", **options) for _ in range(2)]
    for run in runs:
        run.train(table.batches(3))
    runs[0].optimizer.finalize_variable_values(runs[0].variables)
    assert changed(*(bits(run.variables) for run in runs)) == [0, 1, 2]
    results = (run.train(table.batches(2, seed=2)).variables for run in runs)
    for variables in zip(*results, table.weights().values(), strict=True):
        assert_same_update(*variables)


def test_a_run_resumes_in_a_new_process(tmp_path):
    paths, expected = [], []
    for front in FRONT_ENDS:
        model = models.fit(compiled(*packages(front)))
        paths.append(str(tmp_path / ("model.h5" if front == "legacy" else f"{front}.keras")))
        model.save(paths[-1])
        expected.append(b"".join(bits(models.fit(model).weights)).hex())
    code = """
        import sys
        from tests import models
        from tests.harness import FRONT_ENDS, bits
        from tests.step.scenarios import packages
        for front, path in zip(FRONT_ENDS, sys.argv[1:]):
            model = packages(front)[1].models.load_model(path)
            print(b"".join(bits(models.fit(model).weights)).hex())
    """
    assert not changed(run_python(code, *paths).split(), expected)


def test_it_can_serve_a_group_inside_a_loss_scaler(front_end, keras):
    def make():
        group = tf_optim.Group("body|table", optimizer=front_end.ScheduleFreeAdamW(0.05))
        return models.model(keras, front_end.LossScaleOptimizer(front_end.SGD(groups=[group])))

    assert bits(models.fit(models.fit(make())).weights) == bits(
        models.fit(make(), epochs=2).weights
    )


@needs_keras3
def test_with_a_beta_1_of_1_it_goes_on_from_keras():
    import keras

    batches = [draw(k, [(5, 3)]) for k in range(1, 7)]
    stock, ours = (Run("ScheduleFreeAdamW", draw(0, [(5, 3)])) for _ in range(2))
    for run in (stock, ours):
        run.optimizer = keras.optimizers.ScheduleFreeAdamW(0.1, beta_2=0.9)
    ours.optimizer = tf_optim.from_keras(ours.train(batches[:3]).optimizer, beta_1=1.0)
    ours.train(batches[3:])
    assert_same_update(*ours.variables, *stock.train(batches).variables, *draw(0, [(5, 3)]))


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_fit_with_any_other_optimizer_gets_no_callback(front_end, keras, is_ours):
    front_end.ScheduleFreeAdamW()
    seen = []

    class Look(keras.callbacks.Callback):
        def set_model(self, model):
            seen.extend(inspect.currentframe().f_back.f_locals["self"].callbacks)

    optimizer = front_end.SGD(use_ema=True) if is_ours else "sgd"
    models.fit(models.model(keras, optimizer, run_eagerly=True), count=8, callbacks=[Look()])
    assert {type(callback).__name__ for callback in seen} == {"Look", "History"}
