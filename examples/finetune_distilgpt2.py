"""Fine-tunes distilgpt2 on Python's language reference, and exports the averaged weights.

It first trains a head, the last block and the final norm. It then unfreezes the rest, and goes on
with the same optimizer. It uses layer-wise learning-rate decay, no weight decay on biases and
norms, global clipping and a moving average. The model is downloaded on first use.

    pip install 'keras-hub==0.32.*' 'keras<3.16' 'tokenizers<1' huggingface_hub safetensors
    python examples/finetune_distilgpt2.py --state-dtype int8 --export distilgpt2_export
    python examples/finetune_distilgpt2.py --stock --layer-decay 1

A run that is stopped and resumed prints the same digest of its weights as an unbroken one:

    python examples/finetune_distilgpt2.py --checkpoint run.weights.h5 --stop-at 20
    python examples/finetune_distilgpt2.py --checkpoint run.weights.h5

`--lora` trains only low-rank adapters of the attention's queries and values. Keras merges those
into their kernels in its own files, so only a `tf.train.Checkpoint` resumes exactly. A name that
does not end in `.weights.h5` is the prefix of one:

    python examples/finetune_distilgpt2.py --lora 4 --checkpoint lora --stop-at 20
    python examples/finetune_distilgpt2.py --lora 4 --checkpoint lora --export lora_export
"""

import argparse
import hashlib
import json
import pathlib
import resource
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tf_optim

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 4, 64
SETTINGS: dict[str, Any] = {
    "learning_rate": 1e-4,
    "weight_decay": 0.01,
    "global_clipnorm": 1.0,
    "use_ema": True,
    "ema_momentum": 0.9,
}


def make_optimizer(model: Any, args: argparse.Namespace) -> Any:
    if args.lora:
        return tf_optim.AdamW(**SETTINGS | {"learning_rate": 2e-3}, state_dtype=args.state_dtype)
    return tf_optim.AdamW(
        **SETTINGS,
        groups=tf_optim.layerwise_decay(model, args.layer_decay),
        exclude_from_weight_decay=tf_optim.norms_and_biases(model),
        state_dtype=args.state_dtype,
    )


def make_stock_optimizer() -> Any:
    optimizer = keras.optimizers.AdamW(**SETTINGS)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer


