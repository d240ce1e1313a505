"""Lets an optimizer act when `fit` starts and ends, where Keras itself would not call it.

A schedule-free rule must take its gradients at other weights than those that `fit` ends with. An
OptimizerV2 is not told that `fit` has ended, and may have skipped steps to warn of. So the first
such optimizer wraps two methods of `keras.Model`. For a model with any other optimizer they do
nothing more than before.
"""

import functools
import inspect
from typing import Any

import tensorflow as tf

from tf_optim._step import averaging, schedule_free
from tf_optim._step.engine import Engine


def _optimizer(model: Any) -> Any:
    outer = getattr(model, "optimizer", None)
    optimizer = getattr(outer, "inner_optimizer", outer)
    is_ours = isinstance(getattr(optimizer, "__dict__", {}).get("_engine"), Engine)
    return optimizer if is_ours and tf.executing_eagerly() else None


def _lagging_optimizer(model: Any) -> Any:
    optimizer = _optimizer(model)
    recipes = () if optimizer is None else optimizer._engine.resolver.recipes
    return optimizer if any(schedule_free.is_lagging(recipe.rule) for recipe in recipes) else None


def _resume(optimizer: Any, model: Any) -> None:
    """A variable that is frozen now keeps its average."""
    engine = optimizer._engine
    if not model.built:
        return
    variables = model.trainable_variables
    if engine.archive.held and variables:
        optimizer._maybe_build(variables)
    if engine.built:
        averaging.resume(engine, list(filter(None, map(engine.settled().find, variables))))


@functools.cache
def install(keras: Any) -> None:
    fit, train_on_batch = keras.Model.fit, keras.Model.train_on_batch
    position = list(inspect.signature(fit).parameters).index("callbacks") - 1

    class Parking(keras.callbacks.Callback):
        def __init__(self, optimizer: Any) -> None:
            super().__init__()
            self._optimizer = optimizer

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            _resume(self._optimizer, self.model)

        def on_train_end(self, logs: Any = None) -> None:
            self._optimizer.finalize_variable_values(self.model.trainable_variables)

    @functools.wraps(fit)
    def fit_and_warn(model: Any, *args: Any, **kwargs: Any) -> Any:
        history, optimizer = fit_and_park(model, *args, **kwargs), _optimizer(model)
        if optimizer is not None and optimizer._front_end == "legacy":
            optimizer._warn_of_skips(model.optimizer)
        return history

    def fit_and_park(model: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = _lagging_optimizer(model)
        if optimizer is None:
            return fit(model, *args, **kwargs)
        is_positional = len(args) > position
        given = args[position] if is_positional else kwargs.get("callbacks")
        if isinstance(given, keras.callbacks.CallbackList):
            _resume(optimizer, model)
            history = fit(model, *args, **kwargs)
            optimizer.finalize_variable_values(model.trainable_variables)
            return history
        # It comes first, so that weights which another callback restores are the ones that stay.
        callbacks = [Parking(optimizer), *tf.nest.flatten(given or [])]
        if is_positional:
            return fit(model, *args[:position], callbacks, *args[position + 1 :], **kwargs)
        return fit(model, *args, **kwargs | {"callbacks": callbacks})

    @functools.wraps(train_on_batch)
    def resume_and_train(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (optimizer := _lagging_optimizer(model)) is not None:
            _resume(optimizer, model)
        return train_on_batch(model, *args, **kwargs)

    keras.Model.fit, keras.Model.train_on_batch = fit_and_warn, resume_and_train
