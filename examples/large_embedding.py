"""Trains two large tables with row-wise Adagrad and the dense layers with AdamW, in one optimizer.

A step touches only the rows that its batch lists, and a table's state is one number for each row.

The data is synthetic. Each item and each user has a hidden score. A sample is a user and a bag of
items, with the sum of their scores as its target. A few ids are common and most are rare.

    python examples/large_embedding.py
    python examples/large_embedding.py --rows 10000 --steps 20   # a quick look
"""

import argparse
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import tf_optim

BATCH_SIZE = 512
IDS = {"items": 8, "users": 1}  # in a sample


def samples(count: int, rows: int, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Ids, of which n has a chance of about 1 / n, and their targets."""
    random, hidden = np.random.default_rng(seed), np.random.default_rng(0)
    ids = {name: (rows ** random.random((count, k))).astype(np.int32) for name, k in IDS.items()}
    scores = [hidden.standard_normal(rows, np.float32)[own] for own in ids.values()]
    return ids, np.concatenate(scores, 1).sum(1, keepdims=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each table")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument(
        "--state-dtype", choices=["float32", "bfloat16", "int8"], default="int8", help="of AdamW"
    )
    args = parser.parse_args(argv)
    if min(args.rows - 1, args.width, args.steps) < 1:
        parser.error("--rows must be at least 2, and --width and --steps at least 1")

    keras = tf.keras
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input((k,), dtype="int32", name=name) for name, k in IDS.items()}
    tables = {
        name: keras.layers.Embedding(args.rows, args.width, name=f"table_of_{name}") for name in IDS
    }
    pooled = [keras.layers.GlobalAveragePooling1D()(tables[name](inputs[name])) for name in IDS]
    hidden = keras.layers.Dense(128, "relu", name="hidden")(keras.layers.Concatenate()(pooled))
    model = keras.Model(inputs, keras.layers.Dense(1, name="head")(hidden))
    for_tables = tf_optim.Adagrad(0.1, initial_accumulator_value=0.0, rowwise=True, lazy=True)
    optimizer = tf_optim.AdamW(
        learning_rate=0.01,
        global_clipnorm=1.0,
        state_dtype=args.state_dtype,
        groups=[tf_optim.Group(list(tables.values()), optimizer=for_tables, name="tables")],
    )
    model.compile(optimizer=optimizer, loss="mse")

    ids, targets = samples(args.steps * BATCH_SIZE, args.rows, seed=1)
    held_out = samples(8 * BATCH_SIZE, args.rows, seed=2)
    first_items = tables["items"].embeddings.numpy()
    before = model.evaluate(*held_out, batch_size=BATCH_SIZE, verbose=0)
    model.fit(ids, targets, batch_size=BATCH_SIZE, verbose=2)
    after = model.evaluate(*held_out, batch_size=BATCH_SIZE, verbose=0)

    optimizer.summary()
    listed = len(np.unique(ids["items"]))
    changed = (tables["items"].embeddings.numpy() != first_items).any(1).sum()
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
    print(f"Items: {args.rows:,} in the table, {listed:,} listed, {changed:,} changed")


if __name__ == "__main__":
    main()
