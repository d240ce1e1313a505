"""Training runs that give the same result on one device and under any strategy."""

import functools
import importlib

import tensorflow as tf

import tf_optim
from tests import harness
from tests import training as models
from tf_optim._base import front_ends

FRONT_ENDS = harness.FRONT_ENDS
BATCHES = 7  # three updates and a micro-step


def packages(name):
    keras = importlib.import_module("keras" if name == "keras3" else front_ends.legacy_package())
    return getattr(tf_optim, name), keras


def create(name, strategy=None, *, scaled=False, width=4, **options):
    front_end, keras = packages(name)
    with (strategy or tf.distribute.get_strategy()).scope():
        optimizer = front_end.AdamW(**models.EVERYTHING | options)
        if scaled:
            optimizer = front_end.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
        return models.make_model(keras, width), optimizer


def by_loop(name, strategy=None, **options):
    model, optimizer = create(name, strategy, **options)
    models.loop(model, optimizer, BATCHES, strategy)
    return models.snapshot(model, optimizer)


@functools.cache
def on_one_device(run, name):
    return run(name)


def by_fit(name, strategy=None, *, run_eagerly=False, **options):
    """With both callbacks, so the weights end as their average."""
    front_end, _ = packages(name)
    model, optimizer = create(name, strategy, **options)
    with (strategy or tf.distribute.get_strategy()).scope():
        model.compile(optimizer, "mse", run_eagerly=run_eagerly, jit_compile=False)
    callbacks = [front_end.callbacks.OptimizerLogger(), front_end.callbacks.SwapEMAWeights(True)]
    data = models.make_dataset(BATCHES).repeat()
    history = model.fit(
        data, epochs=2, steps_per_epoch=BATCHES, callbacks=callbacks, shuffle=False, verbose=0
    ).history
    del history["loss"]
    return models.snapshot(model, optimizer) | history
