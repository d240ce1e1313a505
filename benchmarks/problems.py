"""Models with their data, which the benchmarks of training share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim import demo

Batch = tuple[np.ndarray, np.ndarray]
CLASSES = 10


class Problem(NamedTuple):
    build: Callable[[int], Any]  # a model from a seed. Its output layer is named "head"
    draw: Callable[[int, int], list[Batch]]  # so many training batches, from a seed
    held_out: Batch
    loss: Any = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def batches(self, steps: int, seed: int) -> tf.data.Dataset:
        parts = zip(*self.draw(steps, seed), strict=True)
        return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, parts)))


def _endless(build: Any, sample: Callable[[Any, int], Batch], batch_size: int) -> Problem:
    def draw(steps: int, seed: int) -> list[Batch]:
        random = np.random.default_rng([1, seed])
        return [sample(random, batch_size) for _ in range(steps)]

    return Problem(build, draw, sample(np.random.default_rng(2), 4096))


def mlp() -> Problem:
    """Three layers of 192, at batch 256, on 32 correlated columns that a random network labels."""
    fixed = np.random.default_rng(0)
    mixing = fixed.normal(size=(32, 32)) * np.geomspace(1, 0.1, 32)[:, None] / 2
    teacher = [fixed.normal(size=s) / s[0] ** 0.5 for s in ((32, 64), (64, 64), (64, CLASSES))]

    def sample(random: Any, count: int) -> Batch:
        causes = random.normal(size=(count, 32))
        logits = 6 * np.tanh(2 * np.tanh(causes @ teacher[0]) @ teacher[1]) @ teacher[2]
        labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
        return (causes @ mixing).astype("float32"), labels.astype("int32")

    def build(seed: int) -> Any:
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(192, "relu") for _ in range(3)]
        return keras.Sequential(
            [keras.Input((32,)), *hidden, keras.layers.Dense(CLASSES, name="head")]
        )

    return _endless(build, sample, 256)


def cnn(batch_norm_policy: str | None = None) -> Problem:
    """Three convolutions with batch norm, at batch 32. A 6 x 6 pattern hides in a noisy image."""
    patterns = np.random.default_rng(0).choice([-1.0, 1.0], (CLASSES, 3, 3, 3))
    patterns = patterns.repeat(2, 1).repeat(2, 2)

    def sample(random: Any, count: int) -> Batch:
        images, labels = (
            random.normal(0, 1.5, (count, 16, 16, 3)),
            random.integers(CLASSES, size=count),
        )
        for image, label, (y, x) in zip(
            images, labels, random.integers(11, size=(count, 2)), strict=True
        ):
            image[y : y + 6, x : x + 6] += patterns[label]
        return images.astype("float32"), labels.astype("int32")

    def build(seed: int) -> Any:
        keras.utils.set_random_seed(seed)
        layers = [keras.Input((16, 16, 3))]
        for filters, strides in ((16, 1), (32, 2), (64, 2)):
            layers.append(keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False))
            layers += [
                keras.layers.BatchNormalization(momentum=0.9, dtype=batch_norm_policy),
                keras.layers.ReLU(),
            ]
        head = keras.layers.Dense(CLASSES, name="head")
        return keras.Sequential([*layers, keras.layers.GlobalMaxPooling2D(), head])

    return _endless(build, sample, 32)


def transformer() -> Problem:
    """The model of `tf-optim train`, on the bytes of Python's language reference."""
    corpus = demo.load_corpus()

    def draw(steps: int, seed: int) -> list[Batch]:
        return list(corpus.training_batches(steps, seed).as_numpy_iterator())

    return Problem(demo.build_model, draw, corpus.held_out_batch())


def distilgpt2() -> Problem:
    """The pretrained model, on 2 x 64 tokens of that reference."""
    import keras_hub
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name, corpus = "distilbert/distilgpt2", demo.load_corpus()
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))

    def windows(text: np.ndarray, random: Any, count: int) -> Batch:
        tokens = np.array(tokenizer.encode(text.tobytes().decode(errors="ignore")).ids, "int32")
        chosen = tokens[random.integers(len(tokens) - 64, size=(count, 1)) + np.arange(65)]
        return chosen[:, :-1], chosen[:, 1:]

    def draw(steps: int, seed: int) -> list[Batch]:
        parts = windows(corpus.training, np.random.default_rng(seed), 2 * steps)
        return list(zip(*(np.split(part, steps) for part in parts), strict=True))

    def build(seed: int) -> Any:
        backbone = keras_hub.models.GPT2Backbone.from_preset(f"hf://{name}", dropout=0.0)
        ids = keras.Input((64,), dtype="int32")
        hidden = backbone({"token_ids": ids, "padding_mask": keras.ops.ones_like(ids)})
        return keras.Model(ids, backbone.token_embedding(hidden, reverse=True))

    return Problem(build, draw, windows(corpus.held_out, np.random.default_rng(0), 16))


SMALL = {"mlp": mlp, "cnn": cnn, "transformer": transformer}
