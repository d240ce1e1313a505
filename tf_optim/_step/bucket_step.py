"""One bucket's part in one step: its counts, its learning rates and its coefficients."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.call import Call, Settings
from tf_optim._base import replicas, scalars, views
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._rules.base import Tensors, Tuner, Update
from tf_optim._state import counters
from tf_optim._state.bucket import Bucket
from tf_optim._state.state import ITERATIONS, OptimizerState
from tf_optim._state.variable import VariableState
from tf_optim._step import gradients, listed_rows
from tf_optim._step.gradients import BucketGradients
from tf_optim._step.inputs import StepInputs

Sums = dict["BucketStep", tf.Tensor]  # what a backend's pass returns


class LearningRates(NamedTuple):
    base: Scalar
    scale: Scalar
    scaled: Scalar


def read_tuner(state: OptimizerState, index: int, rule: Tuner, initial_lr: Any) -> Tensors:
    stored = {name: tf.convert_to_tensor(views.local(v)) for name, v in state.tuner(index).items()}
    return rule.started(stored, initial_lr)


class BucketStep:
    """`bucket` is the running replica's view, and `iterations` the number of updates so far."""

    def __init__(
        self, bucket: Bucket, iterations: Scalar, inputs: StepInputs, given: BucketGradients
    ) -> None:
        self.bucket, self.iterations, self.inputs = bucket, iterations, inputs
        self.config, self.gradients, self.passed = bucket.config, given.values, given.passed
        self.rule, self.options = self.config.rule, self.config.options
        present = [gradient is not None for gradient in given.values]
        self.all_given, self.any_given = all(present), any(present)
        self.given = True if self.all_given else np.array(present)
        self.any_passed = bool(np.any(given.passed))
        self.post_updated = bucket.post_updated()
        self.tuned: Tensors = {}

    @classmethod
    def upcoming(cls, state: OptimizerState, number: int, inputs: StepInputs) -> "BucketStep":
        """A bucket's part in the next update, as far as that is known before its gradients."""
        bucket = state.buckets[number].local()
        step = cls(bucket, scalars.read(state.shared[ITERATIONS]), inputs, BucketGradients([]))
        if isinstance(step.rule, Tuner):
            index, initial_lr = step.config.optimizer_index, step.config.optimizer.initial_lr
            step.tuned = read_tuner(state, index, step.rule, initial_lr)
        return step

    # Which variables take part

    @property
    def has_work(self) -> bool:
        """Whether a backend has anything to do."""
        return self.any_given or (self.options.micro_steps > 1 and self.any_passed)

    @functools.cached_property
    def live(self) -> Any:
        """Which have had a gradient since the latest update, this one included."""
        if self.all_given or self.options.micro_steps == 1:
            return self.given
        marks = select(self.given, 1.0, self.bucket.read(counters.MARKS))
        return both(self.passed, scalars.unequal(marks, 0))

    @property
    def active(self) -> Any:
        """Which are not frozen. A flush is passed no variables, so it goes by their gradients."""
        return self.live if self.inputs.flush else self.passed

    # Scalars

    @functools.cached_property
    def starts(self) -> dict[str, Scalar]:
        """The updates that each variable has missed, which is all so far if it has had none."""
        names = [counters.FIRST_STEPS]
        if self.config.averaging is not None:
            names.append(counters.AVERAGE_STARTS)
        return {name: scalars.minimum(self.bucket.read(name), self.iterations) for name in names}

    @functools.cached_property
    def t(self) -> dict[str, Scalar]:
        number = self.iterations + 1
        return {name: number - start for name, start in self.starts.items()}

    def _read(self, name: str) -> Scalar:
        key = self.config.optimizer_index, name
        return self.inputs.read(key, self.config.optimizer.get(name))

    def setting(self, name: str) -> Scalar:
        """Its value in this update, with the groups' values in place."""
        if name == "weight_decay":
            return self.weight_decay
        return self.bucket.overrides.apply(name, self._read(name))

    @functools.cached_property
    def weight_decay(self) -> Scalar:
        """Each variable's, as the user gave it."""
        name, decayed = self.rule.decay_setting, self.inputs.decayed
        own = 0.0 if self.config.optimizer.get(name) is None else self._read(name)
        if decayed is None:
            return self.bucket.overrides.apply("weight_decay", own)
        return select(np.array([views.key_of(v) in decayed for v in self.bucket.sources]), own, 0.0)

    def learning_rates(self) -> LearningRates:
        base = self.inputs.read((self.config.optimizer_index, "learning_rate"))
        if isinstance(self.rule, Tuner):
            base = self.rule.base_lr(base, self.tuned, self.setting)
        base = self._scheduled(self.bucket.overrides.learning_rates(base, self.inputs.read))
        scale = self.bucket.lr_scales()
        if self.options.warmup_steps:
            scale = scale * self._warmup_factor
        return LearningRates(base, scale, scale * base)

    def own_lr(self) -> Scalar:
        """That of a variable in no group."""
        base = self.inputs.read((self.config.optimizer_index, "learning_rate"))
        return self._scheduled(base) * self._warmup_factor

    def _scheduled(self, base: Scalar) -> Scalar:
        decay = self.setting("decay")
        if not scalars.is_zero(decay):
            base = base / (1 + decay * self.iterations)
        return self.rule.scheduled_lr(base, self.iterations + 1, self.setting)

    @functools.cached_property
    def _warmup_factor(self) -> Scalar:
        steps = self.options.warmup_steps
        return scalars.minimum((self.iterations + 1) / steps, 1.0) if steps else 1.0

    def _update(self, rates: LearningRates) -> Update:
        weight_decay = self.rule.decay_per_lr(self.weight_decay, rates.base, self._warmup_factor)
        carried = {name: self.bucket.read(name) for name in self.rule.carried}
        t = self.t[counters.FIRST_STEPS]
        return Update(t, *rates, self.setting, self.tuned, weight_decay, carried, self.live)

    def _average_settings(self) -> dict[str, Scalar]:
        averaging = self.config.averaging
        if averaging is None:
            return {}

        def read(name: str) -> Scalar:
            return self.inputs.read((0, name), getattr(averaging, name))

        update = averaging.update(self.iterations, self.t[counters.AVERAGE_STARTS], read)
        moves = self.active if averaging.is_ema else self.live
        weight, overwrite = (x if scalars.is_zero(x) else select(moves, x, 0.0) for x in update)
        return {"average_weight": weight, "overwrite": overwrite}

    def call(self, settings: Settings) -> Call:
        """Adds to the step's own settings all that an update of this bucket needs."""
        self._rates = self.learning_rates()
        self._now = now = self._update(self._rates)
        settings = settings._replace(
            # It keys the random bits, and tells a backend when the average starts.
            step=self.t.get(counters.AVERAGE_STARTS, now.t),
            learning_rate=now.learning_rate,
            weight_decay=0.0 if self.rule.owns_decay else now.weight_decay,
            **self._average_settings(),
        )
        if self.bucket.rounds_at_random:
            streams = self.bucket.read(counters.STREAMS) + self.bucket.positions
            settings = settings._replace(streams=streams)
        masks = listed_rows.masks(self.bucket.var_states, self.gradients)
        call = self.plain_call(settings)
        return call._replace(coefficients=self.rule.coefficients(now), row_masks=masks)

    def plain_call(self, settings: Settings) -> Call:
        """Enough to measure."""
        whole = self.inputs.is_whole_function
        return Call(settings, (), self.live, self.post_updated, is_whole_function=whole)

    # Running

    def measure(self, call: Call) -> tf.Tensor:
        with tf.device(self.bucket.device):
            return self._of_live(choice.runner_of(self.bucket).measure(self.gradients, call))

    def apply(self, call: Call) -> tf.Tensor:
        with tf.device(self.bucket.device):
            return self._of_live(choice.runner_of(self.bucket).apply(self.gradients, call))

    def _of_live(self, sums: tf.Tensor) -> tf.Tensor:
        """A variable that was frozen within an accumulation still has its partial sum."""
        if self.passed is True or self.options.micro_steps == 1:
            return sums
        return select(self.live[:, None], sums, 0.0)

    def apply_rule(
        self, var_state: VariableState, gradient: Any, call: Call, learning_rate: Any
    ) -> tf.Tensor:
        """Only the rule, on one variable, and at another learning rate if one is given."""
        settings, coefficients = call.settings, call.coefficients
        checked = gradients.prepared(gradient, var_state.spec)
        if learning_rate is not None:
            scaled, scale = scalars.read(learning_rate), self._rates.scale
            base = tf.math.divide_no_nan(scalars.tensor(scaled), scalars.tensor(scale))
            settings = settings._replace(learning_rate=scaled)
            coefficients = self.rule.coefficients(self._update(LearningRates(base, scale, scaled)))
        masks = listed_rows.masks([var_state], [checked])
        if var_state.spec.accumulates and var_state.row in call.row_masks:
            masks = {var_state.row: call.row_masks[var_state.row]}
        with tf.device(self.bucket.device):
            runner = choice.rule_runner_of(self.bucket, var_state)
            return runner.apply([checked], Call(settings, coefficients, row_masks=masks))

    # Afterwards

    def carried_after(self, updated: Any) -> dict[str, Scalar]:
        """The next values of the rule's own counters."""
        values = self.rule.carry(self._now).items()
        return {name: select(updated, value, self._now.carried[name]) for name, value in values}

    def counters_after(self, accepted: Any, closing: Any) -> Mapping[str, Scalar]:
        """A start holds even if the step is skipped, and a frozen variable misses each update."""
        updated, values = both(accepted, closing), {}
        for name, start in self.starts.items():
            if name == counters.FIRST_STEPS and self.live is not True:
                start = select(self.live, start, self.bucket.read(name))
            if self.active is not True:
                missed = self.bucket.read(name) + select(updated, 1.0, 0.0)
                start = select(self.active, start, missed)
            values[name] = start
        if self.rule.carried and self.any_passed:
            values |= self.carried_after(both(updated, self.active))
        if self.options.micro_steps > 1:
            is_part = self.options.sums_locally and replicas.count() > 1
            mark = np.full(self.bucket.size, counters.PART if is_part else counters.WHOLE)
            marks = select(closing, 0.0, select(self.live, mark, 0.0))
            values[counters.MARKS] = select(accepted, marks, self.bucket.read(counters.MARKS))
        return values
