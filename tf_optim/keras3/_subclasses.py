"""Keras 3's extension points: the methods that a subclass overrides, and those that it calls."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import compat, scalars, views
from tf_optim._config.arguments import Pairs
from tf_optim._keras.stepping import read_only
from tf_optim._keras.update_step import SubclassStep, UpdateStepOptimizer
from tf_optim._step.python_step import PythonStep


class _Keras3Step(SubclassStep):
    def update(self, pairs: Pairs) -> None:
        grads, variables = zip(*pairs, strict=True)
        learning_rate = self.marked_as_own(
            read_only(tf.identity(views.unwrap(self._optimizer.learning_rate)))
        )
        self._optimizer._backend_update_step(list(grads), self._sources(variables), learning_rate)


class Subclassing(UpdateStepOptimizer, keras.optimizers.Optimizer):
    def _take_step(self, grads: Sequence[Any], variables: Sequence[Any], divisor: float) -> None:
        self._step(*self._transformed(self._summed(grads, variables), variables, divisor))

    def _make_python_step(self) -> PythonStep:
        return _Keras3Step(self)

    # State

    def _stock_variables(self) -> Sequence[Any]:
        return compat.Keras3Fields(self).own_variables

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        return self._add_slot(reference_variable, name, *args, **kwargs)

    # The step

    def _through_subclass(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Calls `_backend_apply_gradients` with what Keras gives it."""
        pairs = [pair for pair in zip(grads, variables, strict=True) if pair[0] is not None]
        if not pairs:
            raise ValueError("No gradients provided for any variable.")
        missing = [[v for g, v in zip(grads, variables, strict=True) if g is None]]
        self._bind(missing=missing)._backend_apply_gradients(*map(list, zip(*pairs, strict=True)))
        if missing:  # it did without `super()`, and Keras would do this next
            with compat.updating_own_copy():
                for _, variable in pairs:
                    if variable.constraint is not None:
                        variable.assign(variable.constraint(variable))
            views.local(self._update_counter()).assign_add(1)

    def _backend_apply_gradients(self, grads: Sequence[Any], trainable_variables: Any) -> None:
        """The whole step, from unscaled gradients."""
        missing = self._arguments.missing.pop() if self._arguments.missing else []
        variables = [*trainable_variables, *missing]
        self._maybe_build(variables)
        self._take_step([*grads, *[None] * len(missing)], variables, 1.0)

    def _backend_update_step(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        step, factor = self._arguments.python_step, None
        if step is None:
            return super()._backend_update_step(grads, trainable_variables, learning_rate)
        if not step.is_own(learning_rate):
            given, own = (
                scalars.tensor(scalars.read(x)) for x in (learning_rate, self.learning_rate)
            )
            factor = tf.math.divide_no_nan(given, own)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            scaled = step.learning_rate_of(variable)
            if factor is not None:
                scaled = scaled * tf.cast(factor, scaled.dtype)
            self._showing(scaled).update_step(gradient, step.local_copy(variable), scaled)
        return None

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Applies the rule to one variable. Clipping and decay have come before, as in Keras."""
        self._apply_rule(gradient, variable, learning_rate, decays=False)
