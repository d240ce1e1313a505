"""Layers for low-precision training."""

from typing import Any

import keras

from tf_optim._keras import layers as _shared
from tf_optim.keras3._optimizer import register as _register

__all__ = ["FakeQuantize", "Quantize", "fake_quantize"]


@_register
class Quantize(_shared.Quantize, keras.layers.Layer):
    __doc__ = _shared.Quantize.__doc__


@_register
class FakeQuantize(_shared.FakeQuantize, keras.layers.Wrapper):
    __doc__ = _shared.FakeQuantize.__doc__
    _keras = keras
    _no_autocast = {"autocast": False}

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self.layer.activity_regularizer is not None:
            self.activity_regularizer = self.layer.activity_regularizer


def fake_quantize(model: Any, quant_delay: int = 0) -> Any:
    return _shared.fake_quantize(FakeQuantize, model, quant_delay)


fake_quantize.__doc__ = _shared.fake_quantize.__doc__
