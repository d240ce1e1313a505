"""Eager steps, which are traced once they repeat.

Op by op, a step's scalar arithmetic takes milliseconds. The trace holds the same ops and is not
optimized, so a step gives the same bits either way.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice
from tf_optim._backends.call import SparseRows
from tf_optim._base import compat
from tf_optim._config.resolver import GroupResolver
from tf_optim._state.state import OptimizerState
from tf_optim._step import step
from tf_optim._step.gradients import BucketGradients
from tf_optim._step.inputs import StepInputs

# A trace costs as much as a few dozen steps op by op, so a kind of call that is rare gets none.
CALLS_BEFORE_TRACE = 4
_MOST_KINDS = 16


class EagerSteps:
    """For one state and config. Make a new one when either gains variables or changes."""

    def __init__(self, state: OptimizerState, resolver: GroupResolver) -> None:
        self._state, self._resolver = state, resolver
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._traces: dict[Hashable, Callable[[Sequence[tf.Tensor]], None]] = {}

    def run(self, gradients: Sequence[BucketGradients], inputs: StepInputs) -> None:
        if not self._may_trace(inputs):
            return step.run(self._state, self._resolver, gradients, inputs)
        scaling = inputs.loss_scaling
        tensors, kinds = compat.split_tensors(tf.nest.flatten(_arguments(gradients, inputs)))
        passed = (np.asarray(own.passed).tobytes() for own in gradients)
        policy = scaling.dynamic and (scaling.dynamic.policy, id(scaling.dynamic.scale))
        kind = *kinds, *passed, policy, inputs.skip_nonfinite, inputs.decayed, inputs.flush
        trace = self._traces.get(kind)
        if trace is None:
            if len(self._calls) > _MOST_KINDS:
                self._calls.clear()
            self._calls[kind] += 1
            if self._calls[kind] <= CALLS_BEFORE_TRACE or len(self._traces) >= _MOST_KINDS:
                return step.run(self._state, self._resolver, gradients, inputs)
            trace = self._traces[kind] = self._trace(gradients, inputs)
        return trace(tensors)

    def _may_trace(self, inputs: StepInputs) -> bool:
        """A user's code must run on each step, and stock ops take too long to trace."""
        if inputs.python_step is not None or tf.distribute.has_strategy():
            return False
        return all(
            choice.latest_for(bucket).name == "native" and not bucket.constrained()
            for bucket in self._state.buckets
        )

    def _trace(
        self, gradients: Sequence[BucketGradients], inputs: StepInputs
    ) -> Callable[[Sequence[tf.Tensor]], None]:
        sparse = (g for own in gradients for g in own.values if isinstance(g, SparseRows))
        any_length = {id(part) for rows in sparse for part in rows}

        def spec_of(x: Any) -> Any:
            if not isinstance(x, tf.Tensor):
                return x
            return tf.TensorSpec([None, *x.shape[1:]] if id(x) in any_length else x.shape, x.dtype)

        # The trace keeps these alive, so they hold no gradient.
        specs = tf.nest.map_structure(spec_of, _arguments(gradients, inputs))
        masks = [own.passed for own in gradients]

        def traced(tensors: list[tf.Tensor]) -> None:
            remaining = iter(tensors)
            by_bucket, settings, divisor, finite = tf.nest.map_structure(
                lambda x: next(remaining) if isinstance(x, tf.TensorSpec) else x, specs
            )
            own = inputs._replace(
                hyperparameters=dict(zip(inputs.hyperparameters, settings, strict=True)),
                loss_scaling=inputs.loss_scaling._replace(divisor=divisor, finite=finite),
                is_whole_function=True,
            )
            step.run(self._state, self._resolver, list(map(BucketGradients, by_bucket, masks)), own)

        signature = [x for x in tf.nest.flatten(specs) if isinstance(x, tf.TensorSpec)]
        function = tf.function(traced, autograph=False).get_concrete_function(signature)
        return compat.unoptimized(function)


def _arguments(gradients: Sequence[BucketGradients], inputs: StepInputs) -> Any:
    """The nest of all that may be a tensor."""
    scaling, settings = inputs.loss_scaling, [*inputs.hyperparameters.values()]
    return [own.values for own in gradients], settings, scaling.divisor, scaling.finite
