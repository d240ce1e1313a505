"""The order of one step, on one replica. docs/step.md describes it.

The decisions are made here, in scalar ops, for both backends. A backend only passes over memory.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_optim._backends import call as calls
from tf_optim._backends import choice
from tf_optim._backends.call import ACCUMULATE, SKIP, UPDATE, Call, Item, Settings
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar, both, select
from tf_optim._rules.base import Moment, Observation, Tensors
from tf_optim._step import gradients, second_stage
from tf_optim._step.loss_scale import LossScaling
from tf_optim._step.state import GRAD_NORM, ITERATIONS, MICRO_STEP, SKIPPED_STEPS, TUNER, Replica

if TYPE_CHECKING:
    from tf_optim._step.engine import Engine


class Step:
    def __init__(
        self, engine: "Engine", replica: Replica, given: dict[int, Any], scaling: LossScaling | None
    ) -> None:
        """`given` maps positions to gradients, which are already summed over the replicas."""
        self.engine, self.replica, self.scaling = engine, replica, scaling
        self.rule, self.options = engine.rule, engine.options
        self.items: list[Item] = []
        self.taken: dict[int, Any] = {}
        for index, gradient in given.items():
            member = replica.members[index]
            if member.layout.takes_gradient:
                self.taken[index] = gradient
                continue
            averaged = self.options.use_ema and not second_stage.changes_weights(member)
            self.items.append(Item(member, gradients.for_backend(gradient), averaged))
        self.batches = choice.partition(self.options.backend, self.items)
        self.iterations = replica.read(ITERATIONS)
        self.t = tf.cast(self.iterations, tf.float64) + 1
        self.norm_scale = 1.0
        if self.options.norm_scale is not None:
            self.norm_scale = scalars.read(self.options.norm_scale)

    def run(self) -> None:
        options = self.options
        settings = Settings(
            UPDATE, self.t, self._gradient_scale(), options.saturate, options.clipvalue or 0.0
        )
        call = Call(
            self.rule, options, len(self.replica.members), settings, [], self.engine.backend_cache
        )
        accepted, raw_finite, clip_scale, tuned = self.norm_scale != 0, None, 1.0, {}
        guarded = self.engine.skips_nonfinite or self.scaling is not None
        if guarded or options.clipnorm or options.global_clipnorm:
            sums = self._on_every_device("measure", call)
            total = tf.reduce_sum(sums, 0)
            clip_scale = self._clip_scale(sums, total)
            if guarded:
                accepted = both(accepted, tf.math.is_finite(total[calls.SQUARES]))
            if self.scaling and self.scaling.record:
                raw_finite = total[calls.OVERFLOWS] == 0
                accepted = both(accepted, raw_finite)
            tuned = self._tune(sums, clip_scale)

        closing = (
            options.micro_steps == 1 or self.replica.read(MICRO_STEP) >= options.micro_steps - 1
        )
        action = select(accepted, select(closing, UPDATE, ACCUMULATE), SKIP)
        call = self._complete(call, action, clip_scale, tuned)
        sums = self._on_every_device("apply", call)
        if choice.in_xla():
            # XLA orders by data alone, and would count a step that then fails on a bad row id.
            accepted = both(accepted, ~(sums[0, calls.SQUARES] < 0))

        # Nothing else changes unless the backends succeeded.
        with tf.control_dependencies([sums]):
            stepped = {item.member.layout.index for item in self.items}
            second_stage.finish(self.replica.members, stepped, call)
            for index, gradient in self.taken.items():
                second_stage.take_gradient(self.replica.members[index], gradient, action)
            self._count(accepted, both(accepted, closing), sums, tuned)
            if self.scaling and self.scaling.record:
                self.scaling.record(raw_finite)

    def _on_every_device(self, method: str, call: Call) -> tf.Tensor:
        results = []
        for (device, backend), items in self.batches.items():
            with tf.device(device):
                results.append(getattr(backend, method)(items, call))
        if not results:
            return tf.zeros([call.variable_count, calls.SUM_COUNT], tf.float64)
        return results[0] if len(results) == 1 else tf.add_n(results)

    def _gradient_scale(self) -> Scalar:
        divisor = self.scaling.divisor if self.scaling else 1.0
        divisor = divisor * (self.options.loss_scale_factor or 1.0)
        return scalars.read(self.options.grad_scale) * self.norm_scale / divisor

    def _clip_scale(self, sums: tf.Tensor, total: tf.Tensor) -> Scalar:
        limit = self.options.clipnorm or self.options.global_clipnorm
        if not limit:
            return 1.0
        squares = (sums if self.options.clipnorm else total)[..., calls.CLIPPED_SQUARES]
        return limit / tf.maximum(tf.sqrt(squares), limit)

    def _tune(self, sums: tf.Tensor, clip_scale: Scalar) -> Tensors:
        if self.rule.sums_pass != "measure":
            return {}
        size = sum(item.member.layout.tensor_shape.num_elements() for item in self.items)
        seen = Observation(
            sums[:, calls.CLIPPED_SQUARES], clip_scale, sums[:, calls.RULE_SUMS :], size
        )
        return self.rule.tune(self.replica.read_tuner(), seen)

    def _complete(self, call: Call, action: Scalar, clip_scale: Scalar, tuned: Tensors) -> Call:
        """Adds what only the applying call needs."""
        overrides, options = self.engine.overrides, self.options
        rates = self.engine.rates(self.replica, self.iterations, tuned)

        def setting(name: str) -> Scalar:
            return overrides.apply(name, scalars.read(getattr(self.rule, name)))

        weight_decay = 0.0 if options.weight_decay is None else scalars.read(options.weight_decay)
        settings = call.settings._replace(
            action=action,
            clip_scale=clip_scale,
            rate=rates.rate,
            weight_decay=overrides.apply("weight_decay", weight_decay),
            **self._average_settings(),
        )
        coefficients = self.rule.coefficients(Moment(self.t, *rates, setting, tuned))
        return dataclasses.replace(call, settings=settings, coefficients=coefficients)

    def _average_settings(self) -> dict[str, Scalar]:
        options, t = self.options, self.t
        if not options.use_ema:
            return {}
        momentum = options.ema_momentum
        if options.ema_warmup:
            momentum = tf.minimum((1 + t) / (10 + t), momentum)
        settings = {"average_rate": select(t == 1, 1.0, 1 - momentum)}
        if options.ema_overwrite_frequency:
            due = (self.iterations + 1) % options.ema_overwrite_frequency == 0
            settings["overwrite"] = tf.cast(due, tf.float64)
        return settings

    def _count(self, accepted: Any, updated: Any, sums: tf.Tensor, tuned: Tensors) -> None:
        variables = self.replica.scalars

        def add(name: str, condition: Any) -> None:
            if condition is not False:
                amount = 1 if condition is True else tf.cast(condition, variables[name].dtype)
                variables[name].assign_add(amount, read_value=False)

        def set_on_update(name: str, value: tf.Tensor) -> None:
            variable = variables[name]
            value = tf.cast(value, variable.dtype)
            if updated is not True:
                value = tf.where(updated, value, variable)
            variable.assign(value, read_value=False)

        add(ITERATIONS, updated)
        add(SKIPPED_STEPS, ~accepted if isinstance(accepted, tf.Tensor) else not accepted)
        if self.options.micro_steps > 1:
            add(MICRO_STEP, accepted)
            set_on_update(MICRO_STEP, tf.constant(0, tf.int64))
        set_on_update(GRAD_NORM, tf.sqrt(tf.reduce_sum(sums[:, calls.SQUARES])))
        for name, value in tuned.items():
            if TUNER + name in variables:
                set_on_update(TUNER + name, value)
