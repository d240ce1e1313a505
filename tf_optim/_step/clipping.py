"""Clipping by norm, and the clipping that a group's optimizer does for its own variables."""

import collections
import functools
import operator
from collections.abc import Mapping

from tf_optim._backends.call import CLIPPED_SQUARES, Settings
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._step.turn import Turn


def scale_to(limit: float, sums: Scalar) -> Scalar:
    """The factor that keeps the norm of a gradient with these sums within `limit`."""
    return limit / scalars.maximum(sums[..., CLIPPED_SQUARES] ** 0.5, limit)


def _own_bound(turn: Turn, name: str) -> float:
    return turn.recipe.options.bound(name) if turn.bucket.terms.recipe else 0.0


def needs_norm(turn: Turn) -> bool:
    return bool(_own_bound(turn, "clipnorm") or _own_bound(turn, "global_clipnorm"))


def own(turn: Turn, settings: Settings) -> Settings:
    limit = _own_bound(turn, "clipvalue")
    return settings._replace(clip_value=limit) if limit else settings


def own_scales(measured: Mapping[Turn, Scalar]) -> dict[Turn, Scalar]:
    """The global norm of a group's optimizer covers that optimizer's variables."""
    scales, together = {}, collections.defaultdict(list)
    for turn, sums in measured.items():
        if limit := _own_bound(turn, "clipnorm"):
            scales[turn] = scale_to(limit, sums)
        elif limit := _own_bound(turn, "global_clipnorm"):
            together[turn.recipe, limit].append(turn)
    for (_, limit), turns in together.items():
        total = functools.reduce(operator.add, (scalars.total(measured[turn]) for turn in turns))
        scales |= dict.fromkeys(turns, scale_to(limit, total))
    return scales
