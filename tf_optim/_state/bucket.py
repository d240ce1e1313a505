"""Variables that share a rule, a device and a backend, and that arrived together."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import compat, scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._config import roles
from tf_optim._config.overrides import Overrides
from tf_optim._state import counters
from tf_optim._state.spec import AVERAGE, WEIGHT, StateSpec
from tf_optim._state.variable import VariableState


def kind_of(variable: Any, spec: StateSpec) -> Hashable:
    """What the variables of a bucket have in common. One call takes any mix of state formats."""
    rule = spec.config.optimizer_index, spec.config.rule.part
    return rule, views.unwrap(variable).device, backend_dtype(spec), spec.takes_gradient


def backend_dtype(spec: StateSpec) -> tf.DType:
    """The dtype on which the choice of a backend depends."""
    if spec.is_complex:
        return tf.complex64 if spec.dtype == tf.float32 else tf.complex128
    return spec.compute_dtype


def _is_table(var_state: VariableState) -> bool:
    """As opposed to a kernel or a bias, whose gradient is dense anyway."""
    spec = var_state.spec
    is_regularised = spec.skip_zero_rows and getattr(var_state.source, "regularizer", None)
    return len(spec.shape) > 1 and bool(is_regularised or roles.is_embedding(spec.path))


class Bucket:
    """Everything about its variables that a step needs, worked out once."""

    def __init__(self, var_states: Sequence[VariableState]) -> None:
        first, specs = var_states[0], [var_state.spec for var_state in var_states]
        self.var_states, self.counters = list(var_states), first.counters
        self.sources = [var_state.source for var_state in var_states]
        self.config, self.takes_gradient = first.spec.config, first.spec.takes_gradient
        self.size, self.device = len(var_states), first.variable.device
        self.overrides = Overrides([spec.config.settings for spec in specs])
        self.positions = np.array([spec.index for spec in specs], np.float64)
        self.sizes = np.array([spec.tensor_shape.num_elements() for spec in specs], np.float64)
        self.rounds_at_random = any(spec.rounds_at_random for spec in specs)
        self.lazy_tables = [v.row for v in var_states if v.spec.lazy and _is_table(v)]
        self.runners: dict[Hashable, Any] = {}  # the cache of `_backends.choice`
        self._kinds = [x.shape for x in specs], [x.dtype.as_datatype_enum for x in specs]
        rounded = (v for v in var_states if {WEIGHT, AVERAGE} & v.spec.qspecs.keys())
        self._rounded = frozenset(var_state.row for var_state in rounded)
        self._copies: dict[int, Bucket] = {}

    def read(self, name: str) -> Scalar:
        return scalars.read(self.counters.variables[name])

    def lr_scales(self) -> Scalar:
        default = self.overrides.apply("lr_scale", 1.0)
        return counters.decode_scales(self.read(counters.LR_SCALES), default)

    def fits_exactly(self, gradients: Sequence[Any]) -> bool:
        """A quick test that eager gradients have their variables' shapes and dtypes."""
        return not self.var_states[0].spec.is_complex and compat.kinds_of(gradients) == self._kinds

    def constrained(self) -> list[int]:
        return [row for row, source in enumerate(self.sources) if source.constraint is not None]

    def post_updated(self) -> frozenset[int]:
        """The rows whose weights change after the update, so that their average must wait."""
        return self._rounded.union(self.constrained())

    def local(self) -> "Bucket":
        """The running replica's view, or outside a replica the first one's."""
        anchor = self.counters.variables[counters.LR_SCALES]
        own = views.local(anchor)
        if own is anchor:
            return self
        if id(own) not in self._copies:
            vectors = self.counters.local()
            self._copies[id(own)] = Bucket([each.local(vectors) for each in self.var_states])
        return self._copies[id(own)]
