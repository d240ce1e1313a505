"""`Quantizer` and `quantize`."""

from typing import Any

import tensorflow as tf

from tf_optim._base import checks, replicas
from tf_optim._config.formats import QuantizeSpec, as_spec
from tf_optim._quantization.site import Site, key_of, with_gradient
from tf_optim._state import quantizer as state

FORWARD, BACKWARD = "forward", "backward"

# The call counters of stochastic specs that come without a Quantizer.
_counters: dict[tuple[QuantizeSpec, str, int], tf.Variable] = {}


def site_of(
    spec: QuantizeSpec, variable: Any, direction: str, seed: int, name: str, backend: str
) -> Site:
    label = name if direction == FORWARD else f"{name}_grad"
    return Site(spec, variable, key_of(seed, direction), label, backend)


class Quantizer(tf.Module):
    """A format with the state of one place of use: its range and its count of calls.

    Values and gradients each have their own state. Create a quantizer where you create variables,
    and save it with `tf.train.Checkpoint`. In a Keras model, use `tf_optim.layers.Quantize`.

    Args:
        qspec: The format.
        seed: Of the stochastic rounding. Quantizers with the same seed draw the same bits.
        name: Labels the rows of the log. Those of gradients get "_grad" appended.
        backend: "auto", "portable", or "native", which raises where "auto" would fall back.
    """

    def __init__(
        self, qspec: Any, *, seed: int = 0, name: str = "quantize", backend: str = "auto"
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise ValueError(f"`name` must be a string. Received: name={name!r}")
        self._spec, self._label = as_spec("qspec", qspec), name
        self._seed = checks.integer("seed", seed, at_least=0)
        self._backend = checks.choice("backend", backend, checks.BACKENDS)
        self._forward, self._backward = (_new_state(self._spec, d) for d in (FORWARD, BACKWARD))

    @property
    def name(self) -> str:
        return self._label

    @property
    def spec(self) -> QuantizeSpec:
        return self._spec

    @property
    def emax(self) -> tf.Tensor:
        """The top exponent that values have now."""
        return state.unpack(state.read(self._forward)).emax

    @property
    def gradient_emax(self) -> tf.Tensor:
        """The top exponent that gradients have now."""
        return state.unpack(state.read(self._backward)).emax

    def __call__(self, x: Any) -> tf.Tensor:
        """The same as `quantize(x, self)`."""
        return quantize(x, self)

    def _site(self, direction: str) -> Site:
        variable = self._forward if direction == FORWARD else self._backward
        return site_of(self._spec, variable, direction, self._seed, self._label, self._backend)


@tf.autograph.experimental.do_not_convert
def quantize(x: Any, qspec: Any, b_qspec: Any = None, name: str | None = None) -> tf.Tensor:
    """Rounds `x` to a simulated float format, and its gradient to another.

    The result has the dtype of `x`. Large values and infinities saturate, and NaN stays NaN. The
    gradient passes through everywhere, also where `x` saturates.

    Args:
        x: A tensor of floats, with at least as many fraction bits as the formats.
        qspec: A `Quantizer`, or a `QuantizeSpec` with `frequency=0`. Equal stochastic specs share
            one count of calls in a process, which no checkpoint holds.
        b_qspec: Likewise for the gradient. It is `qspec` by default.
        name: The name scope of the ops.
    """
    forward = _site("qspec", qspec, FORWARD)
    backward = _site("b_qspec", qspec if b_qspec is None else b_qspec, BACKWARD)
    with tf.name_scope(name or "quantize"):
        return with_gradient(tf.convert_to_tensor(x), forward.round, backward.round)


def _new_state(spec: QuantizeSpec, name: str) -> tf.Variable:
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(state.initial(spec), trainable=False, name=name, aggregation=aggregation)


def _site(argument: str, given: Any, direction: str) -> Site:
    if isinstance(given, Quantizer):
        return given._site(direction)
    spec = as_spec(argument, given)
    if spec.frequency:
        raise ValueError(
            f"`{argument}` adapts its range (frequency={spec.frequency}), which needs state. Pass "
            "a `tf_optim.Quantizer(spec)` that you create once, or a spec with `frequency=0`."
        )
    counter = _counter(spec, direction) if spec.stochastic else None
    return site_of(spec, counter, direction, 0, "", "auto")


def _counter(spec: QuantizeSpec, direction: str) -> tf.Variable:
    """Each replica has its own, so that none of them races with another."""
    replica, device = 0, None
    if state.replica_count() > 1:
        identifier = tf.distribute.get_replica_context().replica_id_in_sync_group
        replica, device = int(tf.get_static_value(identifier)), tf.constant(0).device

    def create() -> tf.Variable:
        with tf.device(device):
            return _new_state(spec, direction)

    if (spec, direction, replica) not in _counters:
        _counters[spec, direction, replica] = replicas.in_new_thread(create)
    return _counters[spec, direction, replica]
