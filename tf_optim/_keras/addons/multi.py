"""Addons' MultiOptimizer, as groups."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import tensorflow as tf

from tf_optim._base import scalars, spelling, views
from tf_optim._config import options as shared
from tf_optim._config.grouping import Group, Match
from tf_optim._keras import config
from tf_optim._keras.addons import inner as inners
from tf_optim._keras.addons.spellings import Addon
from tf_optim._rules.addons.unassigned import UnassignedRule
from tf_optim._rules.base import Rule

_OF_THE_WHOLE = ("seed", "backend", "warmup_steps", "gated", "param_qspec", "lr_map", "groups")


class MultiOptimizer(Addon):
    """Addons' MultiOptimizer: one step, in which each set of layers has its own optimizer.

    Examples:
        >>> body, head = model.layers
        >>> pairs = [(tf_optim.SGD(1e-4), body), (tf_optim.Adam(1e-2), head)]
        >>> model.compile(tf_optim.addons.MultiOptimizer(pairs), "mse")
    """

    _rule: ClassVar[type[Rule]] = UnassignedRule

    def __init__(
        self,
        optimizers_and_layers: Sequence[tuple[Any, Any]] | None = None,
        optimizer_specs: Sequence[Mapping[str, Any]] | None = None,
        name: str = "MultiOptimizer",
        **options: Any,
    ) -> None:
        if (optimizers_and_layers is None) == (optimizer_specs is None):
            raise RuntimeError("Give one of `optimizers_and_layers` and `optimizer_specs`.")
        pairs = _pairs(optimizers_and_layers, optimizer_specs)
        if not pairs:
            raise ValueError("A MultiOptimizer needs at least one optimizer.")
        for key in options.keys() & {"groups"}:
            raise ValueError(f"`{key}` belongs to the optimizers inside a MultiOptimizer.")
        made = _adopted(self, [optimizer for optimizer, _ in pairs], None)
        groups = [Group(match, optimizer=own) for own, (_, match) in zip(made, pairs, strict=True)]
        self._construct({"name": name, "options": options | {"groups": groups}})
        if len(self._sharing_iterations()) < len(made):
            warnings.warn(
                "A MultiOptimizer takes the settings of its optimizers, but not the state that "
                "they have from earlier steps. Their moments start afresh.",
                stacklevel=3,
            )

    def _sharing_iterations(self) -> list[Any]:
        optimizers = [group.optimizer for group in self._config.options.groups]
        return [o for o in optimizers if not o._is_built and not o._restore.pending]

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        super()._start_stock_base(_no_learning_rate, values)

    def _add_variables(self, variables: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        state = self._restore.state
        count = len(state.var_states)
        super()._add_variables(variables, *args, **kwargs)
        specs = [var_state.spec for var_state in state.var_states[count:]]
        if paths := [spec.path for spec in specs if spec.config.rule.only_groups]:
            warnings.warn(
                f"{spelling.listing(paths, 5)} belong to none of the MultiOptimizer's layers, so "
                "they are not trained. Freezing their layers would also save their gradients.",
                stacklevel=2,
            )

    def _check_options(self, options: shared.Options) -> None:
        super()._check_options(options)
        for name in options.off_default():
            if belongs_inside(name):
                raise ValueError(f"`{name}` belongs to the optimizers inside a MultiOptimizer.")

    @property
    def learning_rate(self) -> tf.Tensor:
        """The first optimizer's, for logs. Each optimizer has its own."""
        first = self._config.options.groups[0].optimizer
        return tf.cast(scalars.read(self._evaluate(first._lr_source())), tf.float32)

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._checked_learning_rate(learning_rate)

    lr = learning_rate

    def _checked_learning_rate(self, learning_rate: Any) -> Any:
        raise ValueError(
            "A MultiOptimizer has no `learning_rate` of its own. Set that of each optimizer in "
            "`optimizer_specs`, or scale them with `set_lr_scale`."
        )

    def _lr_source(self) -> Any:
        return lambda: self.learning_rate

    @property
    def optimizer_specs(self) -> list[dict[str, Any]]:
        """Each optimizer, with the paths of its weights and patterns that match them."""
        groups = self._config.options.groups
        return [_spec(group.optimizer, group.match) for group in groups]

    def __dir__(self) -> list[str]:
        # Keras 3 saves each optimizer that it finds here.
        return [name for name in super().__dir__() if name != "optimizer_specs"]

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        """An entry of `optimizer_specs`.

        Args:
            optimizer: The one for these layers.
            layers_or_model: A layer, a model or a list of layers.
        """
        return _spec(optimizer, layers_or_model)

    def get_config(self) -> dict[str, Any]:
        optimizers = self._resolver.group_optimizers
        specs = [
            {
                "optimizer": inners.serialized(spec["optimizer"]),
                "match": spec["match"],
                "number": optimizers.index(spec["optimizer"]) + 1,
            }
            for spec in self.optimizer_specs
        ]
        values = config.settings(self, ())
        del values["groups"]
        return {"name": self._own_name(), "optimizer_specs": specs, **values}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Creates an optimizer from the result of `get_config`, its own or Addons'."""
        specs, first = config["optimizer_specs"], dict[int, Any]()
        for k, spec in enumerate(specs):
            first.setdefault(spec.get("number", -k - 1), spec["optimizer"])
        made = dict(zip(first, _adopted(cls, list(first.values()), custom_objects), strict=True))
        specs = [{**s, "optimizer": made[s.get("number", -k - 1)]} for k, s in enumerate(specs)]
        return super().from_config({**config, "optimizer_specs": specs}, custom_objects)


def belongs_inside(option: str) -> bool:
    return option in shared.PER_VARIABLE and option not in _OF_THE_WHOLE


def _no_learning_rate() -> float:
    return 1.0


def _adopted(outer: Any, optimizers: Sequence[Any], custom_objects: Any) -> list[Any]:
    """One that is listed twice stays one."""
    distinct = {id(each): each for each in optimizers}
    made = {key: inners.adopted(outer, each, custom_objects) for key, each in distinct.items()}
    return [made[id(each)] for each in optimizers]


def _spec(optimizer: Any, match: Any) -> dict[str, Any]:
    paths = [views.path_of(variable) for variable in Match(match).owned()]
    return {"optimizer": optimizer, "weights": paths, "match": Match(match).as_patterns()}


def _pairs(pairs: Any, specs: Any) -> list[tuple[Any, Any]]:
    try:
        if specs is None:
            return [(optimizer, layers) for optimizer, layers in pairs]
        return [
            (spec["optimizer"], spec.get("match") or _exactly(spec["weights"])) for spec in specs
        ]
    except (TypeError, ValueError, KeyError, AttributeError):
        raise ValueError(
            "`optimizers_and_layers` takes (optimizer, layers) pairs, and `optimizer_specs` dicts "
            f'with an "optimizer" and the names of its "weights". Received: {pairs or specs!r}'
        ) from None


def _exactly(names: Sequence[str]) -> str:
    return f"^({'|'.join(re.escape(name.removesuffix(':0')) for name in names)})$"
