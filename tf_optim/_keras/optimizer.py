"""The methods that an optimizer offers beyond its stock base class."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice, python_rule
from tf_optim._base import checks, replicas, scalars, views
from tf_optim._checkpoint.lr_scales import ScaleRequest
from tf_optim._config import grouping
from tf_optim._keras import descriptors
from tf_optim._keras.stepping import SteppingOptimizer
from tf_optim._state import counters, storage
from tf_optim._state.spec import make_spec
from tf_optim._state.state import GRAD_NORM, ITERATIONS, MICRO_STEP, SKIPPED_STEPS
from tf_optim._state.variable import VariableState
from tf_optim._step import averaging, report
from tf_optim._step.gradients import BucketGradients
from tf_optim._step.inputs import StepInputs
from tf_optim._step.loss_scale import LossScaling


class Optimizer(SteppingOptimizer):
    # Entry points carry `do_not_convert`. AutoGraph takes seconds, and finds nothing to convert.

    _keeps_training_weights = False  # at the end of `fit`, as `SwapEMAWeights` asks

    # Settings

    @descriptors.SettingAndMethod
    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Turns off weight decay for some variables. It must be called before `build`.

        Assigning a list of patterns to this name sets the argument `exclude_from_weight_decay`.

        Args:
            var_list: Variables.
            var_names: Regular expressions, searched in each variable's `name` as Keras does. Under
                Keras 3 that is only the last part of its path, such as "bias".
        """
        if self._is_built:
            raise ValueError("`exclude_from_weight_decay()` must be called before `build`.")
        match, names = grouping.Match(list(var_list or [])), checks.regexes("var_names", var_names)
        self._set_exclusions(var_list=match, names=names, keys=frozenset())
        self._store(_saved_groups=None)

    @tf.autograph.experimental.do_not_convert
    def set_lr_scale(self, match: Any, value: float | None) -> None:
        """Sets the learning-rate multiplier of the matching variables, also of later arrivals.

        It takes effect on the next step with no retrace, and checkpoints hold it.

        Args:
            match: As for `Group`.
            value: At 0 the weights do not change, but their moments do. None goes back to what
                the groups give.
        """
        if scalars.is_schedule(value):
            raise ValueError("`value` is read once. Give a schedule to `Group(learning_rate=...)`.")
        if value is not None:
            value = scalars.read(checks.hyperparameter("value", value, at_least=0))
            if tf.executing_eagerly():
                value = checks.number("value", float(value), at_least=0)
        selector, stored = grouping.Match(match), counters.encode_scale(value)
        if checks.is_number(stored):
            self._restore.request_scale(ScaleRequest(selector, (), stored))
        elif not self._is_built:
            raise ValueError("Build the optimizer before a traced `set_lr_scale` with a tensor.")
        if self._is_built:
            state = self._get_state()
            chosen = [state.var_states[k] for k in selector.selects(state.candidates)]
            state.execute(state.write_entries({v: {counters.LR_SCALES: stored} for v in chosen}))

    def scale_loss(self, loss: Any) -> Any:
        """Multiplies by `loss_scale_factor`, by which the step divides the gradients again.

        Args:
            loss: A scalar tensor.
        """
        factor = self._config.options.loss_scale_factor
        return loss if factor is None else loss * factor

    # Accumulation

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> tf.Operation | None:
        """Makes an update from the mean of the micro-steps so far, if there are any.

        Under tf.distribute, every worker must call it. In a TensorFlow 1 graph it returns the op.
        """
        state, is_eager = self._get_state(), tf.executing_eagerly()
        if self._restore.pending and not self._is_built:
            raise ValueError(_not_built("state"))
        is_idle = not self._is_built or self._config.options.micro_steps == 1
        if is_idle or (is_eager and not state.count(MICRO_STEP)):
            return self._as_op(lambda: None, [])
        if state.finalized:
            raise RuntimeError(
                "`fit` has ended with the average, so the weights that these micro-steps belong to "
                "are gone. Pass `SwapEMAWeights()` to `fit`, which keeps them, or call `flush` "
                "from a callback's `on_epoch_end`."
            )
        masks = [~np.array(list(map(views.is_frozen, b.sources))) for b in state.buckets]
        nothing = [BucketGradients.of([None] * len(passed), passed) for passed in masks]
        in_eval_mode = [state.var_states[index] for index in state.training_weights]

        def work() -> None:
            with self._taking_turns():
                self._run(state, nothing, LossScaling(), flush=True)

        op = self._as_op(lambda: replicas.on_each(state.var_states[0].variable, work), [])
        if is_eager:
            averaging.enter_eval_mode(state, in_eval_mode)
        return op

    # Reading

    @descriptors.Result
    def active_backend(self) -> str:
        """What the latest step used, or the first one will: "native", "portable" or "hooks".

        It is "native" only if that serves every variable, and "hooks" for a subclass with its own
        update.
        """
        if self._python_methods:
            return python_rule.NAME
        chosen = list(map(choice.latest_for, self._restore.state.buckets))
        chosen = chosen or [choice.choose(self._config.options.backend, "", tf.float32)]
        return next((each.name for each in chosen if each.name != "native"), "native")

    @descriptors.Result
    def grad_norm(self) -> tf.Variable:
        """The global norm of the latest update's gradient, unscaled and before clipping."""
        return self._scalar(GRAD_NORM, tf.float32)

    @descriptors.Result
    def skipped_steps(self) -> tf.Variable:
        """How many calls were skipped, for a non-finite gradient or a `norm_scale` of 0."""
        return self._scalar(SKIPPED_STEPS, tf.int64)

    def _scalar(self, name: str, dtype: tf.DType) -> Any:
        """An OptimizerV2 has no variables until it is built."""
        shared = self._restore.state.shared
        return shared[name] if name in shared else tf.zeros([], dtype)

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each variable's gradient in the latest call, skipped or not, by its path.

        Like `grad_norm`, they are unscaled and before clipping, and under accumulation are of the
        mean so far. A variable that had no gradient is left out.
        """
        return report.gradient_norms(self._restore.state, self._config.options.sums_locally)

    def summary(
        self, print_fn: Callable[[str], Any] = print, *, per_variable: bool | None = None
    ) -> str:
        """Prints and returns a table of each group's learning rate, decay and state.

        Args:
            print_fn: Takes the text.
            per_variable: Gives each variable a row of its own. None does so for up to 16.
        """
        state, inputs = self._get_state(), StepInputs(self._hyperparameters())
        text = report.summary(state, self._resolver, inputs, self._python_methods, per_variable)
        print_fn(text)
        return report.Printed(text) if print_fn is print else text

    @tf.autograph.experimental.do_not_convert
    def read_state(self, variable: Any) -> dict[str, tf.Tensor]:
        """A variable's moments and its "average", by name and decoded to float32 (or float64).

        Args:
            variable: One that the optimizer trains.
        """
        state = self._get_state()
        record = None if state.find(variable) else self._restore.record_of(variable)
        if record is None:
            var_state = state.of(variable)
            extras = {name: tf.convert_to_tensor(v) for name, v in var_state.extras.items()}
            return storage.decoded(var_state.arrays, var_state.spec) | extras
        saved = record.memberships
        if self._saved_groups is None or not saved or not self._resolver.fits(saved):
            (saved,) = self._resolver.memberships([variable], warn=False)
        spec = make_spec(0, variable, self._resolver.config_of(saved))
        return storage.decoded(self._restore.preview(record, spec), spec)

    def _state_of(self, variable: Any) -> VariableState:
        """Creates it, if it was loaded and is waiting for this variable."""
        state = self._get_state()
        if not state.find(variable) and self._restore.record_of(variable):
            self._add_variables([variable], is_whole_list=False)
        return state.of(variable)

    @tf.autograph.experimental.do_not_convert
    def gate(self, variable: Any) -> tf.Variable:
        """A variable's gate. Assign 0 to an entry to freeze that block, and 1 to train it again.

        A frozen block keeps its weights, moments and EMA, and is left out of gradient norms and the
        NaN/Inf check. Any value but 0 gives the full update. The gate's shape is that of the
        variable's matrix view over `gate_block`, rounded up: with blocks of `(32, 32)`, a
        `[3, 3, 64, 128]` kernel has `[18, 4]`.

        Args:
            variable: One with a `Group`'s `gate_block`, or its own gate under `gated=True`.
        """
        var_state = self._state_of(variable)
        if var_state.gate is None:
            raise ValueError(
                f"Variable '{var_state.spec.path}' has no gate. Give it one with "
                "`Group(..., gate_block=...)`, or a `gate` attribute and `gated=True`."
            )
        return var_state.gate

    @tf.autograph.experimental.do_not_convert
    def reset_state(self, match: Any = None) -> None:
        """Goes back to the state before the first step. Settings, scales and gates stay.

        Args:
            match: As for `Group`. Only these variables start afresh, each with its own bias
                correction and average, and the counters go on.
        """
        state, selector = self._get_state(), None if match is None else grouping.Match(match)
        self._restore.forget(selector)
        if selector is None:
            state.reset(None)
        elif self._is_built:
            state.reset([state.var_states[k] for k in sorted(selector.selects(state.candidates))])

    # Averaged weights

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """A context in which the variables hold their EMA or other average, for evaluation.

        Leaving it gives the training weights back exactly, except to a variable that was assigned
        meanwhile. Before the first update it changes nothing.
        """
        entered = self._enter_eval_mode(None, "`averaged_weights()`")
        try:
            yield
        finally:
            averaging.leave_eval_mode(self._get_state(), entered)

    def _enter_eval_mode(self, variables: Sequence[Any] | None, caller: str) -> list[VariableState]:
        """None stands for all that are not known to be frozen. Returns those that entered it."""
        averaging.check_enabled(self._resolver)
        if not tf.executing_eagerly():
            raise RuntimeError(f"{caller} must be used outside any `tf.function` or graph.")
        state = self._get_state()
        if not self._is_built and state.count(ITERATIONS):
            raise ValueError(_not_built("average"))
        given = state.candidates.variables if variables is None else variables
        return averaging.enter_eval_mode(state, self._unfrozen(given))

    def _unfrozen(self, variables: Iterable[Any]) -> list[VariableState]:
        own = (v for v in variables if views.is_variable(v) and not views.is_frozen(v))
        return self._get_state().known(own)

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Overwrites the variables with their averages, if there are any.

        Args:
            var_list: Usually the model's `trainable_variables`.
        """
        stats, own = self._get_state().stats, self._resolver.averaging
        if stats is not None and tf.executing_eagerly():  # Keras 3 ends each `fit` with this method
            stats.warn_of_skips()
        # Addons' wrappers leave it to their user.
        if averaging.is_enabled(self._resolver) and (own is None or own.is_ema):
            self._finalize(list(var_list))

    def _finalize(self, variables: list[Any]) -> None:
        if self._restore.pending and not self._is_built:
            self._maybe_build(variables)
        if self._keeps_training_weights and tf.executing_eagerly():
            averaging.enter_eval_mode(self._get_state(), self._unfrozen(variables))
        else:
            averaging.finalize(self._get_state(), self._unfrozen(variables))


def _not_built(what: str) -> str:
    return (
        f"The {what} was loaded, but the optimizer is not built. "
        "Call `optimizer.build(model.trainable_variables)` first."
    )
