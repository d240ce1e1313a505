"""Variables that share a rule, a device and a backend, and that arrived together."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends import choice, matrices
from tf_optim._backends.call import Batch, Runner
from tf_optim._backends.choice import Choice
from tf_optim._base import compat, views
from tf_optim._rules.custom import CustomRule
from tf_optim._rules.recipe import Recipe
from tf_optim._spec import roles
from tf_optim._spec.options import Options
from tf_optim._state import ledger
from tf_optim._state.layout import AVERAGE, GRADIENT_SUM, MARKS, WEIGHT, Layout
from tf_optim._state.member import Member
from tf_optim._step.rates import Overrides


def kind_of(variable: Any, layout: Layout) -> Hashable:
    """What the variables of a bucket have in common. One call takes any mix of state formats."""
    rule = layout.terms.recipe, layout.terms.rule.part
    return rule, views.unwrap(variable).device, _dtype(layout), layout.takes_gradient


def _dtype(layout: Layout) -> tf.DType:
    """As far as the choice of a backend goes."""
    if layout.is_complex:
        return tf.complex64 if layout.dtype == tf.float32 else tf.complex128
    return layout.compute_dtype


def _is_table(member: Member) -> bool:
    """As opposed to a kernel or a bias, whose gradient is dense anyway."""
    layout = member.layout
    is_regularised = layout.skip_zero_rows and getattr(member.source, "regularizer", None)
    return len(layout.shape) > 1 and bool(is_regularised or roles.is_embedding(layout.path))


def backend_for(device: str, layout: Layout) -> Choice:
    if isinstance(layout.terms.rule, CustomRule):
        return Choice(choice.PORTABLE)
    return choice.choose(layout.terms.options.backend, device, _dtype(layout))


class Bucket:
    """Everything about its members that a step needs, worked out once."""

    def __init__(self, recipe: Recipe, members: Sequence[Member]) -> None:
        first, layouts = members[0], [member.layout for member in members]
        self.recipe, self.members, self.ledger = recipe, list(members), first.ledger
        self.terms, self.takes_gradient = first.layout.terms, first.layout.takes_gradient
        self.overrides = Overrides(layouts)
        self.positions = np.array([layout.index for layout in layouts], np.float64)
        self.sizes = np.array(
            [layout.tensor_shape.num_elements() for layout in layouts], np.float64
        )
        self.rounds_at_random = any(layout.rounds_at_random for layout in layouts)
        rule, options = self.terms.rule, self.terms.options
        self.batch = Batch(self.members, len(members), rule, options, first.variable.device)
        self.lazy_tables = [m.row for m in members if m.layout.lazy and _is_table(m)]
        self.met_idle_rows = [False] * len(members)
        self.sources = [member.source for member in members]
        self._kinds = [x.shape for x in layouts], [x.dtype.as_datatype_enum for x in layouts]
        self._rounded = frozenset(
            member.row for member in members if {WEIGHT, AVERAGE} & member.layout.qspecs.keys()
        )
        self._runners: dict[Hashable, tuple[Choice, Runner]] = {}
        self._copies: dict[int, Bucket] = {}

    def takes_as_they_are(self, gradients: Sequence[Any]) -> bool:
        """A quick test that eager gradients need none of the checks, one for each member."""
        return not self.members[0].layout.is_complex and compat.kinds_of(gradients) == self._kinds

    def staged(self) -> frozenset[int]:
        """The rows whose weights change after the update, so that their average must wait."""
        return self._rounded.union(
            k for k, v in enumerate(self.sources) if v.constraint is not None
        )

    def local(self) -> "Bucket":
        """The running replica's view, or outside a replica the first one's."""
        anchor = self.ledger.variables[ledger.LR_SCALES]
        own = views.local(anchor)
        if own is anchor:
            return self
        if id(own) not in self._copies:
            book = self.ledger.local()
            self._copies[id(own)] = Bucket(self.recipe, [m.local(book) for m in self.members])
        return self._copies[id(own)]

    def runner(self) -> tuple[Choice, Runner]:
        """XLA and an export may each need another backend."""
        return self._prepared(None, lambda: self.batch)

    def runner_of_rule(self, member: Member) -> Runner:
        """One that applies the bare rule to one member."""
        return self._prepared(member.row, functools.partial(self._bare, member))[1]

    def _prepared(self, row: int | None, batch: Any) -> tuple[Choice, Runner]:
        key = row, compat.in_xla(), compat.in_export()
        if key not in self._runners:
            chosen = backend_for(self.batch.device, self.members[0].layout)
            self._runners[key] = chosen, matrices.prepare(chosen.backend, batch())
        return self._runners[key]

    def _bare(self, member: Member) -> Batch:
        layout = dataclasses.replace(member.layout, accumulates=False, average_dtype=None)
        arrays = {n: a for n, a in member.arrays.items() if n not in (GRADIENT_SUM, MARKS, AVERAGE)}
        bare = dataclasses.replace(member, layout=layout, arrays=arrays)
        return self.batch._replace(members=[bare], options=Options(seed=self.batch.options.seed))
