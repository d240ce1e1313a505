"""Turns a call of an optimizer into the inputs of a step."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._base import compat, replicas, scalars
from tf_optim._config.resolver import GroupResolver
from tf_optim._keras import transformers
from tf_optim._keras.arguments import TRANSFORMERS
from tf_optim._keras.saving import SaveableOptimizer
from tf_optim._rules.base import Tuner
from tf_optim._rules.custom import CustomRule
from tf_optim._state.state import LEARNING_RATE, OptimizerState
from tf_optim._step import alternation, averaging, gradients, loss_scale, step
from tf_optim._step.gradient_warnings import GradientWarnings
from tf_optim._step.gradients import BucketGradients
from tf_optim._step.inputs import StepInputs
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.python_step import PythonStep

# What acts between the gradients and the rule, or after it.
_NEED_THE_WHOLE_STEP = (
    *("clipnorm", "clipvalue", "global_clipnorm", "use_ema", "gradient_accumulation_steps"),
    *("loss_scale_factor", "zero_infs", "zero_nans", "saturate", "grad_scale", "norm_scale"),
    *("skip_nonfinite", "param_qspec", "mean_qspec", "var_qspec"),
)


class CallArguments(NamedTuple):
    """What one call has that Keras's signatures have no room for. See `_bind`."""

    loss_scaling: LossScaling = LossScaling()  # from a wrapper
    decayed: frozenset[str] | None = None  # Addons' `decay_var_list`, as keys
    missing: list[list[Any]] | None = None  # holds the variables without a gradient, until used
    python_step: PythonStep | None = None  # while that calls a subclass's methods
    learning_rate: tf.Tensor | None = None  # of the variable that such a method is called for


_NO_ARGUMENTS = CallArguments()


class _Trace(NamedTuple):
    """What the host must know of a step that was traced."""

    passed: Sequence[Any]  # for each bucket, a mask of the variables in the step
    is_flush: bool
    may_skip: bool
    is_native: bool
    is_for_xla: bool


