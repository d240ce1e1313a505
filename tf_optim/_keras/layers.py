"""The quantizing layers, without a Keras base."""

import functools
import random
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, views
from tf_optim._config.formats import as_spec
from tf_optim._quantization import fake
from tf_optim._quantization.quantizer import BACKWARD, FORWARD, site_of
from tf_optim._quantization.site import with_gradient
from tf_optim._state import quantizer as state

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

_WEIGHTED = (
    *("Dense", "EinsumDense", "Conv1D", "Conv2D", "Conv3D"),
    *("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"),
    *("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"),
)
# The attributes in which those layers keep their kernels, in either Keras.
_KERNELS = ("kernel", "_kernel", "depthwise_kernel", "pointwise_kernel")
# An integer kernel computes these itself, so its output is rounded after them.
_FUSED_ACTIVATIONS = ("linear", "relu", "relu6")


class _Stateful(_Base):
    def _add_state(self, name: str, value: np.ndarray, **options: Any) -> Any:
        return self.add_weight(
            name=name,
            shape=value.shape,
            dtype=value.dtype.name,
            initializer=lambda shape, dtype=None: tf.constant(value),
            trainable=False,
            **options,
        )


@tf.autograph.experimental.do_not_convert
def _by_phase(training: Any, train: Callable[[], Any], infer: Callable[[], Any]) -> tf.Tensor:
    if tf.is_tensor(training):
        return tf.cond(tf.cast(training, tf.bool), train, infer)
    return train() if training else infer()


