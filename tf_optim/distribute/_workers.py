"""What keeps the workers in step while they use files."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return strategy.extended.should_checkpoint if several else True


def all_equal(strategy: tf.distribute.Strategy, number: int) -> bool:
    """Whether every worker has this number. They all get the same answer."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return True

    def total(value: int) -> int:
        own = strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(value, tf.int64)
        )
        return int(strategy.reduce("SUM", own, None))

    return total(int(total(number) != number * strategy.num_replicas_in_sync)) == 0


@contextlib.contextmanager
def together(strategy: tf.distribute.Strategy, work: str) -> Iterator[None]:
    """No worker leaves this before all are done, and if one fails they all raise."""
    try:
        yield
    except tf.errors.UnavailableError:  # a worker is gone, and cannot be told
        raise
    except Exception:
        all_equal(strategy, 1)
        raise
    if not all_equal(strategy, 0):
        raise RuntimeError(f"Another worker failed to {work}. Its log has the cause.")
