"""Keras 3 jobs that give the same results on one device and on any number of workers."""

import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf

import tf_optim
from tests import training as models

SAMPLES = 17  # in batches of 8, the last leaves all replicas but one empty


def samples(count=SAMPLES, seed=0):
    random = np.random.default_rng(seed)
    x = {
        "ids": random.integers(0, 12, (count, 3)).astype("int32"),
        "reals": random.normal(size=(count, 2)).astype("float32"),
    }
    y = (x["ids"].sum(1) + (x["reals"][:, 0] > 0)) % 3
    return x, y, random.uniform(0.2, 2, count).astype("float32")


def with_fixed_weights(model):
    random = np.random.default_rng(0)
    for variable in model.trainable_weights:
        variable.assign(random.normal(0, 0.4, variable.shape))
    return model


def classifier(middle=None):
    """It has a sparse gradient, and both kinds of added loss."""
    inputs = {"ids": keras.Input((3,), dtype="int32", name="ids")}
    inputs["reals"] = keras.Input((2,), name="reals")
    rows = keras.layers.Flatten()(keras.layers.Embedding(12, 4, name="table")(inputs["ids"]))
    body = keras.layers.Dense(5, "tanh", kernel_regularizer="l2", name="body")
    hidden = body(keras.layers.Concatenate()([rows, inputs["reals"]]))
    hidden = middle(hidden) if middle else hidden
    head = keras.layers.Dense(3, "softmax", activity_regularizer="l2", name="head", dtype="float32")
    return with_fixed_weights(keras.Model(inputs, head(hidden)))


def compiled(strategy, make_optimizer, make_model=classifier, **options):
    with strategy.scope():
        model = make_model()
        options.setdefault("loss", "sparse_categorical_crossentropy")
        model.compile(make_optimizer(), jit_compile=False, **options)
    return model


def everything(**options):
    return lambda: tf_optim.keras3.AdamW(**models.EVERYTHING | options)


def results(model, history, **more):
    weights = {f"weights {k}": value for k, value in enumerate(model.get_weights())}
    return weights | {name: np.array(x) for name, x in (history.history | more).items()}


