"""The step under tf.distribute.

Gradients are summed first, and then every replica runs the whole step on its own copies. The step
is deterministic, so the replicas reach the same decisions and the same bits with no more
communication.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import compat, scalars, views


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def runs_elsewhere() -> bool:
    """Whether this process only hands out the steps."""
    strategy = tf.distribute.get_strategy()
    return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)


def in_replica() -> bool:
    """Whether this code runs inside `strategy.run`."""
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def in_new_thread(work: Callable[..., Any], *args: Any) -> Any:
    """A new thread is outside any graph, tape, export or strategy that the caller is in."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def on_each(variable: tf.Variable, work: Callable[[], None]) -> None:
    """Does `work` on every replica that holds `variable`, or only on the running one."""
    if in_replica() or not (views.is_mirrored(variable) or tf.distribute.has_strategy()):
        work()
    else:
        strategy = getattr(variable, "distribute_strategy", tf.distribute.get_strategy())
        strategy.run(tf.autograph.experimental.do_not_convert(work))


class Unanimous:
    """A strategy that can make Keras 3's LossScaleOptimizer see every replica's overflow."""

    agrees_on_overflow = False

    @contextlib.contextmanager
    def agreeing_on_overflow(self) -> Iterator[None]:
        self.agrees_on_overflow = True
        try:
            yield
        finally:
            self.agrees_on_overflow = False


def first_speaks_for_all() -> bool:
    strategy = tf.distribute.get_strategy()
    return count() == 1 or (isinstance(strategy, Unanimous) and strategy.agrees_on_overflow)


def decide_apart() -> bool:
    """Whether Keras 3's LossScaleOptimizer lets some replicas skip a step that the others take."""
    strategy = tf.distribute.get_strategy()
    is_whole = count() <= len(strategy.extended.worker_devices)
    return not is_whole or compat.never_merges()


def scope_of(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope of the strategy that a Keras optimizer was made in, unless one is active."""
    strategy = compat.strategy_of(optimizer)
    if tf.distribute.has_strategy() or strategy in (None, tf.distribute.get_strategy()):
        return contextlib.nullcontext()
    return strategy.scope()


def check_context(weight: tf.Variable) -> None:
    inside = tf.distribute.has_strategy()
    if tf.distribute.in_cross_replica_context() if inside else views.is_mirrored(weight):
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
    return compat.for_each_copy(create)


def assign(variable: tf.Variable, value: Any) -> list[tf.Operation | None]:
    """Assigns to every copy, also during `build`, which only the first replica runs."""
    copies = variable.values if views.is_mirrored(variable) else [variable]
    return [views.local(copy).assign(value, read_value=False) for copy in copies]


def copies_of(variables: Sequence[Any]) -> list[tf.Variable]:
    """Each replica's own."""
    held = [views.unwrap(variable) for variable in variables if views.is_variable(variable)]
    return [copy for v in held for copy in (v.values if views.is_mirrored(v) else [v])]


@contextlib.contextmanager
def values_kept(variables: Sequence[Any], on_host: bool = False) -> Iterator[None]:
    """Puts the values back. Unless `on_host`, each shares its variable's memory until a write."""
    copies = copies_of(variables)
    values = [np.copy(x) if on_host else x for x in map(views.stored_value, copies)]
    try:
        yield
    finally:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value, read_value=False)


def beside(variable: tf.Variable) -> contextlib.AbstractContextManager[Any]:
    """Places new variables with `variable`, which also keeps a partitioner from cutting them."""
    return tf.distribute.get_strategy().extended.colocate_vars_with(variable)


def total(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Sums each value over the replicas, also if they all hold the same tensor."""
    return combine([tf.identity(value) for value in values], [False] * len(values))


def combine(gradients: list[Any], take_largest: Sequence[bool]) -> list[Any]:
    """Sums each gradient over the replicas, or takes its elementwise maximum.

    As in stock Keras, a tensor that was made outside `strategy.run` counts once.
    """
    if count() == 1:
        return gradients
    context = tf.distribute.get_replica_context()
    combined, is_alone = list(gradients), len(context.strategy.extended.worker_devices) == 1
    by_dtype: dict[tf.DType, dict[int, Any]] = {}
    for k, (gradient, largest) in enumerate(zip(gradients, take_largest, strict=True)):
        if largest:
            combined[k] = tf.reduce_max(context.all_gather(gradient[None], 0), 0)
        else:  # a traced sum joins its terms into one tensor
            placed = tf.identity(gradient) if is_alone else gradient  # a collective needs a device
            by_dtype.setdefault(gradient.dtype, {})[k] = placed
    for terms in by_dtype.values():
        for k, summed in zip(terms, context.all_reduce("sum", [*terms.values()]), strict=True):
            combined[k] = summed
    return combined


def when_all(condition: Any, work: Callable[[], None]) -> None:
    """`if`, for work in which the replicas communicate. They must all have the same condition."""

    @tf.autograph.experimental.do_not_convert
    def merged(strategy: tf.distribute.Strategy, conditions: Any, works: Any) -> None:
        call = tf.autograph.experimental.do_not_convert(lambda own: own())

        def on_each() -> None:
            strategy.extended.call_for_each_replica(call, (works,))

        scalars.when(strategy.experimental_local_results(conditions)[0], on_each)

    tf.distribute.get_replica_context().merge_call(merged, (condition, work))


def shared_op() -> tf.Operation:
    """One op for all replicas, since the `cond` of tf_keras's wrapper cannot return one each."""
    return tf.no_op() if count() == 1 else compat.merged(tf.no_op)


def is_bystander(weight: tf.Variable) -> bool:
    """Whether another replica updates the one copy that all of them share."""
    if count() == 1 or views.is_mirrored(weight):
        return False
    return tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group) != 0
