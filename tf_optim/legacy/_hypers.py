"""An OptimizerV2's hyperparameters, which callbacks change as float32 variables."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, compat, replicas, scalars
from tf_optim._config.optimizer import OptimizerConfig
from tf_optim._keras.stepping import read_only
from tf_optim._rules.custom import CustomRule
from tf_optim._state.state import LEARNING_RATE
from tf_optim.legacy._keras import OptimizerV2, keras
from tf_optim.legacy._tf_keras import TfKerasOptimizer


class Hypers(TfKerasOptimizer, OptimizerV2):
    def __setattr__(self, name: str, value: Any) -> None:
        if self._may_be_own(name) and name in self._adjustable:
            object.__setattr__(self, name, value)  # the stock base would set the hyperparameter
        elif name in compat.V2Fields(self).hypers_so_far():
            self._set_hyper(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def _adjustable(self) -> tuple[str, ...]:
        if self._rule is CustomRule or not isinstance(self._config_owner(), OptimizerV2):
            return ()
        return ("decay", *self._rule.adjustable)

    def _list_hypers(self) -> None:
        fields = compat.V2Fields(self)
        for name in self._adjustable:
            fields.hypers[name] = self._hyper_variables.get(name, self._config.get(name))
        fields.initial_decay = self._config.get("decay")

    def _create_hypers(self) -> None:
        fields, names = compat.V2Fields(self), (LEARNING_RATE, *self._adjustable)
        numbers = [name for name in names if checks.is_number(fields.hypers.get(name))]
        if not numbers and fields.hypers_created:
            return
        count = len(fields.own_variables)
        with compat.outside_traces(), replicas.scope_of(self):
            for name in numbers:
                fields.hypers[name] = self._plain_variable(name, fields.hypers[name], tf.float32)
                if name != LEARNING_RATE:
                    self._hyper_variables[name] = fields.hypers[name]
            super()._create_hypers()
        del fields.own_variables[count:]  # `add_weight` has listed a subclass's, which are no state

    def _is_setting(self, name: str) -> bool:
        """A subclass with an update of its own may have a hyperparameter of the same name."""
        is_own = self._python_methods or self._may_be_own(name)
        return name in self._adjustable or (name in self._config.names() and not is_own)

    def _get_setting(self, name: str) -> Any:
        if name in compat.V2Fields(self).hypers:
            return self._get_hyper(name)
        return super()._get_setting(name)

    @tf.autograph.experimental.do_not_convert
    def _get_hyper(self, name: str, dtype: Any = None) -> Any:
        self._create_hypers()
        own = self._arguments.learning_rate
        if name == LEARNING_RATE and own is not None:
            # A subclass gets its variable's, before `decay`.
            value = read_only(own * tf.cast(scalars.tensor(self._decay_divisor()), own.dtype))
        elif dtype and self._is_setting(name) and scalars.is_schedule(self._config.get(name)):
            value = self._read_setting(name)
        elif name in compat.V2Fields(self).hypers or name not in self._config.names():
            return super()._get_hyper(name, dtype)
        else:
            value = self._config.get(name)
        return value if dtype is None else tf.cast(value, dtype)

    def _decay_divisor(self) -> Any:
        decay = self._read_setting("decay")
        return 1.0 if scalars.is_zero(decay) else 1 + decay * scalars.read(self._update_counter())

    @tf.autograph.experimental.do_not_convert
    def _decayed_lr(self, var_dtype: Any) -> tf.Tensor:
        value = self._arguments.learning_rate
        if value is None:
            value = scalars.read(self._evaluate(self._lr_source())) / self._decay_divisor()
        return tf.cast(value, var_dtype)

    @tf.autograph.experimental.do_not_convert
    def _set_hyper(self, name: str, value: Any) -> None:
        if name == LEARNING_RATE:
            self._set_learning_rate(self._checked_learning_rate(value))
        elif self._is_setting(name):
            self._set_setting(name, value)
        else:
            super()._set_hyper(name, value)

    def _set_learning_rate(self, value: Any) -> None:
        hypers = compat.V2Fields(self).hypers
        if isinstance(hypers.get(LEARNING_RATE), tf.Variable) and not callable(value):
            return self._assign_hyper(hypers[LEARNING_RATE], value)
        hypers[LEARNING_RATE], config = value, self._config
        if config.initial_lr is None:
            config = dataclasses.replace(config, initial_lr=value)
        self._reconfigure(config)
        return self._warn_if_traced(LEARNING_RATE)

    def _assign_hyper(self, variable: tf.Variable, value: Any) -> None:
        if tf.compat.v1.executing_eagerly_outside_functions():
            replicas.assign(
                variable, tf.cast(value, variable.dtype) if tf.is_tensor(value) else value
            )
        else:
            keras.backend.set_value(variable, value)

    def _set_setting(self, name: str, value: Any) -> None:
        held = self._hyper_variables.get(name)
        variable = self._config.get(name) if held is None and name in self._adjustable else held
        if not isinstance(variable, tf.Variable) or callable(value):
            super()._set_setting(name, value)
            self._hyper_variables.pop(name, None)
        else:
            changed = self._config.with_setting(name, value)  # which checks it
            if held is not None and not checks.is_live(value):
                self._set_number(name, changed)
            self._assign_hyper(variable, value)
        self._list_hypers()

    def _set_number(self, name: str, changed: OptimizerConfig) -> None:
        """Keeps the exact number beside its variable. A step takes both as inputs."""
        if _kernel_name(changed) == _kernel_name(self._config):
            self._config_owner()._store(_own_config=changed)
        elif self._is_special(name) or not self._is_built:
            self._change_config(name, changed)

    def _is_special(self, name: str) -> bool:
        """Whether the kernel relies on this value, as SGD's does on a momentum of 0."""
        near = -1e-3 if name == "learning_rate_power" else 1e-3
        other = self._config.with_setting(name, self._config.get(name) * 0.5 or near)
        return _kernel_name(other) != _kernel_name(self._config)

    def _check_hypers(self) -> None:
        """Acts on, or refuses, a value that was assigned straight to a special one's variable."""
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return
        for name in self._hyper_variables.keys() & {"momentum", "learning_rate_power"}:
            if self._is_special(name):
                value = self._current(self._hyper_variables[name])
                if value != scalars.as_float32(self._config.get(name)):
                    self._change_config(name, self._config.with_setting(name, value))

    def _hyper_checks(self) -> list[tf.Operation]:
        """A traced Ftrl that takes square roots cannot follow its power, as the stock one does."""
        name = "learning_rate_power"
        if (
            tf.executing_eagerly()
            or name not in self._hyper_variables
            or not self._is_special(name)
        ):
            return []
        is_same = scalars.equal(self._read_setting(name), self._config.get(name))
        message = f"`{name}` has changed since this step was traced. Trace it again."
        return [tf.debugging.Assert(is_same, [message])]


def _kernel_name(config: OptimizerConfig) -> str:
    return config.rule.kernel((1,)).name
