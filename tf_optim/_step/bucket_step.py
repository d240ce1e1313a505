"""One bucket's part in one step: its counts, its rates and its coefficients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import Call, Gradient, Plain, Settings, SparseRows
from tf_optim._base import replicas, scalars
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._config.averages import Averaged
from tf_optim._rules.base import Tensors, Update
from tf_optim._state import counters
from tf_optim._state.variable import VariableState
from tf_optim._step import decay, gradients
from tf_optim._step.buckets import Bucket
from tf_optim._step.overrides import LearningRates

# `OptimizerConfig.read` of the optimizer that takes the step, which a group's optimizer is not.
Read = Callable[..., Scalar]


class Clock(NamedTuple):
    """The number of updates so far."""

    iterations: tf.Tensor  # as the counter holds it
    count: Scalar

    @classmethod
    def read(cls, counter: tf.Variable) -> "Clock":
        iterations = tf.convert_to_tensor(counter)
        return cls(iterations, scalars.read(iterations))


def _meets_idle_rows(var_state: VariableState, gradient: Gradient) -> bool:
    """Whether the rule runs on rows that the gradient does not list."""
    return isinstance(gradient, SparseRows) and not var_state.spec.lazy


class BucketStep:
    def __init__(
        self, bucket: Bucket, clock: Clock, read: Read, given: Sequence[Gradient] = ()
    ) -> None:
        self._read_of_step = functools.partial(read, iterations=clock.iterations)
        self._with_idle: list[bool] = []
        if bucket.config.rule.skips_unlisted_rows and given:
            # What has been accumulated is of the kind that the latest gradient had.
            self._with_idle = bucket.met_idle_rows = [
                before if g is None else _meets_idle_rows(var_state, g)
                for var_state, g, before in zip(
                    bucket.var_states, given, bucket.met_idle_rows, strict=True
                )
            ]
        if any(self._with_idle):
            pairs = zip(given, self._with_idle, strict=True)
            given = [
                gradients.without_zeros(g) if idle and g is not None else g for g, idle in pairs
            ]
        self.bucket, self.clock, self.gradients = bucket, clock, given
        self.recipe, self.rule, self.options = (
            bucket.recipe,
            bucket.config.rule,
            bucket.config.options,
        )
        missing = [False] if isinstance(given, Plain) else [gradient is None for gradient in given]
        self.all_given, self.any_given = not any(missing), not all(missing)
        self.given = True if self.all_given else ~np.array(missing)
        self.post_updated = bucket.post_updated() if given else frozenset()
        self.tuned: Tensors = {}

    def _entries(self, name: str) -> Scalar:
        return scalars.read(self.bucket.counters.variables[name])

    @property
    def takes_part(self) -> bool:
        """Whether a backend has anything to do."""
        return self.any_given or self.options.micro_steps > 1

    @functools.cached_property
    def live(self) -> Any:
        """Which members have had a gradient since the latest update, this one included."""
        if self.all_given or self.options.micro_steps == 1:
            return self.given
        return scalars.unequal(select(self.given, 1.0, self._entries(counters.MARKS)), 0)

    @functools.cached_property
    def starts(self) -> dict[str, Scalar]:
        """The update before each member's first one, which is this one if it has had none."""
        names = [counters.FIRST_STEPS, *[counters.AVERAGE_STARTS] * self.options.use_ema]
        return {name: scalars.minimum(self._entries(name), self.clock.count) for name in names}

    @functools.cached_property
    def t(self) -> dict[str, Scalar]:
        number = self.clock.count + 1
        return {name: number - start for name, start in self.starts.items()}

    def rates(self, own: Any = None) -> LearningRates:
        """`own` stands in for the rate of the bucket's optimizer."""
        recipe, overrides = self.recipe, self.bucket.overrides
        evaluate = functools.partial(recipe.evaluate, iterations=self.clock.iterations)
        own = recipe.owner._rate_source() if own is None else own
        base = recipe.rule.base_lr(evaluate(own), self.tuned, evaluate)
        base = overrides.base_lrs(base, evaluate)
        slowing = self.setting("decay")
        if not scalars.is_zero(slowing):
            base = base / (1 + slowing * self.clock.count)
        base = self.rule.scheduled_lr(base, self.clock.count + 1, self.setting)
        default = overrides.apply("lr_scale", 1.0)
        scale = counters.decode_scales(self._entries(counters.LR_SCALES), default)
        if self.options.warmup_steps:
            scale = scale * self._warmup_factor
        return LearningRates(base, scale, scale * base)

    @functools.cached_property
    def _warmup_factor(self) -> Scalar:
        steps = self.options.warmup_steps
        return scalars.minimum((self.clock.count + 1) / steps, 1.0) if steps else 1.0

    def setting(self, name: str) -> Scalar:
        """Its value in this update, with the groups' values in place."""
        if name == "weight_decay":
            return self.weight_decay
        return self.bucket.overrides.apply(name, self.recipe.read(name, self.clock.iterations))

    @functools.cached_property
    def weight_decay(self) -> Scalar:
        """Each member's, as the user gave it."""
        name = self.rule.decay_setting
        is_off = self.recipe.get(name) is None
        own = 0.0 if is_off else self.recipe.read(name, self.clock.iterations)
        return decay.of_members(self.bucket, own)

    def call(self, settings: Settings) -> Call:
        """Adds to the step's own settings all that an update of this bucket needs."""
        bucket, options = self.bucket, self.options
        self.used_rates = rates = self.rates()
        self._now = now = self._update(rates, self._with_idle)
        settings = settings._replace(
            # It keys the random bits, and tells a backend when the average starts.
            step=self.t[counters.AVERAGE_STARTS if options.use_ema else counters.FIRST_STEPS],
            learning_rate=rates.learning_rate,
            weight_decay=0.0 if self.rule.owns_decay else now.weight_decay,
            **self._average_settings(),
        )
        if bucket.rounds_at_random:
            settings = settings._replace(streams=self._entries(counters.STREAMS) + bucket.positions)
        return Call(settings, self.rule.coefficients(now), self.live, self.post_updated)

    def _update(self, rates: LearningRates, with_idle: Sequence[bool]) -> Update:
        weight_decay = self.rule.decay_per_lr(self.weight_decay, rates.base, self._warmup_factor)
        carried = {name: self._entries(name) for name in self.rule.carried}
        sparse = (
            np.array(with_idle, np.float64) if len(set(with_idle)) > 1 else float(any(with_idle))
        )
        t, live = self.t[counters.FIRST_STEPS], self.live
        return Update(t, *rates, self.setting, self.tuned, weight_decay, carried, live, sparse)

    def carried_after(self, updated: Any) -> dict[str, Scalar]:
        """The next values of what the rule keeps in the ledger."""
        values = self.rule.carry(self._now).items()
        return {name: select(updated, value, self._now.carried[name]) for name, value in values}

    def _average_settings(self) -> dict[str, Scalar]:
        options = self.options
        if not options.use_ema:
            return {}
        momentum, t = options.ema_momentum, self.t[counters.AVERAGE_STARTS]
        if isinstance(options, Averaged):
            # A wrapper leaves alone what has no gradient, or Lookahead would move frozen layers.
            scheduled_lr = options.pace(self.clock.count, self._read_of_step)
            return {name: select(self.live, value, 0.0) for name, value in scheduled_lr.items()}
        if options.ema_warmup:
            momentum = scalars.minimum((1 + t) / (10 + t), momentum)
        settings = {"average_weight": select(scalars.equal(t, 1), 1.0, 1 - momentum)}
        if options.ema_overwrite_frequency:
            due = scalars.equal((self.clock.count + 1) % options.ema_overwrite_frequency, 0)
            settings["overwrite"] = select(due, 1.0, 0.0)
        return settings

    def entries_after(
        self, has_run: Any, accepted: Any, closing: Any
    ) -> list[tuple[tf.Variable, Scalar]]:
        """The ledger's next values. A start holds even if the step is skipped."""
        values = dict(self.starts)
        for name, start in self.starts.items():
            due = both(has_run, self.live if name == counters.FIRST_STEPS else True)
            values[name] = start if due is True else select(due, start, self._entries(name))
        if self.rule.carried:
            values |= self.carried_after(both(accepted, closing))
        if self.options.micro_steps > 1:
            mark = (
                counters.PART
                if self.options.sums_locally and replicas.count() > 1
                else counters.WHOLE
            )
            marks = select(closing, 0.0, select(self.live, np.full(len(self.gradients), mark), 0.0))
            values[counters.MARKS] = select(accepted, marks, self._entries(counters.MARKS))
        return [(self.bucket.counters.variables[name], value) for name, value in values.items()]

    def apply_rule(
        self, var_state: VariableState, gradient: Any, call: Call, learning_rate: Any
    ) -> tf.Tensor:
        """The bare rule on one member, at another rate if one is given."""
        settings, coefficients, rates = call.settings, call.coefficients, self.used_rates
        checked = gradients.prepared(gradient, var_state.spec)
        if learning_rate is not None:
            learning_rate = scalars.read(learning_rate)
            base = tf.math.divide_no_nan(scalars.tensor(learning_rate), scalars.tensor(rates.scale))
            settings, rates = (
                settings._replace(learning_rate=learning_rate),
                LearningRates(base, rates.scale, learning_rate),
            )
        with_idle = self.rule.skips_unlisted_rows and _meets_idle_rows(var_state, checked)
        if with_idle:
            checked = gradients.without_zeros(checked)
        if learning_rate is not None or self.rule.skips_unlisted_rows:
            coefficients = self.rule.coefficients(self._update(rates, [with_idle]))
        with tf.device(self.bucket.batch.device):
            return self.bucket.runner_of_rule(var_state).apply(
                [checked], Call(settings, coefficients)
            )
