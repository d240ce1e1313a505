"""One small model and its data, the same in every process and under either Keras."""

import contextlib

import numpy as np
import tensorflow as tf

BATCH = 8
# Clipping, accumulation and averaging, each strong enough to change the result.
EVERYTHING = {
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "global_clipnorm": 0.5,
    "gradient_accumulation_steps": 2,
    "use_ema": True,
    "ema_momentum": 0.7,
    "lr_map": {"head": 0.5},
    "backend": "native",
}


def make_model(keras, width=4):
    """The table's gradient is sparse, with repeated ids. `width=512` makes it large enough for
    low-precision state.
    """
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            keras.layers.Embedding(12, width, name="table"),
            keras.layers.Flatten(),
            keras.layers.Dense(5, activation="tanh", name="body"),
            keras.layers.Dense(1, name="head"),
        ]
    )
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.6 / width**0.5, w.shape) for w in model.weights])
    return model


def make_data(batches):
    ids = np.random.default_rng(1).integers(0, 12, (batches * BATCH, 3)).astype("int32")
    return ids, np.sin(ids).sum(1, keepdims=True).astype("float32")


def make_dataset(batches):
    dataset = tf.data.Dataset.from_tensor_slices(make_data(batches)).batch(BATCH)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.with_options(options)


def compiled(keras, optimizer, **kwargs):
    model = make_model(keras)
    model.compile(optimizer, "mse", **kwargs)
    return model


def fit(model, batches=4, **kwargs):
    ids, targets = make_data(batches)
    return model.fit(ids, targets, batch_size=BATCH, shuffle=False, verbose=0, **kwargs).history


def train_step(model, optimizer, ids, targets):
    """One replica's step in a custom loop, for a bare optimizer or any wrapper."""
    variables = model.trainable_variables
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.cast(model(ids), tf.float32) - targets)) / BATCH
        scaled = loss if hasattr(optimizer, "minimize") else optimizer.scale_loss(loss)
    if hasattr(optimizer, "minimize"):
        optimizer.minimize(loss, variables, tape=tape)
    else:
        optimizer.apply(tape.gradient(scaled, variables), variables)
    return loss


def loop(model, optimizer, batches, strategy=None, start=0, eager=False):
    strategy = strategy or tf.distribute.get_strategy()

    def step(batch):
        strategy.run(lambda *batch: train_step(model, optimizer, *batch), batch)

    step = step if eager else tf.function(step, autograph=False)
    for batch in strategy.experimental_distribute_dataset(make_dataset(batches).skip(start)):
        step(batch)


def inner(optimizer):
    return getattr(optimizer, "inner_optimizer", optimizer)


def snapshot(model, optimizer):
    """The weights, the decoded state and the number of updates. Shards are joined."""
    parts = {}
    for variable in model.trainable_variables:
        path = getattr(variable, "path", variable.name).removesuffix(":0").split("/part_")[0]
        label = "/".join(path.split("/")[-2:])
        for name, value in {"weights": variable, **inner(optimizer).read_state(variable)}.items():
            parts.setdefault(f"{label}/{name}", []).append(value.numpy())
    joined = {name: np.concatenate(values) for name, values in parts.items()}
    return joined | {"iterations": np.asarray(optimizer.iterations.numpy())}


def assert_same(actual, expected):
    np.testing.assert_equal(actual, expected)


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        error = 2e-5 * np.abs(value).max()
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=error, err_msg=name)


@contextlib.contextmanager
def mixed_float16(keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")
