"""What a subclass's methods reach through `super()`, while the hooks backend calls them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_optim._backends import python_rule
from tf_optim._backends.call import Call, Settings
from tf_optim._backends.portable.work import Work
from tf_optim._base import views
from tf_optim._step.bucket_step import BucketStep


class Running(threading.local):
    """The step that this thread is in. Each replica has a thread."""

    def __init__(self) -> None:
        self._works: dict[str, Work] = {}
        self._turns: dict[int, BucketStep] = {}  # by the number of the bucket's ledger
        self._own_rates: dict[int, tf.Tensor] = {}  # those that `rate_of` returned, by their ids
        self.learning_rate: tf.Tensor | None = None  # of the variable whose hook is being called

    @contextlib.contextmanager
    def during(self, made: Mapping[BucketStep, Call]) -> Iterator[dict[str, Work]]:
        self._turns = {bucket_step.bucket.counters.number: bucket_step for bucket_step in made}
        try:
            yield self._works
        finally:
            Running.__init__(self)

    def has(self, variable: Any) -> bool:
        return views.key_of(variable) in self._works

    def rate_of(self, variable: Any) -> tf.Tensor:
        """A variable's rate with its group's settings, as a subclass is given it."""
        work = self._works[views.key_of(variable)]
        return self.same_rate(work.value(work.call.settings.learning_rate))

    def same_rate(self, learning_rate: tf.Tensor) -> tf.Tensor:
        """Marks a tensor as the unchanged rate, for which the rule uses all of float64's digits."""
        self._own_rates[id(learning_rate)] = learning_rate
        return learning_rate

    def is_same_rate(self, learning_rate: Any) -> bool:
        return id(learning_rate) in self._own_rates

    def own_copy(self, variable: Any) -> tf.Variable:
        return self._works[views.key_of(variable)].var_state.variable

    @contextlib.contextmanager
    def showing(self, learning_rate: tf.Tensor | None) -> Iterator[None]:
        """Makes the optimizer's own accessors give this rate."""
        before, self.learning_rate = self.learning_rate, learning_rate
        try:
            yield
        finally:
            self.learning_rate = before

    def decay(self, variable: Any) -> None:
        python_rule.decay(self._works[views.key_of(variable)])

    def apply_rule(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        work = self._works[views.key_of(variable)]
        given = work.call.settings
        settings = Settings(
            step=given.step, learning_rate=given.learning_rate, streams=given.streams
        )
        bucket_step = self._turns[work.var_state.counters.number]
        learning_rate = None if self.is_same_rate(learning_rate) else learning_rate
        bucket_step.apply_rule(
            work.var_state, gradient, work.call._replace(settings=settings), learning_rate
        )