def make_batches(steps: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokens = np.array(tokenizer.encode("\n".join(topics.values())).ids, np.int32)
    starts = np.random.default_rng(0).integers(len(tokens) - LENGTH, size=steps * BATCH_SIZE)
    windows = tokens[starts[:, None] + np.arange(LENGTH + 1)]
    inputs = windows[:, :-1]
    return {"token_ids": inputs, "padding_mask": np.ones_like(inputs)}, windows[:, 1:]


class Recorder(keras.callbacks.Callback):
    """Keeps each step's time and loss."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # Keras logs the mean loss so far
        self._started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: dict[str, Any]) -> None:
        self.losses.append(float(logs["loss"]))
        self.seconds.append(time.perf_counter() - self._started)


def is_keras_file(path: pathlib.Path) -> bool:
    return path.name.endswith(".weights.h5")


def exists(path: pathlib.Path) -> bool:
    return (path if is_keras_file(path) else pathlib.Path(f"{path}.index")).exists()


def save(model: Any, path: pathlib.Path) -> None:
    if is_keras_file(path):
        model.save_weights(path)
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(path))


def load(model: Any, path: pathlib.Path) -> None:
    if is_keras_file(path):
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(path)).expect_partial()


class SaveAndExit(keras.callbacks.Callback):
    """Saves within `fit`, whose end would put the average in place of the training weights."""

    def __init__(self, path: pathlib.Path, step: int) -> None:
        super().__init__()
        self._path, self._step = path, step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if int(self.model.optimizer.iterations) == self._step:
            save(self.model, self._path)
            print(f"\nSaved step {self._step} to {self._path}")
            raise SystemExit


def unfreeze(model: Any, optimizer: Any, head_only: bool | None) -> None:
    """None leaves the layers as they are."""
    backbone = model.backbone
    base = backbone.token_embedding, backbone.position_embedding, *backbone.transformer_layers[:-1]
    for layer in base if head_only is not None else ():
        layer.trainable = not head_only
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, weighted_metrics=[])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30, help="of which a third train the head")
    parser.add_argument("--layer-decay", type=float, default=0.8, help="1 turns it off")
    parser.add_argument("--state-dtype", default="float32", choices=["float32", "bfloat16", "int8"])
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--stock", action="store_true", help="use Keras's AdamW")
    parser.add_argument("--export", type=pathlib.Path, help="a new folder for the SavedModel")
    parser.add_argument("--report", type=pathlib.Path, help="a file for times and losses, as JSON")
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a .weights.h5, or a prefix")
    parser.add_argument("--stop-at", type=int, help="save the checkpoint at this step, and exit")
    args = parser.parse_args()
    if args.stock and (args.checkpoint or args.lora):
        parser.error("--stock goes with neither --checkpoint nor --lora")
    if args.lora is not None and args.lora < 1:
        parser.error("--lora must be at least 1")
    if args.stop_at is not None and not (args.checkpoint and 0 < args.stop_at < args.steps):
        parser.error("--stop-at must be between 0 and --steps, and needs --checkpoint")
    if args.checkpoint and args.stop_at is None and not exists(args.checkpoint):
        parser.error(f"'{args.checkpoint}' does not exist")
    if args.stock and (args.layer_decay != 1 or args.state_dtype != "float32"):
        parser.error("Keras's AdamW needs --layer-decay 1 and float32 state")
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    if args.export and args.export.exists():
        parser.error(f"'{args.export}' exists already")
    return args


def main() -> None:
    args = parse_arguments()
    keras.utils.set_random_seed(0)  # of the adapters
    # Keras does not save the seeds of dropout, so a run that has any cannot resume exactly.
    backbone = keras_hub.models.GPT2Backbone.from_preset(f"hf://{MODEL}", dropout=0.0)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    stages: list[tuple[int, bool | None]] = [(args.steps // 3, True), (args.steps, False)]
    if args.lora:
        backbone.enable_lora(args.lora)
        stages = [(args.steps, None)]
    optimizer, done = make_optimizer(model, args), 0
    if args.checkpoint and exists(args.checkpoint):
        unfreeze(model, optimizer, head_only=stages[-1][1])
        load(model, args.checkpoint)
        done = int(optimizer.iterations)

    inputs, targets = make_batches(args.steps)
    recorder = Recorder()
    stop = [SaveAndExit(args.checkpoint, args.stop_at)] if args.stop_at else []
    for end, head_only in stages:
        if done < end:
            # Keras's optimizers take no new variables, so each stage needs its own.
            unfreeze(model, make_stock_optimizer() if args.stock else optimizer, head_only)
            rows, first = slice(done * BATCH_SIZE, end * BATCH_SIZE), len(recorder.seconds)
            x, callbacks = {name: value[rows] for name, value in inputs.items()}, [*stop, recorder]
            model.fit(x, targets[rows], batch_size=BATCH_SIZE, shuffle=False, callbacks=callbacks)
            done = end
    if not recorder.seconds:
        raise SystemExit(f"The checkpoint is at step {done}, so --steps must be more.")

    digest = hashlib.sha256()
    for weights in model.get_weights():
        digest.update(weights.tobytes())
    print(f"Digest of the weights: {digest.hexdigest()[:16]}")
    report = {
        "first_step_seconds": recorder.seconds[first],
        "step_seconds": statistics.median(recorder.seconds[first + 1 :] or recorder.seconds[-1:]),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }
    print(", ".join(f"{name}: {value:.2f}" for name, value in report.items()))
    if args.report:
        args.report.write_text(json.dumps(report | {"losses": recorder.losses}))
    if args.export:  # `fit` has ended with the average in the model
        signature = {name: tf.TensorSpec([None, None], tf.int32) for name in inputs}
        model.export(args.export, input_signature=[signature], verbose=False)
        print(f"Exported to {args.export}")


if __name__ == "__main__":
    main()
