"""The step under tf.distribute.

Gradients are summed first, and then every replica runs the whole step on its own copies. The step
is deterministic, so the replicas reach the same decisions and the same bits with no more
communication.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import views


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def scope_of(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of the strategy that a Keras optimizer was made in, unless one is active."""
    strategy = optimizer._distribution_strategy  # which every stock class records
    if tf.distribute.has_strategy() or strategy in (None, tf.distribute.get_strategy()):
        return contextlib.nullcontext()
    return strategy.scope()


def check_context(weight: tf.Variable) -> None:
    outside = views.is_mirrored(weight) and not tf.distribute.has_strategy()
    if outside or tf.distribute.in_cross_replica_context():
        raise RuntimeError(
            "Under a distribution strategy, gradients must be applied inside `strategy.run`."
        )


def check_placement(weights: Sequence[tf.Variable], counter: tf.Variable) -> None:
    if any(views.is_mirrored(w) != views.is_mirrored(counter) for w in weights):
        raise ValueError(
            "The optimizer and all of its variables must be created in the same `strategy.scope()`."
        )


def initialized_locally(
    weight: tf.Variable, initial: Callable[[], tf.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """A scope in which each copy of a new variable starts from `initial` by itself.

    MultiWorkerMirroredStrategy would send the chief's copy to the other workers, with an op that
    takes neither 8-bit nor bfloat16 state.
    """

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        return next_creator(**kwargs | {"initial_value": initial})

    if not views.is_mirrored(weight):
        return contextlib.nullcontext()
    # Strategies have priority 100, and a lower one runs after them, once for each copy.
    return tf.compat.v1.get_default_graph()._variable_creator_scope(create, priority=50)


def assign(variable: tf.Variable, value: Any) -> None:
    """Assigns to every copy, also during `build`, which only the first replica runs."""
    for copy in variable.values if views.is_mirrored(variable) else [variable]:
        views.local(copy).assign(value, read_value=False)


def combine(gradients: list[Any], take_largest: Sequence[bool]) -> list[Any]:
    """Sums each gradient over the replicas, or takes its elementwise maximum."""
    if count() == 1:
        return gradients
    context = tf.distribute.get_replica_context()
    pairs = list(zip(gradients, take_largest, strict=True))
    terms = [g for g, largest in pairs if not largest]
    summed = iter(context.all_reduce("sum", terms) if terms else ())
    return [
        tf.reduce_max(context.all_gather(g[None], 0), 0) if largest else next(summed)
        for g, largest in pairs
    ]


def shared_op() -> tf.Operation:
    """One op for all replicas, since the `cond` of tf_keras's wrapper cannot return one each."""
    if count() == 1:
        return tf.no_op()
    strategy = tf.distribute.get_strategy()
    return tf.__internal__.distribute.interim.maybe_merge_call(lambda _: tf.no_op(), strategy)


def is_bystander(weight: tf.Variable) -> bool:
    """Whether another replica updates the one copy that all of them share."""
    if count() == 1 or views.is_mirrored(weight):
        return False
    return tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group) != 0