def read_only(learning_rate: tf.Tensor) -> tf.Tensor:
    """A computed learning rate, where the stock class shows a variable."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "This `learning_rate` cannot be assigned: it comes from a schedule, or is one "
            "variable's within an update. Assign the optimizer's before the step, or pass another "
            "value to the update."
        )

    learning_rate.assign = learning_rate.assign_add = learning_rate.assign_sub = refuse
    return learning_rate


def _has_tuner(resolver: GroupResolver) -> bool:
    return any(isinstance(config.rule, Tuner) for config in resolver.configs)


class SteppingOptimizer(SaveableOptimizer):
    __slots__ = ("_bound_arguments",)
    _bound_arguments: CallArguments
    _gradient_warnings: GradientWarnings
    _alternation: alternation.Alternation
    _left_to_callers: ClassVar[tuple[str, ...]]  # what a wrapper around `update_step` does itself

    def _attach(self) -> None:
        super()._attach()
        self._store(_gradient_warnings=GradientWarnings(), _alternation=alternation.Alternation())

    @property
    def _arguments(self) -> CallArguments:
        return getattr(self, "_bound_arguments", _NO_ARGUMENTS)

    def _bind(self, **arguments: Any) -> Self:
        """This optimizer, with arguments for one call: another object on the same attributes.

        A subclass's methods stand between a caller and the step, and pass on only `self`.
        """
        bound = object.__new__(type(self))
        object.__setattr__(bound, "__dict__", vars(self))
        object.__setattr__(bound, "_bound_arguments", self._arguments._replace(**arguments))
        return bound

    def _showing(self, learning_rate: tf.Tensor) -> Self:
        """This optimizer as a subclass's update sees it for one variable."""
        return self._bind(learning_rate=read_only(learning_rate))

    # What an adapter adds

    def _make_python_step(self) -> PythonStep:
        raise NotImplementedError

    def _as_op(self, work: Callable[[], Any], variables: Sequence[Any]) -> tf.Operation | None:
        """Does `work`, or in a TensorFlow 1 graph returns the op that will."""
        work()
        return None

    def _after_step(self) -> None:
        """For an adapter whose `iterations` is a copy."""

    # The step

    @property
    def _sees_gradients(self) -> bool:
        """Whether a user's code comes between a wrapper and the step."""
        overrides = self._points.before_step.intersection(self._overrides)
        return bool(overrides) or self._has_functions("gradient_aggregator")

    def _skips_nonfinite(self) -> bool:
        setting = self._config.options.skip_nonfinite
        if setting != "auto":
            return bool(setting)
        tunes = _has_tuner(self._resolver)
        clips = any(options.global_clipnorm for options in self._resolver.options)
        return clips or tunes or self._overflow_at_build or self._expects_overflow()

    def _summed(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return gradients.summed(self._get_state(), self._config.options, grads, variables)

    def _transformed(
        self, grads: Sequence[Any], variables: Sequence[Any], divisor: float
    ) -> tuple[Sequence[Any], Sequence[Any], LossScaling]:
        """Passes summed gradients through `gradient_transformers`, which get them unscaled.

        `divisor` is a fixed loss scale that is still to be divided out.
        """
        scaling = self._arguments.loss_scaling
        if divisor != 1:
            scaling = scaling._replace(divisor=divisor * scaling.divisor)
        functions = self._get_setting(TRANSFORMERS)
        if not functions:
            return grads, variables, scaling
        self._config.options.check_micro_steps_are_summed("`gradient_transformers`")
        if self._in_own_wrapper:
            scaling = loss_scale.with_finite_test(scaling, grads, summed=True)
        grads = gradients.unscaled(grads, variables, scaling.divisor)
        grads, variables = transformers.applied(functions, grads, variables)
        self._maybe_build(variables)
        return grads, variables, scaling._replace(divisor=1.0)

    def _step(self, grads: Sequence[Any], variables: Sequence[Any], scaling: LossScaling) -> None:
        """Takes gradients that are summed over the replicas, of variables that have state."""
        with self._taking_turns():
            state = self._get_state()
            replicas.check_context(state.var_states[0].variable)
            by_bucket, missing = gradients.by_bucket(state, self._config.options, grads, variables)
            self._gradient_warnings.missing(missing)
            self._gradient_warnings.dense_tables(state.buckets, by_bucket)
            self._run(state, by_bucket, scaling, flush=False)

    def _taking_turns(self) -> contextlib.AbstractContextManager[Any]:
        """Threads do. Replicas must not, since a subclass's method may wait for the others."""
        return self._thread_lock if replicas.count() == 1 else contextlib.nullcontext()

    def _run(
        self,
        state: OptimizerState,
        by_bucket: Sequence[BucketGradients],
        scaling: LossScaling,
        flush: bool,
    ) -> None:
        if replicas.is_bystander(state.var_states[0].variable):
            return
        inputs = StepInputs(
            hyperparameters=self._hyperparameters(),
            skip_nonfinite=scaling.detects_overflow or self._skips_nonfinite(),
            loss_scaling=scaling,
            decayed=self._arguments.decayed,
            python_step=self._make_python_step() if self._python_methods else None,
            flush=flush,
        )
        passed = tuple(own.passed for own in by_bucket)
        stats = state.stats if step.may_skip(self._config.options, inputs) else None
        if tf.executing_eagerly():
            self._before_step(passed, flush)
            self._eager_steps.run(by_bucket, inputs)
            if stats is not None:
                stats.count_call()
                stats.check_if_due()
        else:
            step.run(state, self._resolver, by_bucket, inputs)
            self._store(_is_traced=True)
            if not replicas.runs_elsewhere() and not compat.in_export():
                is_native = any(choice.latest_for(b).name == "native" for b in state.buckets)
                self._before_each_call(
                    _Trace(passed, flush, stats is not None, is_native, compat.in_xla())
                )
        self._after_step()

    def _before_step(self, passed: Sequence[Any], is_flush: bool) -> None:
        """Takes the variables of a step out of eval mode. `passed` has a mask for each bucket."""
        state, micro_steps = self._restore.state, self._config.options.micro_steps
        if micro_steps > 1 and not is_flush:
            self._alternation.check(state, passed, micro_steps)
        state.finalized = False
        if state.training_weights:
            averaging.resume(state, state.selected(passed))

    def _before_each_call(self, trace: _Trace) -> None:
        """Gives the function that is being traced the part of a step that runs on the host."""
        key = id(self._restore), *trace[1:], *alternation.key_of(trace.passed)
        compat.before_each_call(key, functools.partial(self._on_call, trace))

    def _on_call(self, trace: _Trace) -> None:
        if compat.in_export():
            if trace.is_native:
                warnings.warn(
                    "A concrete function was traced before this export, so it holds tf_optim's "
                    "ops, and loads only where tf_optim is imported. For stock ops, export the "
                    "`tf.function` itself, with an `input_signature`.",
                    stacklevel=1,
                )
        elif tf.executing_eagerly():
            stats = self._get_state().stats
            self._before_step(trace.passed, trace.is_flush)
            if trace.may_skip and stats is not None:
                stats.check_if_due()
                stats.count_call()
            if self._has_stock_wrapper():
                self._gradient_warnings.call_in_stock_wrapper(self._progress_in_stock_wrapper)
        elif tf.inside_function():  # which calls the function that was traced
            if trace.is_native and compat.in_xla() and not trace.is_for_xla:
                raise ValueError(
                    "A function with `jit_compile=True` calls a `tf.function` whose optimizer step "
                    "was first traced without XLA. Call the undecorated step there, which is "
                    "`step.python_function`, or call the compiled function first."
                )
            self._before_each_call(trace)

    @tf.autograph.experimental.do_not_convert
    def _apply_rule(self, gradient: Any, variable: Any, learning_rate: Any, decays: bool) -> Any:
        """What `super()` does in a subclass's update. Without one, a foreign wrapper is calling."""
        if self._rule is CustomRule:
            return self._config.rule.step(None, None, None, {})
        if self._arguments.python_step is not None:
            return self._arguments.python_step.apply_rule(gradient, variable, learning_rate)
        self._maybe_build([variable])
        options = self._config.options
        for name in options.off_default():
            needs_step = name in _NEED_THE_WHOLE_STEP and name not in self._left_to_callers
            if needs_step and getattr(options, name):
                raise ValueError(
                    f"`{name}` needs the whole step, but something calls this optimizer's update "
                    "for one variable at a time. Set it on that wrapper, or do without."
                )
        if _has_tuner(self._resolver):
            raise ValueError(
                "YellowFin needs the whole step, and cannot update one variable alone."
            )
        values = self._hyperparameters()
        if learning_rate is not None:  # it replaces the optimizer's own, and groups still apply
            values[0, LEARNING_RATE] = scalars.read(learning_rate)
        state, inputs = self._get_state(), StepInputs(values)
        return step.apply_rule_alone(state, inputs, gradient, variable, decays)
