"""Keras 3's extension points: the methods that a subclass overrides, and those that it calls."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_optim._base import compat, replicas, scalars, views
from tf_optim._config.arguments import Pairs


class _Hooks:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.overridden = optimizer, optimizer._overrides
        self.clips = not {"_clip_gradients", "_clip_by_norm"}.isdisjoint(self.overridden)

    def _sources(self, variables: Iterable[Any]) -> list[Any]:
        return [self._optimizer._engine.var_state(variable).source for variable in variables]

    def clip(self, pairs: Pairs) -> Pairs:
        grads, variables = zip(*pairs, strict=True)
        return list(zip(self._optimizer._clip_gradients(list(grads)), variables, strict=True))

    def decay(self, variables: list[Any]) -> None:
        self._optimizer._apply_weight_decay(self._sources(variables))

    def update(self, pairs: Pairs) -> None:
        optimizer, (grads, variables) = self._optimizer, zip(*pairs, strict=True)
        learning_rate = optimizer._engine.running.same_rate(
            tf.convert_to_tensor(optimizer.learning_rate)
        )
        optimizer._backend_update_step(list(grads), self._sources(variables), learning_rate)


class _Rebuilding:
    """Runs a subclass's `build`, and runs it again over all the variables when more arrive.

    Such a method assumes that it runs once. So its lists and dicts are first put back as they were,
    and the variables that it asks for a second time are the ones that it has.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._containers: dict[str, Any] | None = None
        self.by_reference: dict[tuple[str, str], Any] = {}
        self.others: list[Any] = []  # from `add_variable`, in order
        self.uses: collections.Counter[Any] = collections.Counter()  # in the running build
        self._is_repeatable = True

    def run(self, build: Callable[[list[Any]], None], variables: list[Any]) -> None:
        optimizer, engine = self._optimizer, self._optimizer._engine
        new, own = engine.unknown(variables), compat.Keras3Fields(optimizer).own_variables
        if engine.built and not new:
            return
        if self._containers is None:
            fields = vars(optimizer).items()
            self._containers = {
                n: copy.copy(list(v) if isinstance(v, list) else dict(v))
                for n, v in fields
                if isinstance(v, list | dict) and v is not own and n in _own_names(optimizer)
            }
        elif engine.built:
            self._prepare_to_repeat(new[0])
            variables = [var_state.source for var_state in engine.state.var_states] + new
        made = [*self.by_reference.values(), *self.others]
        known = {id(variable) for variable in own}
        with optimizer._subclass_state.building(), optimizer._variable_scope():
            values = [tf.convert_to_tensor(views.local(variable.value)) for variable in made]
            self.uses.clear()
            build(variables)
            Subclassing._base_build(optimizer, variables)  # if the subclass left it out
            for variable, value in zip(made, values, strict=True):
                replicas.assign(variable.value, value)
        known |= {id(variable) for variable in (*self.by_reference.values(), *self.others)}
        in_state = {id(variable) for variable in engine.state.variables.values()}
        direct = [v for v in own if id(v) not in known and id(v.value) not in in_state]
        has_arrays = any(len(variable.shape) for variable in self.others)
        per_variable = has_arrays or len(self.others) >= max(len(variables), 2)
        self._is_repeatable = not direct and not per_variable
        optimizer._collect_state()

    def _prepare_to_repeat(self, variable: Any) -> None:
        optimizer = self._optimizer
        if not self._is_repeatable:
            raise ValueError(
                f"Variable '{views.path_of(variable)}' is new, but {type(optimizer).__name__}'s "
                "`build` cannot be extended to it: it creates state that is tied to no variable. "
                "Use `add_variable_from_reference` there, or build with all the variables first."
            )
        for name, contents in (self._containers or {}).items():
            setattr(optimizer, name, copy.copy(contents))
        optimizer.built = False


def _own_names(optimizer: Any) -> set[str]:
    return vars(optimizer).keys() - optimizer._names_of_the_base


