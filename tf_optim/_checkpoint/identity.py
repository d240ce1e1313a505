"""What is saved of a variable, so that it can be recognised after a load."""

import uuid
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import views

_SAMPLES = 64
_PROCESS = uuid.uuid4().hex
_CONSTANT = "="  # marks the fingerprint of zeros or ones, which many variables start with


class VariableId(NamedTuple):
    """A part that is None is unknown."""

    path: str | None
    shape: tuple[int, ...] | None
    fingerprint: str | None = None  # "<dtype>:<hash>" of a few evenly spread elements
    signs: str | None = None  # of those elements, which scaling and pruning do not flip
    key: str | None = None  # of the living variable; never saved

    @classmethod
    def of(cls, variable: Any) -> "VariableId":
        known = cls(views.path_of(variable), tuple(variable.shape), key=views.key_of(variable))
        sample = _sample(variable)
        if sample is None:
            return known
        signs = np.where(sample.real > 0, "+", np.where(sample.real < 0, "-", "0"))
        known = known._replace(fingerprint=_fingerprint(sample))
        return known._replace(signs="".join(signs)) if known.has_distinct_values else known

    @property
    def has_distinct_values(self) -> bool:
        return self.fingerprint is not None and _CONSTANT not in self.fingerprint

    def as_json(self) -> dict[str, Any]:
        shape = None if self.shape is None else list(self.shape)
        values = {"fingerprint": self.fingerprint, "signs": self.signs}
        return {"path": self.path, "shape": shape} | values

    @classmethod
    def from_json(cls, entry: Any) -> "VariableId":
        texts = [entry.get(name) for name in ("path", "fingerprint", "signs")]
        if not all(isinstance(text, str | None) for text in texts):
            raise TypeError(f"a path or fingerprint is not text: {entry!r:.200}")
        shape = None if entry["shape"] is None else tuple(map(int, entry["shape"]))
        return cls(texts[0], shape, *texts[1:])

    def for_pickling(self) -> "VariableId":
        """With a key that means nothing in another process."""
        return self._replace(key=self.key and _PROCESS + self.key)

    def unpickled(self) -> "VariableId":
        key = self.key or ""
        return self._replace(key=key.removeprefix(_PROCESS) if key.startswith(_PROCESS) else None)


def fingerprint_of(array: np.ndarray) -> str:
    """That of a variable which holds `array`."""
    return _fingerprint(array.ravel()[:: _stride(array.size)])


def _fingerprint(sample: np.ndarray) -> str:
    mark = _CONSTANT if np.all(sample == 0) or np.all(sample == 1) else ""
    return f"{sample.dtype.name}:{mark}{zlib.crc32(sample.tobytes()):08x}"


def _stride(size: int) -> int:
    return max(size // _SAMPLES, 1) | 1  # an odd one visits different columns of a table


def _sample(variable: Any) -> np.ndarray | None:
    """None if the variable has no value yet."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return None
    with tf.init_scope():
        try:
            values = views.stored_value(views.unwrap(variable))
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None
        size = values.shape.num_elements()
        with tf.device(values.device):
            flat = tf.raw_ops.Reshape(tensor=values, shape=[size])
            return tf.raw_ops.StridedSlice(
                input=flat, begin=[0], end=[size], strides=[_stride(size)]
            ).numpy()
