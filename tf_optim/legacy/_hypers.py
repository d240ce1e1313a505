"""An OptimizerV2's hyperparameters, which callbacks change as float32 variables."""

import dataclasses
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_optim._base import checks, compat, replicas, scalars
from tf_optim._rules.custom import CustomRule
from tf_optim.legacy._keras import keras

LEARNING_RATE = "learning_rate"


class Hypers:
    """Comes before the shared optimizer and the stock base, whose methods it replaces."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def _adjustable(self) -> tuple[str, ...]:
        return () if self._rule is CustomRule else ("decay", *self._rule.adjustable)

    def _list_hypers(self) -> None:
        for name in self._adjustable:
            value = self._recipe.variables.get(name, self._recipe.get(name))
            compat.V2Fields(self).hypers[name] = value
        compat.V2Fields(self).initial_decay = self._recipe.get("decay")

    def _create_hypers(self) -> None:
        fields = compat.V2Fields(self)
        numbers = [
            n for n in (LEARNING_RATE, *self._adjustable) if checks.is_number(fields.hypers.get(n))
        ]
        if numbers or not fields.hypers_created:
            with compat.outside_traces(), self._variable_scope():
                for name in numbers:
                    variable = self._plain_variable(name, fields.hypers[name], tf.float32)
                    fields.hypers[name] = variable
                    if name != LEARNING_RATE:
                        self._recipe.variables[name] = variable
                super()._create_hypers()  # type: ignore[misc]

    def _is_setting(self, name: str) -> bool:
        """A subclass with an update of its own may have a hyperparameter of the same name."""
        if name in self._adjustable:
            return True
        return name in self._recipe.names() and not self._hooked

    def _get_setting(self, name: str) -> Any:
        if name in compat.V2Fields(self).hypers:
            return self._get_hyper(name)
        return super()._get_setting(name)  # type: ignore[misc]

    @tf.autograph.experimental.do_not_convert
    def _get_hyper(self, name: str, dtype: Any = None) -> Any:
        self._create_hypers()
        shown = self._engine.running.learning_rate
        if (
            name == LEARNING_RATE and shown is not None
        ):  # a hook gets its variable's, before `decay`
            value = shown * tf.cast(scalars.tensor(self._decay_divisor()), shown.dtype)
        elif dtype and self._is_setting(name) and scalars.is_schedule(self._recipe.get(name)):
            value = scalars.tensor(self._recipe.read(name))
        elif name in compat.V2Fields(self).hypers or name not in self._recipe.names():
            return super()._get_hyper(name, dtype)  # type: ignore[misc]
        else:
            value = self._recipe.get(name)
        return value if dtype is None else tf.cast(value, dtype)

    def _decay_divisor(self) -> Any:
        decay = self._recipe.read("decay")
        return 1.0 if scalars.is_zero(decay) else 1 + decay * scalars.read(self._update_counter())

    @tf.autograph.experimental.do_not_convert
    def _decayed_lr(self, var_dtype: Any) -> tf.Tensor:
        learning_rate = self._engine.running.learning_rate
        if learning_rate is None:
            iterations = tf.convert_to_tensor(self._update_counter())
            learning_rate = (
                self._recipe.evaluate(self._rate_source(), iterations) / self._decay_divisor()
            )
        return tf.cast(scalars.tensor(learning_rate), var_dtype)

    @tf.autograph.experimental.do_not_convert
    def _set_hyper(self, name: str, value: Any) -> None:
        if name == LEARNING_RATE:
            self._set_rate(self._checked_learning_rate(value))
        elif self._is_setting(name):
            self._set_setting(name, value)
        else:
            super()._set_hyper(name, value)  # type: ignore[misc]

    def _set_rate(self, learning_rate: Any) -> None:
        hypers = compat.V2Fields(self).hypers
        if isinstance(hypers.get(LEARNING_RATE), tf.Variable) and not callable(learning_rate):
            self._assign_hyper(hypers[LEARNING_RATE], learning_rate)
            return
        hypers[LEARNING_RATE] = learning_rate
        if self._recipe.initial_lr is None:
            self._recipe.initial_lr = learning_rate
        if self._engine.has_state:
            self._recipe.refresh_users()
            self._warn_if_traced(LEARNING_RATE)

    def _assign_hyper(self, variable: tf.Variable, value: Any) -> None:
        if tf.compat.v1.executing_eagerly_outside_functions():
            replicas.assign(
                variable, tf.cast(value, variable.dtype) if tf.is_tensor(value) else value
            )
        else:
            keras.backend.set_value(variable, value)

    def _set_setting(self, name: str, value: Any) -> None:
        recipe = self._recipe
        variable = recipe.variables.get(
            name, recipe.get(name) if name in self._adjustable else None
        )
        if not isinstance(variable, tf.Variable) or callable(value):
            held = recipe.variables.pop(name, None)
            try:
                super()._set_setting(name, value)  # type: ignore[misc]
            except Exception:
                recipe.variables |= {} if held is None else {name: held}
                raise
        elif name in recipe.variables and not checks.is_live(value):
            self._set_number(name, value)
            self._assign_hyper(variable, value)
        else:
            dataclasses.replace(recipe.holder(name), **{name: value})  # validates
            self._assign_hyper(variable, value)
        self._list_hypers()

    def _set_number(self, name: str, value: Any) -> None:
        """Keeps the exact number beside its variable, where that leaves the kernel as it is."""
        recipe = self._recipe
        changed = dataclasses.replace(recipe.holder(name), **{name: value})
        if recipe.holder(name) is recipe.options:
            recipe.options = changed
        elif changed.kernel((1,)).name == recipe.rule.kernel((1,)).name:
            recipe.rule = changed
        elif self._is_special(name) or not self._engine.built:
            recipe.set(name, value)

    def _is_special(self, name: str) -> bool:
        """Whether the kernel relies on this value, as SGD's does on a momentum of 0."""
        rule = self._recipe.rule
        other = dataclasses.replace(
            rule, **{name: self._recipe.get(name) * 0.5 + 1e-3 * (self._recipe.get(name) == 0)}
        )
        return other.kernel((1,)).name != rule.kernel((1,)).name

    def _check_hypers(self) -> None:
        """Acts on, or refuses, a value that was assigned straight to a special one's variable."""
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return
        for name in ("momentum", "learning_rate_power"):
            if name in self._recipe.variables and self._is_special(name):
                value = self._current(self._recipe.variables[name])
                if value != scalars.as_float32(self._recipe.get(name)):
                    self._recipe.set(name, value)

    def _hyper_checks(self) -> list[tf.Operation]:
        """A traced Ftrl that takes square roots cannot follow its power, as the stock one does."""
        name, recipe = "learning_rate_power", self._recipe
        if tf.executing_eagerly() or name not in recipe.variables or not self._is_special(name):
            return []
        message = f"`{name}` has changed since this step was traced. Trace it again."
        return [tf.debugging.Assert(scalars.equal(recipe.read(name), recipe.get(name)), [message])]
