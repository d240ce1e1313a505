"""Clipping by norm, and the clipping that a group's optimizer does for its own variables."""

import collections
import functools
import operator
from collections.abc import Mapping

from tf_optim._backends.call import CLIPPED_SQUARES, Settings
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._step.bucket_step import BucketStep


def scale_to(limit: float, sums: Scalar) -> Scalar:
    """The factor that keeps the norm of a gradient with these sums within `limit`."""
    return limit / scalars.maximum(sums[..., CLIPPED_SQUARES] ** 0.5, limit)


def _own_bound(step: BucketStep, name: str) -> float:
    return step.config.optimizer.options.bound(name) if step.config.optimizer_index else 0.0


def needs_norm(step: BucketStep) -> bool:
    return bool(_own_bound(step, "clipnorm") or _own_bound(step, "global_clipnorm"))


def with_own_clipvalue(step: BucketStep, settings: Settings) -> Settings:
    limit = _own_bound(step, "clipvalue")
    return settings._replace(clip_value=limit) if limit else settings


def own_scales(measured: Mapping[BucketStep, Scalar]) -> dict[BucketStep, Scalar]:
    """The global norm of a group's optimizer covers that optimizer's variables."""
    scales, together = {}, collections.defaultdict(list)
    for step, sums in measured.items():
        if limit := _own_bound(step, "clipnorm"):
            scales[step] = scale_to(limit, sums)
        elif limit := _own_bound(step, "global_clipnorm"):
            together[step.config.optimizer_index, limit].append(step)
    for (_, limit), steps in together.items():
        total = functools.reduce(operator.add, (scalars.total(measured[step]) for step in steps))
        scales |= dict.fromkeys(steps, scale_to(limit, total))
    return scales
