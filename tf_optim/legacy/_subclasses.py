"""OptimizerV2's extension points: what a subclass overrides, and what it calls."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, replicas, views
from tf_optim._config.arguments import Pairs
from tf_optim._keras.arguments import TRANSFORMERS
from tf_optim._state.spec import ACCUMULATED, AVERAGE, GATE
from tf_optim._step.python_step import PythonStep
from tf_optim.legacy._hypers import Hypers

_AS_PREPARED = "tf_optim"  # the key, in an `apply_state`, of a copy that no subclass has changed
_NOT_SLOTS = (AVERAGE, GATE, *ACCUMULATED)  # a subclass's own may have these names


class _V2Step(PythonStep):
    def __init__(self, owner: "Subclassing") -> None:
        super().__init__("_transform_gradients" in owner._overrides)
        self._optimizer = owner._bind(python_step=self)

    def clip(self, pairs: Pairs) -> Pairs:
        return list(self._optimizer._transform_gradients(pairs))

    def decay(self, variables: list[Any]) -> None:
        for variable in variables:
            self.apply_decay(variable)

    def update(self, pairs: Pairs) -> None:
        prepared = self._optimizer._prepare([variable for _, variable in pairs])
        for gradient, variable in pairs:
            # Each variable has its own learning rate, and so its own coefficients.
            optimizer = self._optimizer._showing(self.learning_rate_of(variable))
            key = variable.device, variable.dtype.base_dtype
            apply_state = {**prepared, key: dict(prepared.get(key, {}))} if prepared else {key: {}}
            optimizer._prepare_local(*key, apply_state)
            if isinstance(gradient, tf.IndexedSlices):
                named = _taken(optimizer._resource_apply_sparse, apply_state)
                apply = optimizer._resource_apply_sparse_duplicate_indices
                apply(gradient.values, variable, gradient.indices, **named)
            else:
                named = _taken(optimizer._resource_apply_dense, apply_state)
                optimizer._resource_apply_dense(gradient, variable, **named)


def _taken(method: Any, apply_state: Any) -> dict[str, Any]:
    takes_it = "apply_state" in inspect.signature(method).parameters
    return {"apply_state": apply_state} if takes_it else {}


class Subclassing(Hypers):
    def _stock_variables(self) -> Sequence[Any]:
        return compat.V2Fields(self).own_variables

    def _make_python_step(self) -> PythonStep:
        return _V2Step(self)

    # State

    def _create_slots(self, var_list: Iterable[Any]) -> None:
        self._check_hypers()
        self._add_variables(list(var_list))

    def add_slot(
        self, var: Any, slot_name: str, initializer: Any = "zeros", shape: Any = None
    ) -> tf.Variable:
        self._add_variables([var])
        var_state = self._get_state().of(var)
        if self._stored_name(slot_name) in var_state.arrays and slot_name not in _NOT_SLOTS:
            return var_state.arrays[self._stored_name(slot_name)]
        is_new = not self._has_added(var, slot_name)
        with compat.outside_traces():
            slot = super().add_slot(var, slot_name, initializer, shape)
        if is_new:
            self._subclass_state.add(var, slot_name, slot)
            self._get_state()
        return slot

    def add_weight(self, *args: Any, **kwargs: Any) -> tf.Variable:
        """The stock method leaves it to the caller to list a variable among the state."""
        with compat.outside_traces(), replicas.scope_of(self):
            variable = super().add_weight(*args, **kwargs)
        compat.V2Fields(self).own_variables.append(variable)
        return variable

    def _has_added(self, var: Any, slot_name: str) -> bool:
        try:
            super().get_slot(var, slot_name)
        except KeyError:
            return False
        return True

    @tf.autograph.experimental.do_not_convert
    def get_slot(self, var: Any, slot_name: str) -> Any:
        """A slot as it is stored, which `read_state` decodes. A complex one comes as a tensor."""
        if compat.is_sharded(var):
            shards = [self.get_slot(shard, slot_name) for shard in var.variables]
            return compat.sharded(shards, f"{var.name}/{slot_name}")
        if views.is_variable(var) and self._get_state().unknown([var]):
            if self._restore.record_of(var) is None:
                raise KeyError(f"The optimizer has no slots for '{views.path_of(var)}'.")
            self._state_of(var)
            self._create_subclass_slots([var])
        if not views.is_variable(var):
            raise KeyError(f"Only a variable has slots. Received: {var!r}")
        if self._has_added(var, slot_name):
            return super().get_slot(var, slot_name)
        var_state = self._get_state().of(var)
        slot = var_state.arrays[self._stored_name(slot_name)]
        is_pairs = var_state.spec.is_complex and tuple(slot.shape) == var_state.spec.shape
        return views.from_pairs(tf.cast(slot, var.dtype.real_dtype)) if is_pairs else slot

    def _create_subclass_slots(self, variables: list[Any]) -> None:
        with self._subclass_state.building():
            self._create_slots(variables)
        self._get_state()  # which takes them in

    def get_slot_names(self) -> list[str]:
        # Keras's wrapper would offer them to a checkpoint, which refuses to save them twice.
        if self._has_stock_wrapper():
            return []
        var_states = self._restore.state.var_states
        names = (
            self._slot_aliases.get(name, name)
            for var_state in var_states
            for name in var_state.arrays
        )
        return list(dict.fromkeys([*names, *super().get_slot_names()]))

    # The step

    def _transform_gradients(self, grads_and_vars: Pairs) -> Pairs:
        """Clips. A step has applied `gradient_transformers` before this, and so must others."""
        options, pairs = self._config.options, list(grads_and_vars)
        if not pairs:
            return pairs
        if self._arguments.python_step is None:
            for transform in self._get_setting(TRANSFORMERS):
                pairs = list(transform(pairs))
        grads, variables = [g for g, _ in pairs], [variable for _, variable in pairs]
        if bound := options.bound("clipvalue"):
            grads = [tf.clip_by_value(g, -bound, bound) for g in grads]
        if bound := options.bound("clipnorm"):
            grads = [tf.clip_by_norm(g, bound) for g in grads]
        if bound := options.bound("global_clipnorm"):
            grads, _ = tf.clip_by_global_norm(grads, bound)
        return list(zip(grads, variables, strict=True))

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: dict[Any, Any]) -> None:
        key, stock = (var_device, var_dtype), dict[str, Any]()
        super()._prepare_local(*key, {key: stock})
        apply_state[key].update(stock | {_AS_PREPARED: stock})

    def _lr_in(self, apply_state: Any, var: Any) -> Any:
        """The learning rate that a subclass has put in place of the step's, or None."""
        own = (apply_state or {}).get((var.device, var.dtype.base_dtype)) or {}
        prepared = own.get(_AS_PREPARED, {})
        changed = [name for name, value in prepared.items() if own.get(name, value) is not value]
        for name in changed:
            if name != "lr_t" and "lr_t" not in changed:
                raise ValueError(
                    f"{type(self).__name__} changes `apply_state[...]['{name}']`, which the "
                    "built-in rule does not read. Change 'lr_t', or write your own update."
                )
        if "lr_t" in changed or (not prepared and "lr_t" in own):
            return own["lr_t"]
        return self._decayed_lr(tf.float32) if "_decayed_lr" in self._overrides else None

    @tf.autograph.experimental.do_not_convert
    def _update_one(self, gradient: Any, var: Any, apply_state: Any) -> Any:
        learning_rate = self._lr_in(apply_state, var)
        return self._as_op(
            lambda: self._apply_rule(gradient, var, learning_rate, decays=True), [var]
        )

    def _resource_apply_dense(self, grad: Any, var: Any, apply_state: Any = None) -> Any:
        """Applies the rule to one variable."""
        return self._update_one(grad, var, apply_state)

    def _resource_apply_sparse(
        self, grad: Any, var: Any, indices: Any, apply_state: Any = None
    ) -> Any:
        """Applies the rule to one variable."""
        return self._update_one(tf.IndexedSlices(grad, indices), var, apply_state)

    def _resource_apply_sparse_duplicate_indices(
        self, grad: Any, var: Any, indices: Any, **named: Any
    ) -> Any:
        # Some stock classes have one of their own, which would go past the rule.
        base = next(c for c in reversed(type(self).__mro__) if "_resource_apply_sparse" in vars(c))
        return base._resource_apply_sparse_duplicate_indices(self, grad, var, indices, **named)  # type: ignore[attr-defined]
