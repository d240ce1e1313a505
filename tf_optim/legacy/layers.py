"""Layers for low-precision training."""

from typing import Any

from tf_optim._base import compat
from tf_optim._keras import layers as _shared
from tf_optim.legacy._keras import keras
from tf_optim.legacy._keras import register as _register

__all__ = ["FakeQuantize", "Quantize", "fake_quantize"]


@_register
class Quantize(_shared.Quantize, keras.layers.Layer):
    __doc__ = _shared.Quantize.__doc__


@_register
class FakeQuantize(_shared.FakeQuantize, keras.layers.Wrapper):
    __doc__ = _shared.FakeQuantize.__doc__
    _keras = keras
    _no_autocast = {"experimental_autocast": False}

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self.layer.activity_regularizer is not None:
            compat.take_over_activity_loss(self, self.layer)


def fake_quantize(model: Any, quant_delay: int = 0) -> Any:
    return _shared.fake_quantize(FakeQuantize, model, quant_delay)


fake_quantize.__doc__ = _shared.fake_quantize.__doc__
