"""Runs a job and its twin, and compares their weights after each action."""

import contextlib
import os
import tempfile
import traceback
import warnings

import numpy as np
import tensorflow as tf

import tf_optim
from tests.conftest import keras_of
from tests.harness import assert_close, class_of, draw
from tests.jobs.generator import LAYERS, WRAPPERS, shrink
from tf_optim._backends.native import library

LEARNING_RATE = 0.02
IDS = np.random.default_rng(0).integers(0, 6, (8, 2)).astype("int32")
TARGETS = np.sin(IDS).astype("float32")


def make_model(keras, traits, twin):
    """Two nested models between a table and a head."""

    def named(name):
        return None if "unnamed" in traits else name

    def block(name):
        inputs = keras.Input((2, 3))
        dense = keras.layers.Dense(
            3, "tanh", name="dense" if "like-named" in traits else named(name)
        )
        return keras.Model(inputs, dense(inputs), name=named(f"{name}_block"))

    ids = keras.Input((2,), dtype="int32")
    penalty = "l2" if twin == "stock" else None  # which makes the gradient dense
    rows = keras.layers.Embedding(6, 3, embeddings_regularizer=penalty, name=named("table"))(ids)
    first, second = block("first"), block("second")
    hidden = second(first(rows))
    hidden = first(hidden) if "tied" in traits else hidden
    head = keras.layers.Dense(1, name=named("head"))
    model = keras.Model(ids, keras.layers.Flatten()(head(hidden)))
    model.set_weights(draw(0, [w.shape for w in model.weights], 0.5))
    if "equal" in traits:
        second.set_weights(first.get_weights())
    return model


