"""One place where values are rounded: it counts its calls, adapts its range, and rounds."""

import dataclasses
import zlib
from typing import Any

import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.native import library
from tf_optim._base import compat
from tf_optim._config.formats import QuantizeSpec, check_container
from tf_optim._quantization import adaptation, portable
from tf_optim._state import quantizer as state
from tf_optim._state.quantizer import State

_FLOAT16_EMAX = 15


def key_of(seed: int, *place: Any) -> int:
    """The key of the random bits."""
    return zlib.crc32("/".join(map(str, (seed, *place))).encode())


@dataclasses.dataclass(frozen=True)
class Site:
    spec: QuantizeSpec
    variable: Any  # holds a `State`; None if the spec neither adapts nor is stochastic
    key: int
    name: str  # in the log
    backend: str = "auto"
    pooled: bool = True  # whether the replicas see different values

    @tf.autograph.experimental.do_not_convert
    def round(self, x: tf.Tensor) -> tf.Tensor:
        check_container("qspec", self.spec, x.dtype, "the tensor")
        if self.variable is None:
            return self._round_at(x, State(tf.constant(0, tf.int64), None))
        now = state.unpack(state.started(state.read(self.variable), self.spec))
        now = now._replace(calls=now.calls + 1)
        if self.spec.frequency:
            now = adaptation.measure_if_due(x, self.spec, now, self.name, self.pooled)
        state.write(self.variable, tf.stack(now))
        return self._round_at(x, now)

    def round_for_inference(self, x: tf.Tensor) -> tf.Tensor:
        """Rounds to nearest in the stored range, and changes nothing."""
        check_container("qspec", self.spec, x.dtype, "the tensor")
        # Any graph may end up in an export, and Keras 3 gives no sign that it will.
        backend = self.backend if tf.executing_eagerly() else "portable"
        nearest = dataclasses.replace(self.spec, stochastic=0)
        site = dataclasses.replace(self, spec=nearest, backend=backend)
        return site._round_at(x, state.unpack(state.read(self.variable)))

    def _round_at(self, x: tf.Tensor, now: State) -> tf.Tensor:
        spec, dtype = self.spec, x.dtype
        emax = now.emax if spec.frequency else tf.constant(spec.emax, tf.int64)
        if dtype == tf.float16:
            if spec.ebits == 8:
                raise ValueError("`qspec` has 8 exponent bits, which float16 cannot hold.")
            emax = tf.minimum(emax, _FLOAT16_EMAX)
        x = x if dtype == tf.bfloat16 else tf.cast(x, tf.float32)
        # XLA fuses the stock ops into one pass, with the same bits.
        if compat.in_xla() or choice.choose(self.backend, x.device, x.dtype).name == "portable":
            return tf.cast(portable.quantize(x, spec, emax, now.calls, self.key), dtype)
        fields = spec.ebits, spec.fbits, spec.denorm, bool(spec.stochastic), self.key
        # The choice was for this device. Left alone, an op goes to a GPU wherever its input is.
        with tf.device(x.device):
            y = library.load().ops.tf_optim_quantize(x, emax, now.calls, *fields)
        return tf.cast(y, dtype)


def with_gradient(x: tf.Tensor, forward: Any, backward: Any) -> tf.Tensor:
    """Returns `forward(x)`, whose gradient is `backward(dy)`."""

    # Rounding outside the decorated function keeps its variables and branches off the tape.
    @tf.custom_gradient
    def attach(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def gradient(dy: Any) -> tuple[tf.Tensor, None]:
            return backward(tf.stop_gradient(tf.convert_to_tensor(dy))), None

        return tf.identity(y), gradient

    return attach(x, forward(tf.stop_gradient(x)))
