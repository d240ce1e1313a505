"""Variables that share a rule, a device and a backend, and that arrived together."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice, muon
from tf_optim._backends.call import Batch, Runner
from tf_optim._backends.choice import Choice
from tf_optim._base import compat, views
from tf_optim._config import roles
from tf_optim._config.options import Options
from tf_optim._rules.custom import CustomRule
from tf_optim._rules.recipe import OptimizerConfig
from tf_optim._state import counters
from tf_optim._state.spec import AVERAGE, GRADIENT_SUM, MARKS, WEIGHT, StateSpec
from tf_optim._state.variable import VariableState
from tf_optim._step.overrides import Overrides


def kind_of(variable: Any, spec: StateSpec) -> Hashable:
    """What the variables of a bucket have in common. One call takes any mix of state formats."""
    rule = spec.config.recipe, spec.config.rule.part
    return rule, views.unwrap(variable).device, _dtype(spec), spec.takes_gradient


def _dtype(spec: StateSpec) -> tf.DType:
    """As far as the choice of a backend goes."""
    if spec.is_complex:
        return tf.complex64 if spec.dtype == tf.float32 else tf.complex128
    return spec.compute_dtype


def _is_table(var_state: VariableState) -> bool:
    """As opposed to a kernel or a bias, whose gradient is dense anyway."""
    spec = var_state.spec
    is_regularised = spec.skip_zero_rows and getattr(var_state.source, "regularizer", None)
    return len(spec.shape) > 1 and bool(is_regularised or roles.is_embedding(spec.path))


def backend_for(device: str, spec: StateSpec) -> Choice:
    if isinstance(spec.config.rule, CustomRule):
        return Choice(choice.PORTABLE)
    return choice.choose(spec.config.options.backend, device, _dtype(spec))


class Bucket:
    """Everything about its members that a step needs, worked out once."""

    def __init__(self, recipe: OptimizerConfig, var_states: Sequence[VariableState]) -> None:
        first, specs = var_states[0], [var_state.spec for var_state in var_states]
        self.recipe, self.var_states, self.counters = recipe, list(var_states), first.counters
        self.config, self.takes_gradient = first.spec.config, first.spec.takes_gradient
        self.overrides = Overrides(specs)
        self.positions = np.array([spec.index for spec in specs], np.float64)
        self.sizes = np.array([spec.tensor_shape.num_elements() for spec in specs], np.float64)
        self.rounds_at_random = any(spec.rounds_at_random for spec in specs)
        rule, options = self.config.rule, self.config.options
        self.batch = Batch(self.var_states, len(var_states), rule, options, first.variable.device)
        self.lazy_tables = [m.row for m in var_states if m.spec.lazy and _is_table(m)]
        self.met_idle_rows = [False] * len(var_states)
        self.sources = [var_state.source for var_state in var_states]
        self._kinds = [x.shape for x in specs], [x.dtype.as_datatype_enum for x in specs]
        self._rounded = frozenset(
            var_state.row
            for var_state in var_states
            if {WEIGHT, AVERAGE} & var_state.spec.qspecs.keys()
        )
        self._runners: dict[Hashable, tuple[Choice, Runner]] = {}
        self._copies: dict[int, Bucket] = {}

    def takes_as_they_are(self, gradients: Sequence[Any]) -> bool:
        """A quick test that eager gradients need none of the checks, one for each member."""
        return not self.var_states[0].spec.is_complex and compat.kinds_of(gradients) == self._kinds

    def post_updated(self) -> frozenset[int]:
        """The rows whose weights change after the update, so that their average must wait."""
        return self._rounded.union(
            k for k, v in enumerate(self.sources) if v.constraint is not None
        )

    def local(self) -> "Bucket":
        """The running replica's view, or outside a replica the first one's."""
        anchor = self.counters.variables[counters.LR_SCALES]
        own = views.local(anchor)
        if own is anchor:
            return self
        if id(own) not in self._copies:
            book = self.counters.local()
            self._copies[id(own)] = Bucket(self.recipe, [m.local(book) for m in self.var_states])
        return self._copies[id(own)]

    def runner(self) -> tuple[Choice, Runner]:
        """XLA and an export may each need another backend."""
        return self._prepared(None, lambda: self.batch)

    def runner_of_rule(self, var_state: VariableState) -> Runner:
        """One that applies the bare rule to one member."""
        return self._prepared(var_state.row, functools.partial(self._bare, var_state))[1]

    def _prepared(self, row: int | None, batch: Any) -> tuple[Choice, Runner]:
        key = row, compat.in_xla(), compat.in_export()
        if key not in self._runners:
            chosen = backend_for(self.batch.device, self.var_states[0].spec)
            self._runners[key] = chosen, muon.prepare(chosen.backend, batch())
        return self._runners[key]

    def _bare(self, var_state: VariableState) -> Batch:
        spec = dataclasses.replace(var_state.spec, accumulates=False, average_dtype=None)
        arrays = {
            n: a for n, a in var_state.arrays.items() if n not in (GRADIENT_SUM, MARKS, AVERAGE)
        }
        bare = dataclasses.replace(var_state, spec=spec, arrays=arrays)
        return self.batch._replace(var_states=[bare], options=Options(seed=self.batch.options.seed))
