"""The backend that calls a subclass's own methods, for each variable.

It is the portable backend up to the gradient that an update uses. The subclass then clips, decays
and updates, each by its own method or by the inherited one, and the average follows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_optim._backends.call import Batch, Call, Gradient, SparseRows
from tf_optim._backends.portable import backend as portable
from tf_optim._backends.portable.work import Work
from tf_optim._base import compat, scalars, views
from tf_optim._config.arguments import Pairs
from tf_optim._rules.custom import CustomRule
from tf_optim._state import storage

NAME = "hooks"


class Hooks(Protocol):
    """A subclass's methods, in the same form for every front end."""

    clips: bool  # whether `clip` takes the place of the step's own clipping

    def clip(self, pairs: Pairs) -> Pairs: ...

    def decay(self, variables: list[Any]) -> None: ...

    def update(self, pairs: Pairs) -> None: ...


class Part(NamedTuple):
    """One bucket's share of a step."""

    batch: Batch
    gradients: Sequence[Gradient]
    call: Call
    # For a bucket of a group's optimizer, whose rule the subclass has no say in.
    update: Callable[[Any, Any], None] | None


class _ListedWork(Work):
    """Works on the distinct rows of a sparse gradient, which is how a subclass expects it."""

    gradient: SparseRows

    def _load_raw(self) -> tf.Tensor:
        values, ids, order = self.gradient
        self.ids, segments = tf.unique(ids)
        rows = tf.cast(tf.gather(values, order), self.dtype)
        rows = tf.math.unsorted_segment_sum(rows, segments, tf.size(self.ids))
        return tf.ensure_shape(rows, (None, *self.spec.shape[1:]))

    def _find_listed_rows(self) -> None:
        return None


def apply(parts: Sequence[Part], hooks: Hooks, works: dict[str, Work]) -> list[tf.Tensor]:
    """Returns each part's sums. Meanwhile `works` has each variable's, under its key."""

    def update() -> list[tf.Tensor]:
        grouped = [
            [_work(w, part) for w in portable.entries(part.batch, part.gradients)] for part in parts
        ]
        works.update({views.key_of(w.var_state.source): w for own in grouped for w in own})
        squares = [[[portable.squares(w, w.unclipped())] for w in own] for own in grouped]
        sums = [portable.table(own, rows) for own, rows in zip(grouped, squares, strict=True)]
        by_key = {
            views.key_of(w.var_state.source): p
            for p, own in zip(parts, grouped, strict=True)
            for w in own
        }
        _update(works, by_key, hooks)
        return sums

    def accumulate() -> None:
        for part in parts:
            portable.accumulate(*part[:3])

    checks = [
        check for part in parts for check in portable.check_inputs(part.batch, part.gradients)
    ]
    with tf.control_dependencies(checks):
        return portable.act([part.batch for part in parts], parts[0].call, update, accumulate)


def _work(entry: tuple[Any, Gradient], part: Part) -> Work:
    var_state, gradient = entry
    plain = var_state.gate is None and not var_state.spec.accumulates
    kind = _ListedWork if plain and isinstance(gradient, SparseRows) else Work
    return kind(var_state, gradient, part.batch, part.call)


def _update(works: dict[str, Work], parts: dict[str, Part], hooks: Hooks) -> None:
    pairs = [(_final(work, hooks.clips), work.var_state.variable) for work in works.values()]
    if hooks.clips:
        pairs = [pair for pair in hooks.clip(pairs) if pair[0] is not None]
    kept = {key: _weights_to_keep(work) for key, work in works.items()}

    def update(pairs: Pairs) -> None:
        own = [pair for pair in pairs if parts[views.key_of(pair[1])].update is None]
        with compat.updating_own_copy():
            if own:
                hooks.decay([variable for _, variable in own])
                hooks.update(own)
        for gradient, variable in pairs:
            foreign = parts[views.key_of(variable)].update
            if foreign is not None:
                decay(works[views.key_of(variable)])
                foreign(gradient, variable)

    conditions = [_condition(works[views.key_of(variable)]) for _, variable in pairs]
    update([pair for pair, needs in zip(pairs, conditions, strict=True) if needs is True])
    for pair, needs in zip(pairs, conditions, strict=True):
        if needs is not True:
            scalars.when(needs, functools.partial(update, [pair]))
    for key, work in works.items():
        if kept[key] is not None:
            moves = storage.both(work.moving, work.open)
            storage.write(work.var_state.weight, kept[key], tf.logical_not(moves))
        portable.finish_update(work)


def _is_custom(work: Work) -> bool:
    return isinstance(work.batch.rule, CustomRule)


def _weights_to_keep(work: Work) -> tf.Tensor | None:
    """A built-in rule spares closed blocks and frozen variables by itself."""
    needed = _is_custom(work) and not isinstance(work, _ListedWork)
    return tf.convert_to_tensor(work.var_state.weight) if needed else None


def _condition(work: Work) -> Any:
    """Keeping a table's weights would copy it, so at learning rate 0 its update is left out."""
    if _is_custom(work) and isinstance(work, _ListedWork):
        return work.moving
    return True if work.present is None else work.present


def _final(work: Work, unclipped: bool) -> tf.Tensor | tf.IndexedSlices:
    g, spec = work.unclipped(), work.spec
    if not unclipped:
        g = work.clipped(g)
    ids = work.ids if isinstance(work, _ListedWork) else None
    if ids is None and work.live is not None:
        ids = tf.where(work.live)[:, 0]
        g = tf.gather(g, ids)
    elif ids is None and isinstance(work.gradient, SparseRows) and not spec.accumulates:
        ids = tf.unique(work.gradient.ids).y
        g = tf.gather(g, ids)
    g = views.from_pairs(g) if spec.is_complex else tf.cast(g, spec.dtype)
    return (
        g
        if ids is None
        else tf.IndexedSlices(g, ids, tf.constant([*work.var_state.source.shape], tf.int64))
    )


def decay(work: Work) -> None:
    """Decoupled weight decay, which comes before a subclass's update as it does in Keras."""
    if scalars.is_zero(work.own(work.call.settings.weight_decay)):
        return
    if isinstance(work, _ListedWork):  # decay reaches the rows that the rule does
        work = Work(work.var_state, work.gradient, work.batch, work.call)
    p = work.read_weights()
    work.write_weights(p - p * work.decay())
