"""The warm-up schedule of Hugging Face and BERT, without a Keras base class."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import tensorflow as tf

from tf_optim._base import scalars
from tf_optim._config.schedule_checks import check_amount, check_step


class WarmUp:
    """A learning rate that rises from 0, and then follows another schedule from that one's start.

    After s updates:

        lr = initial_learning_rate * (s / warmup_steps)**power      # while s < warmup_steps
        lr = decay_schedule_fn(s - warmup_steps)                    # from then on

    It is the schedule of Hugging Face and BERT. For a linear warm-up, any optimizer's
    `warmup_steps` is simpler.

    Args:
        initial_learning_rate: The learning rate that the warm-up reaches.
        decay_schedule_fn: The schedule after the warm-up.
        warmup_steps: The length of the warm-up.
        power: The exponent above. 1 is linear.
        name: The name scope of its ops.

    Examples:
        >>> decay = tf_optim.schedules.PolynomialDecay(1.0, 100, end_learning_rate=0.0)
        >>> schedule = tf_optim.schedules.WarmUp(1.0, decay, warmup_steps=10)
        >>> [float(schedule(step)) for step in (5, 10, 60)]
        [0.5, 1.0, 0.5]
    """

    _stock: ClassVar[Any]  # Keras's module of schedules

    def __init__(
        self,
        initial_learning_rate: float,
        decay_schedule_fn: Any,
        warmup_steps: int,
        power: float = 1.0,
        name: str | None = None,
    ) -> None:
        if not scalars.is_schedule(decay_schedule_fn):
            raise ValueError(f"`decay_schedule_fn` must be a schedule. Got: {decay_schedule_fn!r}")
        self.initial_learning_rate = check_amount("initial_learning_rate", initial_learning_rate)
        self.warmup_steps = check_step("warmup_steps", warmup_steps)
        self.power = check_amount("power", power)
        self.decay_schedule_fn, self.name = decay_schedule_fn, name

    def __call__(self, step: Any) -> tf.Tensor:
        with tf.name_scope(self.name or "WarmUp"):
            step = tf.convert_to_tensor(step)
            done = tf.cast(step, tf.float32) / max(self.warmup_steps, 1)
            later = self.decay_schedule_fn(tf.maximum(step - self.warmup_steps, 0))
            rising = self.initial_learning_rate * done**self.power
            return tf.where(step < self.warmup_steps, rising, tf.cast(later, tf.float32))

    def get_config(self) -> dict[str, Any]:
        names = "initial_learning_rate", "warmup_steps", "power", "name"
        decay = self._stock.serialize(self.decay_schedule_fn)
        return {name: getattr(self, name) for name in names} | {"decay_schedule_fn": decay}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        decay = config["decay_schedule_fn"]
        decay = cls._stock.deserialize(decay) if isinstance(decay, Mapping) else decay
        return cls(**{**config, "decay_schedule_fn": decay})
