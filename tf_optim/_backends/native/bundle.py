"""One handle in place of many slots', since a function pays for each capture on every call.

cc/ops/bundle.h describes the variable. This file makes it as safe as its members' own handles: ops
on a member keep their order around the step, and an export takes the members along.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._backends.native import library
from tf_optim._base import compat

# A capture costs 3 microseconds a call, and a bundle about as much as 20 of them.
FEWEST_MEMBERS = 64

# For each graph, the members' handles by the id of the tensor that is their bundle there.
_members_in: weakref.WeakKeyDictionary[tf.Graph, dict[int, list[tf.Tensor]]]
_members_in = weakref.WeakKeyDictionary()


def is_worthwhile(count: int) -> bool:
    """Whether the trace that is being made should bundle this many variables."""
    return count >= FEWEST_MEMBERS and tf.compat.v1.executing_eagerly_outside_functions()


class Bundle:
    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        _order_around_bundles()
        with tf.init_scope():
            self._members = [variable.handle for variable in variables]
            self._eager = self._new()

    def _new(self) -> tf.Tensor:
        with tf.device(self._members[0].device):
            return library.load().ops.tf_optim_bundle(self._members)

    def handle(self) -> tf.Tensor:
        """The handle for where this is called, which it is again by each caller of a trace."""
        if tf.executing_eagerly() and compat.in_export():
            raise ValueError(
                "A concrete function with this optimizer's step cannot be saved as an attribute. "
                "Save the `tf.function` itself, with an `input_signature`."
            )
        if tf.executing_eagerly():
            return self._eager
        if compat.in_export():  # of a function that was traced before
            return self._new()
        for graph, tensor in compat.capture_at_each_call(id(self), self.handle):
            _members_in.setdefault(graph, {})[id(tensor)] = self._members
        return tensor


@functools.cache
def _order_around_bundles() -> None:
    compat.on_ordering(_add_bundled_members)


def _add_bundled_members(op: tf.Operation, reads: Any, writes: Any) -> bool:
    """An op that takes a bundle writes each member that the same graph uses by itself."""
    bundles, count = _members_in.get(op.graph), len(writes)
    for members in [bundles[id(t)] for t in writes if id(t) in bundles] if bundles else ():
        captured = {id(outside): inside for outside, inside in op.graph.captures}
        writes.update([captured[id(handle)] for handle in members if id(handle) in captured])
    return len(writes) > count