class BatchLosses(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(logs["loss"])


def on_arrays(strategy):
    model = compiled(strategy, everything(), weighted_metrics=["accuracy"])
    (x, y, weights), held_out, losses = samples(), samples(11, seed=1), BatchLosses()
    ours = tf_optim.keras3.callbacks
    callbacks = [ours.OptimizerLogger(), ours.SwapEMAWeights(), losses]
    history = model.fit(
        x, y, 8, 2, 0, callbacks, validation_data=held_out, sample_weight=weights, shuffle=False
    )
    scores = model.evaluate(x, y, 8, verbose=0)
    predicted = model.predict(x, 8, verbose=0)
    return results(model, history, scores=scores, predicted=predicted, batch_losses=losses.seen)


def on_a_dataset(strategy):
    """With a stock optimizer, and batches that never divide evenly."""

    def make_model():
        return classifier(keras.layers.BatchNormalization(synchronized=True))

    model = compiled(strategy, lambda: keras.optimizers.SGD(0.1, 0.5), make_model)
    tf.random.set_seed(0)  # which the order depends on too
    data = tf.data.Dataset.from_tensor_slices(samples(15)).shuffle(15, seed=0).batch(7)
    history = model.fit(data, epochs=2, shuffle=False, verbose=0)
    inputs = tf.data.Dataset.from_tensor_slices(samples(15)[0]).batch(7)
    return results(model, history, predicted=model.predict(inputs, verbose=0))


def on_a_generator(strategy):
    """No batch may be dropped. The input ends within an execution, and then between two."""
    model = compiled(strategy, lambda: tf_optim.keras3.SGD(0.1), steps_per_execution=2)
    for count in (3, 4):
        history = model.fit((samples(4, k) for k in range(count)), shuffle=False, verbose=0)
    assert model.optimizer.iterations == 7
    return results(model, history, predicted=model.predict(samples(12)[0], 4, verbose=0))


def on_few_samples(strategy):
    """The last batch leaves one of four replicas empty."""
    model = compiled(strategy, lambda: tf_optim.keras3.SGD(0.1))
    x, y, weights = samples(11)
    history = model.fit(x, y, 8, sample_weight=weights, shuffle=False, verbose=0)
    return results(model, history, predicted=model.predict(x, 8, verbose=0))


def on_one_sample(strategy):
    """The other replica is empty from the start, and the shapes are known only by reading."""
    model = compiled(strategy, lambda: tf_optim.keras3.SGD(0.1))
    x, y, _ = samples(1)
    spec = {"ids": tf.TensorSpec([None, None], "int32"), "reals": tf.TensorSpec([None, 2])}
    signature = spec, tf.TensorSpec([None], "int64")
    data = tf.data.Dataset.from_generator(lambda: [(x, y)], output_signature=signature)
    return results(model, model.fit(data, shuffle=False, verbose=0))


def with_other_reductions(strategy):
    """A masked mean, a sum and a weighted mean, whose divisors do not follow the batch's size."""

    def make_model():
        ids = keras.Input((3,), dtype="int32")
        rows = keras.layers.Embedding(12, 4, mask_zero=True)(ids)
        pooled = keras.layers.Flatten()(keras.layers.Embedding(12, 2)(ids))
        heads = [keras.layers.Dense(1)(x) for x in (rows, pooled, pooled)]
        return with_fixed_weights(keras.Model(ids, heads))

    reductions = "sum_over_batch_size", "sum", "mean_with_sample_weight"
    losses = [keras.losses.MeanSquaredError(reduction) for reduction in reductions]
    model = compiled(strategy, lambda: tf_optim.keras3.SGD(0.02), make_model, loss=losses)
    x, _, weights = samples()
    ids, y = x["ids"] % 3, x["reals"][:, :1]
    targets, weights = [np.sin(x["ids"])[..., None], y, -y], [weights[:, None], weights, weights]
    history = model.fit(ids, targets, 8, 2, 0, sample_weight=weights, shuffle=False)
    history.history = {"loss": history.history["loss"]}
    return results(model, history)


class WithMoreLogs(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {"constant": tf.constant(2.0)}


def with_one_more_log(strategy):
    def make_model():
        return with_fixed_weights(WithMoreLogs([keras.Input((2,)), keras.layers.Dense(1)]))

    model = compiled(
        strategy, lambda: tf_optim.keras3.SGD(0.1), make_model, loss="mse", metrics=["mae"]
    )
    x, _, y = samples(11)
    return results(model, model.fit(x["reals"], y, 7, 2, shuffle=False, verbose=0))


def on_files(strategy):
    """The rows of `predict` come in the dataset's order."""
    with strategy.scope():
        model = with_fixed_weights(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    with tempfile.TemporaryDirectory() as folder:
        paths = [pathlib.Path(folder, str(k)) for k in range(2)]
        for k, path in enumerate(paths):
            path.write_text("".join(f"{10 * k + row}\n" for row in range(5)))
        lines = tf.data.TextLineDataset(list(map(str, paths)))
        data = lines.map(lambda line: tf.strings.to_number(line)[None]).batch(4)
        return {"predictions": model.predict(data, verbose=0)}


class WithItsOwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.own_loss(data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {}


def with_its_own_step(strategy):
    """The model holds a Keras loss, which counts by each replica's share too."""

    def make_model():
        model = WithItsOwnStep([keras.Input((2,)), keras.layers.Dense(1)])
        model.own_loss = keras.losses.MeanSquaredError()
        return with_fixed_weights(model)

    model = compiled(strategy, lambda: tf_optim.keras3.SGD(0.1), make_model, loss=None)
    x, _, y = samples(11)
    history = model.fit(x["reals"], y, 7, shuffle=False, verbose=0)
    assert type(model.own_loss) is keras.losses.MeanSquaredError and "compute_loss" not in vars(
        model
    )
    return results(model, history)


def in_custom_loops(strategy):
    """Each way to read a distributed dataset gives all of it."""
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(7).batch(4))

    def total(batch):
        return strategy.reduce("SUM", strategy.run(tf.identity, (batch,)), 0)

    @tf.function
    def whole(dataset):
        found = tf.constant(0, tf.int64)
        for batch in dataset:
            found += total(batch)
        return found

    batches, traced = iter(data), tf.function(lambda batches: total(next(batches)))
    first, second = next(batches), traced(batches)
    looped = [tf.function(total)(batch) for batch in data]
    return {"totals": np.array([total(first), second, *looped, whole(data)])}


def in_float16(strategy, wrap=lambda optimizer: optimizer, **options):
    """One sample overflows, on the last replica. Without `wrap`, Keras adds its wrapper."""
    with models.mixed_float16(keras):
        model = compiled(strategy, lambda: wrap(tf_optim.keras3.SGD(0.1, **options)))
        x, y, weights = samples(25)
        weights = np.where(np.arange(25) == 7, 1e6, weights / 4)
        history = model.fit(x, y, 8, sample_weight=weights, shuffle=False, verbose=0)
    counts = {"scale": model.optimizer.dynamic_scale, "updates": model.optimizer.iterations}
    return results(model, history, **{name: count.numpy() for name, count in counts.items()})


def in_float16_with_our_wrapper(strategy):
    local = {"gradient_accumulation_steps": 3, "accumulate_locally": True}
    return in_float16(strategy, tf_optim.keras3.LossScaleOptimizer, **local)


def pruned_and_stopped(strategy):
    """The rate is too high for the held-out samples, so an early epoch is the best."""
    groups = [tf_optim.Group("body/kernel", gate_block=(2, 1))]
    model = compiled(strategy, lambda: tf_optim.keras3.Adam(0.1, groups=groups))
    callbacks = [
        tf_optim.keras3.sparsity.Pruning(0.4, begin=1, end=2, frequency=1),
        keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
    ]
    (x, y, _), held_out = samples(), samples(9, seed=1)
    history = model.fit(x, y, 8, 30, 0, callbacks, validation_data=held_out, shuffle=False)
    return results(model, history)