class Subclassing:
    """Comes before the shared optimizer and the stock base, whose methods it replaces."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        build = cls.build  # type: ignore[attr-defined]
        if "build" not in cls._overrides or hasattr(build, "is_repeatable"):  # type: ignore[attr-defined]
            return

        @functools.wraps(build)
        def repeatable(self: Any, *args: Any, **named: Any) -> None:
            if self._subclass_state.is_building:
                return build(self, *args, **named)
            key = None if args else next(iter(named), None)
            variables = args[0] if args else named.pop(key)  # type: ignore[arg-type]
            with self._engine.lock:
                return self._rebuilding.run(
                    lambda every: build(self, every, *args[1:], **named), list(variables)
                )

        repeatable.is_repeatable = True  # type: ignore[attr-defined]
        cls.build = repeatable  # type: ignore[attr-defined]

    def _attach(self, engine: Any) -> None:
        super()._attach(engine)  # type: ignore[misc]
        self.__dict__["_rebuilding"] = _Rebuilding(self)
        self.__dict__["_names_of_the_base"] = frozenset(vars(self))

    def _base_build(self, variables: list[Any]) -> None:
        base = next(c for c in type(self).__mro__ if "_front_end" in vars(c))
        base.build(self, variables)  # type: ignore[attr-defined]

    def _collect_state(self) -> None:
        self._subclass_state.collect(compat.Keras3Fields(self).own_variables)

    def _make_hooks(self) -> _Hooks:
        return _Hooks(self)

    # State

    def add_variable(self, *args: Any, **kwargs: Any) -> Any:
        rebuilding, counts = self._rebuilding, self._subclass_state.is_building
        counts = counts and ("add_variable_from_reference", self) not in list(compat.callers(3))
        if counts:
            rebuilding.uses[None] += 1
            if rebuilding.uses[None] <= len(rebuilding.others):
                return rebuilding.others[rebuilding.uses[None] - 1]
        with compat.outside_traces(), self._variable_scope():
            variable = super().add_variable(*args, **kwargs)  # type: ignore[misc]
        if counts:
            rebuilding.others.append(variable)
        return variable

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        rebuilding, owner = self._rebuilding, views.key_of(reference_variable)
        rebuilding.uses[owner, name] += 1
        count = rebuilding.uses[owner, name]
        key = owner, (name or "var") + (f".{count}" if count > 1 else "")
        if key not in rebuilding.by_reference:
            with compat.outside_traces(), self._variable_scope():
                create = super().add_variable_from_reference  # type: ignore[misc]
                rebuilding.by_reference[key] = create(reference_variable, name, *args, **kwargs)
            self._subclass_state.add(reference_variable, key[1], rebuilding.by_reference[key])
            self._collect_state()
        return rebuilding.by_reference[key]

    # The step

    def _through_subclass(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Calls `_backend_apply_gradients` with what Keras gives it."""
        pairs = [pair for pair in zip(grads, variables, strict=True) if pair[0] is not None]
        if not pairs:
            raise ValueError("No gradients provided for any variable.")
        call = self._wrapping
        call.missing = [v for g, v in zip(grads, variables, strict=True) if g is None]
        try:
            self._backend_apply_gradients(*map(list, zip(*pairs, strict=True)))
            if call.missing is not None:  # it did without `super()`, and Keras would do this next
                with compat.updating_own_copy():
                    for _, variable in pairs:
                        if variable.constraint is not None:
                            variable.assign(variable.constraint(variable))
                views.local(self.iterations.value).assign_add(1)
        finally:
            call.missing = None

    def _backend_apply_gradients(self, grads: Sequence[Any], trainable_variables: Any) -> None:
        """The whole step, from unscaled gradients."""
        missing, self._wrapping.missing = self._wrapping.missing or [], None
        variables = [*trainable_variables, *missing]
        self._maybe_build(variables)
        self._take_step([*grads, *[None] * len(missing)], variables, 1.0)

    def _use_weight_decay(self, variable: Any) -> bool:
        if self._engine.unknown([variable]):  # a subclass asks as it arrives
            return True
        return not scalars.is_zero(
            self._engine.var_state(variable).spec.config.settings.get("weight_decay")
        )

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        running = self._engine.running
        if not all(map(running.has, variables)):
            return super()._apply_weight_decay(variables)  # type: ignore[misc]
        for variable in variables:
            running.decay(variable)
        return None

    def _backend_update_step(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        running = self._engine.running
        if not all(map(running.has, trainable_variables)):
            return super()._backend_update_step(grads, trainable_variables, learning_rate)  # type: ignore[misc]
        factor = None
        if not running.is_same_rate(learning_rate):
            factor = tf.math.divide_no_nan(
                *(scalars.tensor(scalars.read(x)) for x in (learning_rate, self.learning_rate))
            )
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            learning_rate = running.rate_of(variable)
            learning_rate = (
                learning_rate
                if factor is None
                else learning_rate * tf.cast(factor, learning_rate.dtype)
            )
            with running.showing(learning_rate):
                self.update_step(gradient, running.own_copy(variable), learning_rate)
        return None

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Applies the rule to one variable. Clipping and decay have come before, as in Keras."""
        self._apply_rule(gradient, variable, learning_rate, decays=False)