class Quantize(_Stateful):
    """Rounds its input to a simulated float format, and the gradient to another.

    Only training calls adapt the ranges and round at random. Other calls round to nearest in the
    stored range, and a graph of them holds only stock ops.

    Args:
        qspec: A `QuantizeSpec`, or the name of a format, such as "e4f3".
        b_qspec: Likewise for the gradient. It is `qspec` by default.
        seed: The seed of the stochastic rounding. By default it is drawn as `Dropout`'s is.
        backend: "auto", "portable", or "native", which raises where "auto" would fall back.
        **kwargs: As for any layer.

    Examples:
        >>> layer = tf_optim.layers.Quantize("e4f3", "e5f2")
        >>> layer(tf.constant([[0.3, 1.0]])).numpy().tolist()
        [[0.3125, 1.0]]
    """

    def __init__(
        self,
        qspec: Any,
        b_qspec: Any = None,
        *,
        seed: int | None = None,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.qspec = as_spec("qspec", qspec)
        self.b_qspec = self.qspec if b_qspec is None else as_spec("b_qspec", b_qspec)
        seed = random.getrandbits(31) if seed is None else seed
        self.seed = checks.integer("seed", seed, at_least=0)
        self.backend = checks.choice("backend", backend, checks.BACKENDS)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        self._forward = self._add_state(FORWARD, state.initial(self.qspec))
        self._backward = self._add_state(BACKWARD, state.initial(self.b_qspec))
        self.built = True

    @property
    def emax(self) -> tf.Tensor:
        """The top exponent that values have now."""
        return state.unpack(state.read(self._forward)).emax

    @property
    def gradient_emax(self) -> tf.Tensor:
        """The top exponent that gradients have now."""
        return state.unpack(state.read(self._backward)).emax

    def call(self, inputs: Any, training: Any = None) -> tf.Tensor:
        x = tf.convert_to_tensor(inputs)
        common = self.seed, getattr(self, "path", None) or self.name, self.backend
        forward = site_of(self.qspec, self._forward, FORWARD, *common)
        backward = site_of(self.b_qspec, self._backward, BACKWARD, *common)
        return _by_phase(
            training,
            lambda: with_gradient(x, forward.round, backward.round),
            lambda: with_gradient(x, forward.round_for_inference, backward.round_for_inference),
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        specs = {"qspec": dict(vars(self.qspec)), "b_qspec": dict(vars(self.b_qspec))}
        return super().get_config() | specs | {"seed": self.seed, "backend": self.backend}


class FakeQuantize(_Stateful):
    """Runs a Dense or convolution layer with its kernel and its output rounded to 8 bits.

    The kernel gets 255 levels between its extremes, and the stored weights stay as they are. The
    output gets 256 levels, after ReLU or ReLU6 but before any other activation. Its range is an EMA
    (decay 0.999) of the extremes in training, and the gradient is 0 outside it. Evaluation has no
    delay, but leaves the output exact until there has been a training pass.

    Args:
        layer: The layer to wrap.
        quant_delay: The number of the first training pass that is rounded, counting from 1.
        **kwargs: As for any layer.

    Examples:
        >>> layer = tf_optim.layers.FakeQuantize(keras.layers.Dense(64, "relu"))
        >>> len(np.unique(layer(x, training=True))) <= 256
        True

    References:
        - Jacob et al. 2017, Quantization and Training of Neural Networks for Efficient
          Integer-Arithmetic-Only Inference. arXiv:1712.05877
    """

    _keras: ClassVar[Any]
    _no_autocast: ClassVar[dict[str, bool]]  # how the front end's `add_weight` spells that

    def __init__(self, layer: Any, quant_delay: int = 0, **kwargs: Any) -> None:
        if not self._suits(layer):
            raise ValueError(f"FakeQuantize wraps one of {list(_WEIGHTED)}. Received: {layer!r}")
        if getattr(layer, "lora_rank", None) or getattr(layer, "quantization_mode", None):
            raise ValueError(f"Layer '{layer.name}' uses LoRA or is quantized already.")
        super().__init__(layer, **{"dtype": layer.dtype_policy} | kwargs)
        self.quant_delay = checks.integer("quant_delay", quant_delay, at_least=0)
        self.supports_masking = layer.supports_masking

    @classmethod
    def _suits(cls, layer: Any) -> bool:
        return isinstance(layer, tuple(getattr(cls._keras.layers, name) for name in _WEIGHTED))

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.input_spec = self.layer.input_spec
        self.passes = self._add_state("passes", np.zeros((), np.int64))
        self.output_range = self._add_state(
            "output_range", np.zeros(2, np.float32), **self._no_autocast
        )

    def call(self, inputs: Any, training: Any = None) -> tf.Tensor:
        return _by_phase(
            training, lambda: self._run(inputs, True), lambda: self._run(inputs, False)
        )

    def _run(self, inputs: Any, training: bool) -> tf.Tensor:
        passes, bounds = state.read(self.passes) + int(training), state.read(self.output_range)
        active = passes >= self.quant_delay if training else tf.constant(True)
        activation = self.layer.activation or _linear
        fused = getattr(activation, "__name__", None) in _FUSED_ACTIVATIONS
        y = type(self.layer).call(self._stand_in(active, activation if fused else _linear), inputs)
        if training:
            bounds = fake.track(bounds, y, passes)
            state.write(self.passes, passes)
            state.write(self.output_range, bounds)
        y = fake.to_levels(y, bounds, active & (passes > 0))
        return y if fused else activation(y)

    def _stand_in(self, active: tf.Tensor, activation: Any) -> Any:
        """A shallow copy of the layer with rounded kernels, since the layer may be shared."""
        attributes = dict(vars(self.layer), activation=activation)
        for name in _KERNELS:
            if views.is_variable(attributes.get(name)):
                attributes[name] = fake.weights(tf.convert_to_tensor(attributes[name]), active)
        stand_in = object.__new__(type(self.layer))
        vars(stand_in).update(attributes)
        return stand_in

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"quant_delay": self.quant_delay}


def _linear(x: tf.Tensor) -> tf.Tensor:
    return x


def fake_quantize(wrapper: type[FakeQuantize], model: Any, quant_delay: int) -> Any:
    """Returns a copy of `model` with each Dense and convolution layer in a `FakeQuantize`.

    The copy shares its weights with `model`. It warns of layers that it cannot reach into, such as
    attention. Batch normalisation is not folded.

    Args:
        model: A Sequential or Functional model.
        quant_delay: The number of the first training pass that is rounded, counting from 1.

    Examples:
        >>> rounded = tf_optim.layers.fake_quantize(model, quant_delay=100)
        >>> rounded.compile(tf_optim.Adam(), "mse")
    """
    keras = wrapper._keras
    wrapped: list[str] = []
    missed: list[str] = []

    def is_graph(layer: Any) -> bool:
        return isinstance(layer, keras.Sequential) or compat.is_functional(layer)

    @functools.cache  # nested models may share a layer
    def convert(layer: Any) -> Any:
        if is_graph(layer):
            return keras.models.clone_model(layer, clone_function=convert)
        if wrapper._suits(layer):
            wrapped.append(layer.name)
            return wrapper(layer, quant_delay, name=layer.name)
        if not isinstance(layer, wrapper) and any(map(wrapper._suits, compat.sublayers(layer))):
            missed.append(layer.name)
        return layer

    if not is_graph(model):
        raise ValueError(
            "`fake_quantize` takes a Sequential or Functional model. In any other, wrap each layer "
            f"with `FakeQuantize`. Received: {model!r}"
        )
    converted = convert(model)
    if not wrapped:
        raise ValueError(f"Model '{model.name}' has no Dense or convolution layer left to wrap.")
    if missed:
        warnings.warn(
            f"`fake_quantize` cannot reach inside the layers {missed}, so they stay exact.",
            stacklevel=3,
        )
    return converted
