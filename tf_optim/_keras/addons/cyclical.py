"""TensorFlow Addons' cyclical learning rates, without a Keras base class."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import tensorflow as tf

from tf_optim._base import checks, scalars
from tf_optim._config.arguments import Live


class CyclicalLearningRate:
    """A learning rate that rises and falls linearly, with an amplitude that `scale_fn` sets.

    After s updates:

        height = 1 - abs(s % (2 * step_size) - step_size) / step_size
        lr = initial + (maximal - initial) * height * scale_fn(cycle)

    Args:
        initial_learning_rate: The learning rate at the start and the end of each cycle.
        maximal_learning_rate: The learning rate in the middle of a cycle whose scale is 1.
        step_size: The updates in half a cycle.
        scale_fn: Maps a float32 tensor to the factor of the amplitude.
        scale_mode: "cycle" gives `scale_fn` the cycle's number, from 1. "iterations" gives it
            the number of updates done.
        name: The name scope of its ops.

    Examples:
        >>> schedule = tf_optim.addons.CyclicalLearningRate(0.0, 1.0, 10, lambda cycle: 1 / cycle)
        >>> [float(schedule(step)) for step in (0, 5, 10, 20, 30)]
        [0.0, 0.5, 1.0, 0.0, 0.5]

    References:
        - Smith 2015, Cyclical Learning Rates for Training Neural Networks. arXiv:1506.01186
    """

    _revive: ClassVar[Any]  # returns a function, from what Keras saved of it

    def __init__(
        self,
        initial_learning_rate: Live,
        maximal_learning_rate: Live,
        step_size: Live,
        scale_fn: Callable[[tf.Tensor], Any],
        scale_mode: str = "cycle",
        name: str = "CyclicalLearningRate",
    ) -> None:
        self.initial_learning_rate, self.maximal_learning_rate = (
            checks.hyperparameter("initial_learning_rate", initial_learning_rate, at_least=0),
            checks.hyperparameter("maximal_learning_rate", maximal_learning_rate, at_least=0),
        )
        self.step_size = checks.hyperparameter("step_size", step_size, above=0)
        if not callable(scale_fn):
            raise ValueError(f"`scale_fn` must be a function. Received: {scale_fn!r}")
        checks.choice("scale_mode", scale_mode, ("cycle", "iterations", "iteration"))
        self.scale_fn, self.scale_mode, self.name = scale_fn, scale_mode, name

    def __call__(self, step: Any) -> tf.Tensor:
        with tf.name_scope(self.name or type(self).__name__):
            low, high, half = (
                scalars.tensor(scalars.read(x))
                for x in (self.initial_learning_rate, self.maximal_learning_rate, self.step_size)
            )
            # float32 loses the phase beyond 2**24 steps.
            done = tf.cast(tf.convert_to_tensor(step), tf.float64)
            phase = done % (2 * half)
            cycle = 1 + tf.round((done - phase) / (2 * half))
            scale = self.scale_fn(
                tf.cast(cycle if self.scale_mode == "cycle" else done, tf.float32)
            )
            height = (1 - tf.abs(phase - half) / half) * tf.cast(scale, tf.float64)
            return tf.cast(low + (high - low) * height, tf.float32)

    def get_config(self) -> dict[str, Any]:
        shape = "initial_learning_rate", "maximal_learning_rate", "step_size"
        config: dict[str, Any] = {name: float(scalars.read(getattr(self, name))) for name in shape}
        if "scale_fn" in inspect.signature(type(self)).parameters:
            config["scale_fn"] = self.scale_fn
        return config | {"scale_mode": self.scale_mode, "name": self.name}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        if isinstance(config.get("scale_fn"), Mapping | str):
            config = {**config, "scale_fn": cls._revive(config["scale_fn"])}
        if config.get("scale_mode", "cycle") != "cycle":  # Addons saves, and so reads, any text
            config = {**config, "scale_mode": "iterations"}
        return cls(**config)


class TriangularCyclicalLearningRate(CyclicalLearningRate):
    """Cycles of one height: `CyclicalLearningRate` with a scale of 1.

    Args:
        initial_learning_rate: The learning rate at the start and the end of each cycle.
        maximal_learning_rate: The learning rate in the middle of each cycle.
        step_size: The updates in half a cycle.
        scale_mode: As for `CyclicalLearningRate`.
        name: The name scope of its ops.

    Examples:
        >>> schedule = tf_optim.addons.TriangularCyclicalLearningRate(0.0, 1.0, 10)
        >>> [round(float(schedule(step)), 2) for step in (10, 20, 30)]
        [1.0, 0.0, 1.0]

    References:
        - Smith 2015, Cyclical Learning Rates for Training Neural Networks. arXiv:1506.01186
    """

    def __init__(
        self,
        initial_learning_rate: Live,
        maximal_learning_rate: Live,
        step_size: Live,
        scale_mode: str = "cycle",
        name: str = "TriangularCyclicalLearningRate",
    ) -> None:
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, tf.ones_like, scale_mode, name)


class Triangular2CyclicalLearningRate(CyclicalLearningRate):
    """Each cycle is half as high as the last: the scale is `2**(1 - cycle)`.

    Args:
        initial_learning_rate: The learning rate at the start and the end of each cycle.
        maximal_learning_rate: The learning rate in the middle of the first cycle.
        step_size: The updates in half a cycle.
        scale_mode: As for `CyclicalLearningRate`.
        name: The name scope of its ops.

    Examples:
        >>> schedule = tf_optim.addons.Triangular2CyclicalLearningRate(0.0, 1.0, 10)
        >>> [round(float(schedule(step)), 2) for step in (10, 20, 30)]
        [1.0, 0.0, 0.5]

    References:
        - Smith 2015, Cyclical Learning Rates for Training Neural Networks. arXiv:1506.01186
    """

    def __init__(
        self,
        initial_learning_rate: Live,
        maximal_learning_rate: Live,
        step_size: Live,
        scale_mode: str = "cycle",
        name: str = "Triangular2CyclicalLearningRate",
    ) -> None:
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, self._halved, scale_mode, name)

    def _halved(self, count: tf.Tensor) -> tf.Tensor:
        return 2.0 ** (1 - count)


class ExponentialCyclicalLearningRate(CyclicalLearningRate):
    """Cycles that shrink with each update: after s updates the scale is `gamma**s`.

    Args:
        initial_learning_rate: The learning rate at the start and the end of each cycle.
        maximal_learning_rate: The peak, before it is scaled.
        step_size: The updates in half a cycle.
        scale_mode: As for `CyclicalLearningRate`.
        gamma: The factor per update.
        name: The name scope of its ops.

    Examples:
        >>> schedule = tf_optim.addons.ExponentialCyclicalLearningRate(0.0, 1.0, 10, gamma=0.99)
        >>> [round(float(schedule(step)), 2) for step in (10, 20, 30)]
        [0.9, 0.0, 0.74]

    References:
        - Smith 2015, Cyclical Learning Rates for Training Neural Networks. arXiv:1506.01186
    """

    def __init__(
        self,
        initial_learning_rate: Live,
        maximal_learning_rate: Live,
        step_size: Live,
        scale_mode: str = "iterations",
        gamma: Live = 1.0,
        name: str = "ExponentialCyclicalLearningRate",
    ) -> None:
        self.gamma = checks.hyperparameter("gamma", gamma, at_least=0)
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, self._decayed, scale_mode, name)

    def _decayed(self, count: tf.Tensor) -> tf.Tensor:
        return scalars.tensor(scalars.read(self.gamma)) ** tf.cast(count, tf.float64)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"gamma": float(scalars.read(self.gamma))}
