"""Each variable's weight decay in one call."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tf_optim._base import scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._step.buckets import Bucket

_chosen: contextvars.ContextVar[frozenset[str] | None] = contextvars.ContextVar(
    "decaying", default=None
)


@contextlib.contextmanager
def only(variables: Iterable[Any]) -> Iterator[None]:
    """In steps that this thread takes or traces, these variables decay and no others."""
    token = _chosen.set(frozenset(map(views.key_of, variables)))
    try:
        yield
    finally:
        _chosen.reset(token)


def of_members(bucket: Bucket, own: Scalar) -> Scalar:
    """`own` is the optimizer's setting, which groups and exclusions replace."""
    keys = _chosen.get()
    if keys is None:
        return bucket.overrides.apply("weight_decay", own)
    return scalars.select(np.array([views.key_of(v) in keys for v in bucket.sources]), own, 0.0)
