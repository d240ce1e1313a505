"""A step whose update is a subclass's own, and what that reaches through `super()`."""

import abc
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_optim._backends import choice, python_rule
from tf_optim._backends.call import Call, Settings
from tf_optim._backends.portable.work import Work
from tf_optim._base import views
from tf_optim._config.arguments import Pairs
from tf_optim._step.bucket_step import BucketStep


class PythonStep(abc.ABC):
    """It serves one step on one replica. Each adapter calls its Keras's methods from a subclass."""

    def __init__(self, clips: bool) -> None:
        self.clips = clips  # whether `clip` takes the place of the step's own clipping
        self._works: dict[str, Work] = {}  # by the variable's key
        self._steps: dict[int, BucketStep] = {}  # by the bucket's number
        self._own_lrs: dict[int, tf.Tensor] = {}  # by their ids

    @abc.abstractmethod
    def clip(self, pairs: Pairs) -> Pairs: ...

    @abc.abstractmethod
    def decay(self, variables: list[Any]) -> None: ...

    @abc.abstractmethod
    def update(self, pairs: Pairs) -> None: ...

    def apply(self, made: Mapping[BucketStep, Call]) -> list[tf.Tensor]:
        self._steps = {step.bucket.counters.number: step for step in made}
        parts = [
            python_rule.Part(
                choice.batch_of(step.bucket),
                step.gradients,
                call,
                self.apply_rule if step.config.optimizer_index else None,
            )
            for step, call in made.items()
        ]
        return python_rule.apply(parts, self, self._works)

    def learning_rate_of(self, variable: Any) -> tf.Tensor:
        """With its group's settings, in the dtype of the variable's arithmetic."""
        work = self._works[views.key_of(variable)]
        return self.marked_as_own(work.value(work.call.settings.learning_rate))

    def marked_as_own(self, learning_rate: tf.Tensor) -> tf.Tensor:
        """If the subclass hands this very tensor back, the rule uses all of float64's digits."""
        self._own_lrs[id(learning_rate)] = learning_rate
        return learning_rate

    def is_own(self, learning_rate: Any) -> bool:
        return id(learning_rate) in self._own_lrs

    def local_copy(self, variable: Any) -> tf.Variable:
        return self._works[views.key_of(variable)].var_state.variable

    def apply_decay(self, variable: Any) -> None:
        python_rule.decay(self._works[views.key_of(variable)])

    def apply_rule(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        work = self._works[views.key_of(variable)]
        given = work.call.settings
        settings = Settings(
            step=given.step, learning_rate=given.learning_rate, streams=given.streams
        )
        self._steps[work.var_state.counters.number].apply_rule(
            work.var_state,
            gradient,
            work.call._replace(settings=settings),
            None if self.is_own(learning_rate) else learning_rate,
        )
