"""Takes a running `fit` to the batch of a backup.

Only `fit` can tell how its input goes from one epoch to the next. So it runs through the earlier
epochs, with a step that only reads, and with no callback but the one that waits.
"""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import keras

from tf_optim._base import compat


def callback_list_of(callback: Any) -> Any:
    """The list that is calling `callback`. Keras hands over only that list's `params`."""
    holders = gc.get_referrers(callback.params)
    holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
    for each in holders:
        is_list = issubclass(type(each), keras.callbacks.CallbackList)
        if is_list and each.params is callback.params and callback in each.callbacks:
            return each
    raise RuntimeError(f"Pass {type(callback).__name__} to `fit` itself, in a list of `callbacks`.")


class Skip:
    """Is the model's `train_function` until `has_arrived()`. Then it calls `resume`, and trains."""

    def __init__(
        self,
        callback: Any,
        everyone: Any,
        has_arrived: Callable[[], bool],
        resume: Callable[[], None],
    ) -> None:
        self._model, self._everyone, self._callbacks = callback.model, everyone, everyone.callbacks
        self._has_arrived, self._resume = has_arrived, resume
        self._train, self._history = self._model.train_function, self._model.history
        # An epoch that is a whole pass of known length need not be read, and only the next
        # epoch's iterator tells whether it was one. Until then, its executions are counted.
        self._steps, self._unread = callback.params.get("steps"), 0
        self._iterator: Any = None
        self._model.train_function, everyone.callbacks = self, [callback]

    def end(self) -> None:
        self._everyone.callbacks = self._callbacks
        if self._model.train_function is self:
            self._model.train_function = self._train

    def __call__(self, iterator: Any) -> dict[str, Any]:
        if self._model.history is not self._history:  # that `fit` was interrupted
            self.end()
            return self._train(iterator)
        if self._iterator is None:
            compat.build_for_training(self._model, iterator.element_spec)
        if iterator is not self._iterator:
            self._iterator, self._unread = iterator, 0
        elif self._unread * self._model.steps_per_execution >= (self._steps or 0):
            self._steps = None
        if self._has_arrived():
            self._catch_up()
            self.end()
            self._resume()
            return self._train(iterator)
        self._unread += 1
        if self._steps is None:
            self._catch_up()
        return {}

    def _catch_up(self) -> None:
        for _ in range(self._unread):
            self._unread -= 1
            if not list(itertools.islice(self._iterator, self._model.steps_per_execution)):
                raise StopIteration  # which ends the epoch
