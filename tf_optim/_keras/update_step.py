"""What the two families whose subclasses write `build` and `update_step` have in common."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, replicas, scalars, views
from tf_optim._config.arguments import Pairs
from tf_optim._keras.optimizer import Optimizer
from tf_optim._step.python_step import PythonStep

NO_SESSIONS = "In a TensorFlow 1 graph, use the classes in `tf_optim.legacy`."
LR_IS_COMPUTED = (
    "This optimizer's `learning_rate` is a schedule or a function, so it cannot be set to a "
    "number. Create the optimizer with a number."
)


class SubclassStep(PythonStep):
    def __init__(self, owner: Any) -> None:
        super().__init__(not {"_clip_gradients", "_clip_by_norm"}.isdisjoint(owner._overrides))
        self._optimizer = owner._bind(python_step=self)

    def _sources(self, variables: Iterable[Any]) -> list[Any]:
        return [each.source for each in self._optimizer._get_state().known(variables)]

    def clip(self, pairs: Pairs) -> Pairs:
        grads, variables = zip(*pairs, strict=True)
        return list(zip(self._optimizer._clip_gradients(list(grads)), variables, strict=True))

    def decay(self, variables: list[Any]) -> None:
        self._optimizer._apply_weight_decay(self._sources(variables))


def _run_once(build: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `build` assumes that it is given all the variables, and once."""

    @functools.wraps(build)
    def once(self: "UpdateStepOptimizer", *args: Any, **named: Any) -> None:
        if self._subclass_state.is_building:  # through `super()`
            return build(self, *args, **named)
        variables = list(args[0] if args else named.pop(next(iter(named))))
        with self._thread_lock:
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


class UpdateStepOptimizer(Optimizer):
    _has_waited = False  # for a longer list of variables than its first `build` was given

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in cls._overrides:
            cls.build = _run_once(cls.build)  # type: ignore[method-assign]

    def _attach(self) -> None:
        super()._attach()
        if "_use_weight_decay" in self._overrides:
            self._set_exclusions(decays=self._use_weight_decay)
        self._create_scalars()  # as Keras does

    def _own_name(self) -> str:
        return self.name  # type: ignore[attr-defined]

    def _run_in_session(self, ops: list[tf.Operation]) -> None:
        raise RuntimeError(NO_SESSIONS)

    def _show_variables(self, known: Sequence[Any]) -> None:
        """Tells the stock base which variables there are, after a build."""
        raise NotImplementedError

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Iterable[Any] = (), *, var_list: Iterable[Any] = ()) -> None:
        """Creates the state of those that have none yet, and resolves their groups."""
        self._build_base([*variables, *var_list])

    def _build_base(self, variables: list[Any]) -> None:
        self._add_variables(variables, may_postpone=not self._subclass_state.is_building)
        self._show_variables(self._restore.state.candidates.variables)

    def _maybe_build(self, variables: Sequence[Any]) -> None:
        with self._thread_lock:
            for _ in range(2):  # the first build after a load may be put off
                if self._postponed or self._restore.state.unknown(variables):
                    self.build(list(variables))

    def add_variable(self, *args: Any, **kwargs: Any) -> Any:
        with compat.outside_traces(), replicas.scope_of(self):
            return super().add_variable(*args, **kwargs)  # type: ignore[misc]

    def _add_slot(self, weight: Any, name: str | None, *args: Any, **kwargs: Any) -> Any:
        with compat.outside_traces(), replicas.scope_of(self):
            variable = super().add_variable_from_reference(weight, name, *args, **kwargs)  # type: ignore[misc]
        self._subclass_state.add(weight, name or "var", variable)
        self._get_state()
        return variable

    def _use_weight_decay(self, variable: Any) -> bool:
        var_state = self._restore.state.find(variable)  # a subclass asks as it arrives
        return not (
            var_state and scalars.is_zero(var_state.spec.config.settings.get("weight_decay"))
        )

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        step = self._arguments.python_step
        if step is None:
            return super()._apply_weight_decay(variables)  # type: ignore[misc]
        for variable in variables:
            step.apply_decay(variable)
        return None
