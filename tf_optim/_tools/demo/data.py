"""Text as windows of bytes, each with the bytes that follow."""

import dataclasses
import pathlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_optim._tools.demo.model import CONTEXT

BATCH_SIZE = 16
_WINDOW = CONTEXT + 1
_HELD_OUT_PARTS = 10  # the last of this many parts is held out
_MAX_HELD_OUT_WINDOWS = 256  # bounds the cost of an evaluation
MIN_BYTES = _HELD_OUT_PARTS * _WINDOW

Batch = tuple[np.ndarray, np.ndarray]


def _windows(text: np.ndarray, starts: np.ndarray) -> Batch:
    windows = text[starts[:, None] + np.arange(_WINDOW)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text as bytes, split for training and evaluation.

    Args:
        name: What the text is.
        training: The bytes to train on.
        held_out: The bytes to evaluate on.
    """

    name: str
    training: np.ndarray
    held_out: np.ndarray

    def training_batches(self, steps: int, seed: int) -> tf.data.Dataset:
        def generate() -> Iterator[Batch]:
            random = np.random.default_rng(seed)
            for _ in range(steps):
                starts = random.integers(len(self.training) - CONTEXT, size=BATCH_SIZE)
                yield _windows(self.training, starts)

        spec = tf.TensorSpec([BATCH_SIZE, CONTEXT], tf.int32)
        return tf.data.Dataset.from_generator(generate, output_signature=(spec, spec))

    def held_out_batch(self) -> Batch:
        """Windows that are spread evenly over the held-out text, and do not overlap."""
        count = min(len(self.held_out) // _WINDOW, _MAX_HELD_OUT_WINDOWS)
        return _windows(self.held_out, np.arange(count) * (len(self.held_out) // count))


def load_corpus(path: pathlib.Path | None = None) -> Corpus:
    """Splits a file, or by default Python's language reference. Raises ValueError if it cannot.

    Args:
        path: A text file.
    """
    text = np.frombuffer(_python_reference() if path is None else _read(path), np.uint8)
    cut = len(text) - len(text) // _HELD_OUT_PARTS
    return Corpus(str(path or "Python's language reference"), text[:cut], text[cut:])


def _read(path: pathlib.Path) -> bytes:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the text file '{path}': {error.strerror}.") from None
    if len(text) < MIN_BYTES:
        problem = f"is too short ({len(text)} bytes)" if text else "is empty"
        raise ValueError(f"The text file '{path}' {problem}. It needs at least {MIN_BYTES} bytes.")
    return text


def _python_reference() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("This Python lacks pydoc_data, the default text. Use --text.") from None
    # The topics quote each other at length, which would leak held-out text into training.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(paragraphs).encode()
