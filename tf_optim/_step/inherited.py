"""What a subclass's methods reach through `super()`, while the hooks backend calls them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_optim._backends import hooks
from tf_optim._backends.call import Call, Settings
from tf_optim._backends.portable.work import Work
from tf_optim._base import views
from tf_optim._step.turn import Turn


class Running(threading.local):
    """The step that this thread is in. Each replica has a thread."""

    def __init__(self) -> None:
        self._works: dict[str, Work] = {}
        self._turns: dict[int, Turn] = {}  # by the number of the bucket's ledger
        self._own_rates: dict[int, tf.Tensor] = {}  # those that `rate_of` returned, by their ids
        self.rate: tf.Tensor | None = None  # of the variable whose hook is being called

    @contextlib.contextmanager
    def during(self, made: Mapping[Turn, Call]) -> Iterator[dict[str, Work]]:
        self._turns = {turn.bucket.ledger.number: turn for turn in made}
        try:
            yield self._works
        finally:
            Running.__init__(self)

    def has(self, variable: Any) -> bool:
        return views.key_of(variable) in self._works

    def rate_of(self, variable: Any) -> tf.Tensor:
        """A variable's rate with its group's settings, as a subclass is given it."""
        work = self._works[views.key_of(variable)]
        return self.same_rate(work.value(work.call.settings.rate))

    def same_rate(self, rate: tf.Tensor) -> tf.Tensor:
        """Marks a tensor as the unchanged rate, for which the rule uses all of float64's digits."""
        self._own_rates[id(rate)] = rate
        return rate

    def is_same_rate(self, rate: Any) -> bool:
        return id(rate) in self._own_rates

    def own_copy(self, variable: Any) -> tf.Variable:
        return self._works[views.key_of(variable)].member.variable

    @contextlib.contextmanager
    def showing(self, rate: tf.Tensor | None) -> Iterator[None]:
        """Makes the optimizer's own accessors give this rate."""
        before, self.rate = self.rate, rate
        try:
            yield
        finally:
            self.rate = before

    def decay(self, variable: Any) -> None:
        hooks.decay(self._works[views.key_of(variable)])

    def apply_rule(self, gradient: Any, variable: Any, rate: Any = None) -> None:
        work = self._works[views.key_of(variable)]
        given = work.call.settings
        settings = Settings(step=given.step, rate=given.rate, streams=given.streams)
        turn = self._turns[work.member.ledger.number]
        rate = None if self.is_same_rate(rate) else rate
        turn.apply_rule(work.member, gradient, work.call._replace(settings=settings), rate)
