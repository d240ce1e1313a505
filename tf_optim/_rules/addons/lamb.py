"""LAMB as it was published, and as Addons has it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tf_optim._base import checks
from tf_optim._base.frozen import FrozenList
from tf_optim._config.arguments import LearningRate, Live
from tf_optim._rules.base import Constructor, Rule
from tf_optim._rules.lamb import LambRule


@dataclasses.dataclass(frozen=True)
class PublishedLambRule(LambRule):
    """With Adam's bias-corrected m and v:

        u = m / (sqrt(v) + epsilon) + weight_decay * p
        p -= lr * norm(p) / norm(u) * u       # this trust ratio is 1 if either norm is 0

    The state is `m` and `v`: 8 bytes per parameter. A sparse gradient acts as if it were dense.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        weight_decay: The decay inside u.
        exclude_from_weight_decay: Patterns of paths that do not decay.
        exclude_from_layer_adaptation: Patterns of paths whose trust ratio is 1. If there are none,
            it starts as a copy of `exclude_from_weight_decay`.
    """

    pattern_settings = ("exclude_from_layer_adaptation",)
    title = "addons.LAMB"
    adjustable = ("beta_1", "beta_2", "weight_decay")
    owns_decay = True

    exclude_from_layer_adaptation: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(
            "exclude_from_layer_adaptation",
            lambda *given: FrozenList(checks.regexes(*given)) or None,
        )

    def for_variable(self, path: str, shape: tuple[int, ...], settings: Mapping[str, Any]) -> Rule:
        if any(re.search(pattern, path) for pattern in self.exclude_from_layer_adaptation or ()):
            return _Unadapted(**vars(self))
        return self


@dataclasses.dataclass(frozen=True)
class _Unadapted(PublishedLambRule):
    adapts = False
    part = "no trust ratio"


class LAMB(Constructor):
    """Addons' LAMB. Unlike `Lamb`, it has the decay inside the trust ratio.

    Examples:
        >>> optimizer = tf_optim.addons.LAMB(weight_decay=0.01, exclude_from_weight_decay=["bias"])
        >>> model.compile(optimizer, "mse")

    References:
        - You et al. 2019, Large Batch Optimization for Deep Learning: Training BERT in 76 minutes.
          arXiv:1904.00962
    """

    _rule: ClassVar[type[Rule]] = PublishedLambRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-6,
        weight_decay: Live = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        name: str = "LAMB",
        **options: Any,
    ) -> None:
        weight_decay = options.pop("weight_decay_rate", weight_decay)  # its older name
        exclude_from_layer_adaptation = exclude_from_layer_adaptation or exclude_from_weight_decay
        self._construct(locals())