class Run:
    """`variant` is None for the job itself, and otherwise its twin."""

    def __init__(self, job, variant, strategy, folder):
        self.job, self.variant, self.folder = job, variant, folder
        self.strategy = strategy if variant == "two replicas" else tf.distribute.get_strategy()
        self.keras, self.frozen, self.trained = keras_of(job.front), set(), set()
        self.scales = {}
        self.start()

    def start(self):
        with self.strategy.scope():
            self.use(make_model(self.keras, self.job.traits, self.job.twin))
            self.compile(self.new_optimizer())

    def use(self, model):
        self.model, self.functions = model, {}
        self.layers = dict(zip(LAYERS, (x for x in model.layers if x.weights), strict=True))
        for name, layer in self.layers.items():
            layer.trainable = name not in self.frozen

    def compile(self, optimizer):
        with self.strategy.scope():
            self.model.compile(optimizer, "mse", jit_compile=False)
        self.optimizer = optimizer
        self.inner = getattr(optimizer, "inner_optimizer", optimizer)

    def new_optimizer(self):
        job, options = self.job, {"learning_rate": LEARNING_RATE} | self.job.options
        if self.variant == "stock":
            module = self.keras.optimizers
            return getattr(module.legacy if job.front == "legacy" else module, job.rule)(**options)
        optimizer = class_of(job.front, job.rule)(
            groups=[tf_optim.Group(self.layers[name], **own) for name, own in job.groups],
            backend="portable" if self.variant == "portable" else "native",
            **options,
        )
        if job.wrapper is None:
            return optimizer
        return class_of(job.front, job.wrapper)(optimizer, **WRAPPERS[job.wrapper])

    @property
    def averages(self):
        job = self.job
        is_wrapped = str(job.wrapper).startswith("addons")
        return is_wrapped or "use_ema" in job.options or job.rule == "ScheduleFreeAdamW"

    def act(self, kind, layer, file, seed):
        """Returns the weights that a user would see."""
        if kind in ("eager", "sparse", "not finite", "traced", "compiled"):
            self.step(kind, seed)
        elif kind in ("fit", "fit and swap", "interrupt"):
            self.fit(swaps=kind != "fit" and self.averages, stops=kind == "interrupt")
        elif kind in ("freeze", "unfreeze"):
            self.frozen = self.frozen | {layer} if kind == "freeze" else self.frozen - {layer}
            self.frozen -= {layer} if len(self.frozen) == len(LAYERS) else set()
            self.use(self.model)
            self.compile(self.optimizer)
        elif kind == "set weights":
            own = self.layers[layer]
            own.set_weights(draw(seed, [w.shape for w in own.weights], 0.5))
        elif kind == "scale":
            self.scales[layer] = (0.0, 0.5, None)[seed % 3]
            self.optimizer.set_lr_scale(self.layers[layer], self.scales[layer])
        elif kind in ("reset", "reset layer"):
            self.optimizer.reset_state(None if kind == "reset" else self.layers[layer])
        elif kind == "reload" and self.variant not in ("unbroken", "stock"):
            self.reload(
                file, os.path.join(self.folder, f"{self.variant}{len(os.listdir(self.folder))}")
            )
        elif kind == "flush":
            self.build()
            try:
                self.optimizer.flush()
            except RuntimeError as error:
                assert "has ended with the average" in str(error)
        elif kind == "swap" and self.averages:
            self.build()
            with self.optimizer.averaged_weights():
                return self.weights()
        return self.weights()

    def weights(self):
        return [w for layer in self.layers.values() for w in layer.get_weights()]

    def build(self):
        """After a load, `flush` and the average need the variables."""
        variables = [
            w for name in LAYERS if name in self.trained for w in self.layers[name].weights
        ]
        if variables:
            with self.strategy.scope():
                self.optimizer.build(variables)

    def step(self, kind, seed):
        variables = self.model.trainable_variables
        self.trained |= set(LAYERS) - self.frozen
        share = self.strategy.num_replicas_in_sync
        grads = [tf.constant(g / share) for g in draw(seed, [v.shape for v in variables])]
        if kind == "sparse" and "table" not in self.frozen:
            grads[0] = tf.IndexedSlices(grads[0][:3], tf.constant([seed % 6, 1, 1]), [6, 3])
            if self.variant == "stock":  # which would square repeated ids apart, or skip rows
                grads[0] = tf.convert_to_tensor(grads[0])
        if kind == "not finite":
            grads[-1] *= np.inf

        def apply(grads):
            own = [g if isinstance(g, tf.Tensor) else _copied(g) for g in grads]
            own = [tf.identity(g) if isinstance(g, tf.Tensor) else g for g in own]
            self.optimizer.apply_gradients(zip(own, variables, strict=True))

        def function(grads):
            self.strategy.run(tf.autograph.experimental.do_not_convert(apply), (grads,))

        if kind == "compiled" and not library.load().has_xla:
            kind = "traced"
        if kind in ("traced", "compiled"):
            if self.variant == "stock" and self.job.front == "keras3" and not self.optimizer.built:
                self.optimizer.build(variables)
            traced = tf.function(function, autograph=False, jit_compile=kind == "compiled")
            function = self.functions.setdefault(kind, traced)
        function(grads)

    def fit(self, swaps, stops):
        class Interrupt(self.keras.callbacks.Callback):
            def on_test_batch_begin(self, batch, logs=None):
                raise KeyboardInterrupt

        self.trained |= set(LAYERS) - self.frozen
        callbacks = [class_of(self.job.front, "callbacks.SwapEMAWeights")()] if swaps else []
        more = {"validation_data": (IDS, TARGETS)} if stops else {}
        callbacks += [Interrupt()] * stops
        with contextlib.suppress(KeyboardInterrupt):
            self.model.fit(IDS, TARGETS, 4, verbose=0, shuffle=False, callbacks=callbacks, **more)

    def reload(self, file, path):
        """Goes on with a new model and a new optimizer."""
        path += "" if file in ("tf", "checkpoint") else f".{file}"
        if file in ("keras", "h5"):
            self.model.save(path)
            with self.strategy.scope():
                self.use(self.keras.models.load_model(path))
            self.compile(self.model.optimizer)
        elif file == "checkpoint":
            tf.train.Checkpoint(model=self.model, optimizer=self.optimizer).write(path)
            self.start()
            tf.train.Checkpoint(model=self.model, optimizer=self.optimizer).read(
                path
            ).expect_partial()
        else:
            self.model.save_weights(path)
            self.start()
            status = self.model.load_weights(path)
            if status is not None:
                status.expect_partial()
            if "like-named" in self.job.traits:  # a file cannot name the one of two that has state
                self.build()
        traits = set(self.job.traits)
        is_renumbered = file not in ("keras", "h5") and "unnamed" in traits
        if is_renumbered or traits >= {"equal", "like-named"}:  # as a warning asks
            for name in self.scales.keys() - self.trained:
                self.optimizer.set_lr_scale(self.layers[name], self.scales[name])


def _copied(rows):
    return tf.IndexedSlices(
        tf.identity(rows.values), tf.identity(rows.indices), tf.constant([6, 3])
    )


def check(job, strategy):
    """A resumed run has the bits of an unbroken one. Other twins differ by rounding."""
    tolerance = 0 if job.twin == "unbroken" else 1e-4  # of the weights, and near 0 of one update
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run, twin = (Run(job, variant, strategy, folder) for variant in (None, job.twin))
        for number, action in enumerate(job.actions):
            pairs = zip(run.act(*action), twin.act(*action), strict=True)
            for k, (own, other) in enumerate(pairs):
                label = f"weight {k} after action {number}, {action[0]}"
                assert_close(own, other, tolerance, tolerance * LEARNING_RATE, label)


def failure_of(job, strategy):
    """None if the job passes. Otherwise a report on the smallest job that fails as it does."""

    def error_of(job):
        try:
            check(job, strategy)
        except Exception as error:
            return error
        return None

    first = error_of(job)
    if first is None:
        return None
    smallest = shrink(job, lambda smaller: type(error_of(smaller)) is type(first))
    return (
        f"{smallest}\n{''.join(traceback.format_exception(error_of(smallest) or first, limit=-3))}"
    )
