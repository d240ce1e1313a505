"""What the adapters for tf_keras's two families have in common."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, replicas
from tf_optim._config.arguments import Pairs
from tf_optim._keras import config, descriptors
from tf_optim._state import state
from tf_optim._state.state import LEARNING_RATE, Initial
from tf_optim._step import gradients
from tf_optim._step.loss_scale import LossScaling
from tf_optim.legacy._keras import OptimizerV2, keras
from tf_optim.legacy._weight_list import WeightList

_AGGREGATOR = "gradient_aggregator"
_SUMMED_BY_CALLER = (
    "Skipping the optimizer's own sum of the gradients, as tf_keras's LossScaleOptimizer does and "
    "tf_optim's does not,"
)
_REMADE = (
    *("_resolver", "_restore", "_eager_steps", "_subclass_state", "_thread_lock", "_users"),
    *("_node", "_gradient_warnings", "_alternation", "_saved_groups", "_is_traced"),
)


class TfKerasOptimizer(WeightList):
    _keras = keras
    _aggregator: Any = None  # the user's
    gradient_aggregator = descriptors.Setting(_AGGREGATOR)

    def _as_in_family(self, given: dict[str, Any]) -> dict[str, Any]:
        if "lr" in given["options"]:
            warnings.warn("The `lr` argument is deprecated; use `learning_rate`.", stacklevel=5)
            given[LEARNING_RATE] = given["options"].pop("lr")
        return given

    def _has_functions(self, name: str) -> bool:
        return self._aggregator is not None if name == _AGGREGATOR else super()._has_functions(name)

    def _get_setting(self, name: str) -> Any:
        if name == _AGGREGATOR:
            return vars(self._config_owner()).get("_aggregator") or self._stock_sum
        return super()._get_setting(name)

    def _set_setting(self, name: str, value: Any) -> None:
        if name == _AGGREGATOR:
            self._config_owner()._store(_aggregator=None if value == self._stock_sum else value)
            self._warn_if_traced(name)
        else:
            super()._set_setting(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Wrappers such as Addons' Lookahead give the optimizer inside their own counter.
        is_counter = name == compat.V2Fields.COUNTER and value is not None
        if is_counter and "_restore" in vars(self) and self._restore.state.shared:
            self._restore.state.share(state.ITERATIONS, value)

    def _plain_variable(self, name: str, initial: Any, dtype: tf.DType) -> tf.Variable:
        aggregation, name = tf.VariableAggregation.ONLY_FIRST_REPLICA, f"{self._own_name()}/{name}"
        variable = tf.Variable(initial, False, name=name, dtype=dtype, aggregation=aggregation)
        compat.V2Fields(self).track_in_session(keras, variable)
        return variable

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        return self._plain_variable(name, initial, dtype)

    def _is_mixed_float16(self) -> bool:
        return keras.mixed_precision.global_policy().name == "mixed_float16"

    # The step

    _stock_sum = staticmethod(OptimizerV2("sum").gradient_aggregator)

    def _aggregate(self, pairs: Pairs) -> Iterable[tuple[Any, Any]]:
        """Calls the stock family's methods for the sum over the replicas."""
        raise NotImplementedError

    def _prepared(
        self, pairs: Pairs, is_summed: bool
    ) -> tuple[Sequence[Any], Sequence[Any], LossScaling]:
        """The arguments of `_step`."""
        grads: Sequence[Any]
        grads, variables = zip(*pairs, strict=True)
        self._maybe_build(variables)
        options = self._config.options
        divisor = options.loss_scale_factor or 1.0
        if is_summed:
            if replicas.count() > 1:
                options.check_micro_steps_are_summed(_SUMMED_BY_CALLER)
        elif self._sees_gradients:
            grads, divisor = gradients.unscaled(grads, variables, divisor), 1.0
            grads, variables = self._aggregated(list(zip(grads, variables, strict=True)))
        else:
            grads = self._summed(grads, variables)
        return self._transformed(grads, variables, divisor)

    def _aggregated(self, pairs: Pairs) -> tuple[Any, Any]:
        given = [pair for pair in pairs if pair[0] is not None]
        given = list(self._aggregate(given)) if given else []
        grads, variables = zip(*given, *(pair for pair in pairs if pair[0] is None), strict=True)
        self._maybe_build(variables)
        return grads, variables

    def _sum_by(self, method: str, pairs: Pairs) -> Iterable[tuple[Any, Any]]:
        """Calls the stock family's method of this name, unless the sum waits for the update."""
        options = self._config.options
        if self._has_functions(_AGGREGATOR) or method in self._overrides:
            options.check_micro_steps_are_summed(f"`{_AGGREGATOR}` or `{method}`")
        if not options.sums_locally:
            return getattr(self, method)(pairs)
        grads, variables = zip(*pairs, strict=True)
        return zip(self._summed(grads, variables), variables, strict=True)

    # Copies and configs

    def _stock_fields_of_copy(self, slots: set[int]) -> dict[str, Any]:
        """Attributes for a copy that will create the variables with these ids again."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """The state waits in the copy for the variables, whether the same ones or copies."""
        own, saved = self._restore.state, None
        if own.shared:
            saved = self._snapshot()
            for record in saved.records:
                record.identity = record.identity.for_pickling()
        slots = {id(v) for var_state in own.var_states for v in var_state.extras.values()}
        kept = {name: value for name, value in vars(self).items() if name not in _REMADE}
        kept |= self._stock_fields_of_copy(slots)
        if "_own_config" in kept:
            kept["_own_config"] = self._config.without_variables()
        return {"kept": kept, "saved": saved, "resolved": config.resolved(self)}

    def __setstate__(self, copied: dict[str, Any]) -> None:
        self._store(**copied["kept"])
        self._attach()
        config.take_up(self, copied["resolved"])
        if copied["saved"] is not None:
            for record in copied["saved"].records:
                record.identity = record.identity.unpickled()
            self._load(copied["saved"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = type(self).__new__(type(self))
        strategy = compat.strategy_of(self)
        memo[id(strategy)] = strategy
        with replicas.scope_of(self):
            clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def _serialize_schedule(self, schedule: Any) -> Any:
        return keras.optimizers.schedules.serialize(schedule)

    @classmethod
    def _deserialize_schedule(cls, config: Any, custom_objects: Any) -> Any:
        # Within the load of an .h5 file, tf_keras looks for a class by `class_name` alone.
        if cls._registered_object(config.get("registered_name"), custom_objects):
            config = {**config, "class_name": config["registered_name"]}
        return keras.optimizers.schedules.deserialize(config, custom_objects=custom_objects)
