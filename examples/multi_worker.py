"""Trains on several workers with `fit`, and resumes after a failure.

    python examples/multi_worker.py --checkpoints run      # starts two workers on this machine

On a real cluster, set TF_CONFIG on each machine and run the same command there, with a folder that
all of them can read. If a worker dies, stop the others and start them all again: they go on from
the latest backup to the weights that an unbroken run reaches.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

GLOBAL_BATCH, FEATURES = 64, 16


def train(args: argparse.Namespace) -> None:
    import numpy as np
    import tensorflow as tf

    import tf_optim

    strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()  # before any other TensorFlow
    is_chief, keras = strategy.extended.should_checkpoint, tf.keras
    keras.utils.set_random_seed(0)  # every worker shuffles alike, and takes its part of each batch
    with strategy.scope():
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((FEATURES,)), *layers])
        optimizer = tf_optim.AdamW(
            0.01,
            global_clipnorm=1.0,
            gradient_accumulation_steps=2,
            accumulate_locally=True,
            use_ema=True,
            ema_warmup=True,
        )
        model.compile(optimizer, "mse")

    x = np.random.default_rng(0).standard_normal((args.samples, FEATURES), np.float32)
    y = np.abs(x[:, :1]) + x[:, 1:2]
    best = os.path.join(args.checkpoints, "best.keras")
    callbacks = [
        tf_optim.distribute.BackupAndRestore(args.checkpoints, args.save_every),
        tf_optim.callbacks.SwapEMAWeights(swap_on_epoch=True),
        tf_optim.distribute.ModelCheckpoint(best, save_best_only=True),  # of the average
    ]
    history = model.fit(
        x,
        y,
        batch_size=GLOBAL_BATCH,
        epochs=args.epochs,
        validation_split=0.1,
        callbacks=callbacks,
        verbose=2 * is_chief,
    )
    if is_chief and history.epoch:
        updates, loss = optimizer.iterations.numpy(), history.history["val_loss"][-1]
        print(f"{updates} updates on {strategy.num_replicas_in_sync} replicas")
        print(f"held-out loss of the average {loss:.4f}; the best model is {best}")


def launch(count: int) -> int:
    """Runs this script once for each worker, and stops them all if one fails."""
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    workers = []
    try:
        for index in range(count):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            environment = os.environ | {"TF_CONFIG": json.dumps(config), "CUDA_VISIBLE_DEVICES": ""}
            workers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
        while True:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.2)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--checkpoints", required=True, help="the folder to save to and resume from"
    )
    parser.add_argument("--epochs", type=positive, default=5)
    parser.add_argument("--samples", type=positive, default=5000)
    parser.add_argument("--save-every", type=positive, default=50, help="batches")
    parser.add_argument("--workers", type=positive, default=2, help="to start, without TF_CONFIG")
    args = parser.parse_args()
    if "TF_CONFIG" not in os.environ:
        return launch(args.workers)
    train(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
