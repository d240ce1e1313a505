"""Keras 3's extension points: the methods that a subclass overrides, and those that it calls."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import compat, replicas, scalars, views
from tf_optim._config.arguments import Pairs
from tf_optim._keras import optimizer
from tf_optim._step.python_step import PythonStep


class _Keras3Step(PythonStep):
    def __init__(self, owner: "Subclassing") -> None:
        super().__init__(not {"_clip_gradients", "_clip_by_norm"}.isdisjoint(owner._overrides))
        self._optimizer = owner._bind(python_step=self)

    def _sources(self, variables: Iterable[Any]) -> list[Any]:
        return [each.source for each in self._optimizer._get_state().known(variables)]

    def clip(self, pairs: Pairs) -> Pairs:
        grads, variables = zip(*pairs, strict=True)
        return list(zip(self._optimizer._clip_gradients(list(grads)), variables, strict=True))

    def decay(self, variables: list[Any]) -> None:
        self._optimizer._apply_weight_decay(self._sources(variables))

    def update(self, pairs: Pairs) -> None:
        grads, variables = zip(*pairs, strict=True)
        learning_rate = self.marked_as_own(tf.convert_to_tensor(self._optimizer.learning_rate))
        self._optimizer._backend_update_step(list(grads), self._sources(variables), learning_rate)


def _run_once(build: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `build` assumes that it is given all the variables, and once."""

    @functools.wraps(build)
    def once(self: "Subclassing", *args: Any, **named: Any) -> None:
        if self._subclass_state.is_building:  # through `super()`
            return build(self, *args, **named)
        variables = list(args[0] if args else named.pop(next(iter(named))))
        with self._lock:
            new = self._get_state().unknown(variables)
            if self._is_built and new:
                raise ValueError(
                    f"Variable '{views.path_of(new[0])}' is new, but {type(self).__name__} has a "
                    "`build` of its own, which cannot be extended to it. Build the optimizer with "
                    "all the variables first, also those that are frozen now."
                )
            if self._is_built:
                return None
            saved = self._saved_groups
            if saved and len(saved.known) > len(variables) and not self._has_waited:
                return self._store(_has_waited=True)  # `load_model` leaves out frozen variables
            with self._subclass_state.building(), replicas.scope_of(self):
                build(self, variables, *args[1:], **named)
                self._build_base(variables)  # if the subclass left that out
            self._get_state()  # which takes in the subclass's variables
        return None

    return once


class Subclassing(optimizer.Optimizer, keras.optimizers.Optimizer):
    _has_waited = False  # for a longer list of variables than its first `build` was given

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in cls._overrides:
            cls.build = _run_once(cls.build)

    def _build_base(self, variables: list[Any]) -> None:
        raise NotImplementedError

    def _take_step(self, grads: Sequence[Any], variables: Sequence[Any], divisor: float) -> None:
        self._step(*self._transformed(self._summed(grads, variables), variables, divisor))

    def _make_python_step(self) -> PythonStep:
        return _Keras3Step(self)

    # State

    def _stock_variables(self) -> Sequence[Any]:
        return compat.Keras3Fields(self).own_variables

    def add_variable(self, *args: Any, **kwargs: Any) -> Any:
        with compat.outside_traces(), replicas.scope_of(self):
            return super().add_variable(*args, **kwargs)

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        with compat.outside_traces(), replicas.scope_of(self):
            variable = super().add_variable_from_reference(
                reference_variable, name, *args, **kwargs
            )
        self._subclass_state.add(reference_variable, name or "var", variable)
        self._get_state()
        return variable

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

    def _use_weight_decay(self, variable: Any) -> bool:
        var_state = self._restore.state.find(variable)  # a subclass asks as it arrives
        return not (
            var_state and scalars.is_zero(var_state.spec.config.settings.get("weight_decay"))
        )

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        step = self._arguments.python_step
        if step is None:
            return super()._apply_weight_decay(variables)
        for variable in variables:
            step.apply_decay(variable)
        return None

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
            self._bind(learning_rate=scaled).update_step(
                gradient, step.local_copy(variable), scaled
            )
        return None

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Applies the rule to one variable. Clipping and decay have come before, as in Keras."""
        self._apply_rule(gradient, variable, learning_rate, decays=False)
