"""An optimizer's part in checkpoints, exports and configs."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tf_optim._base import compat, scalars, views
from tf_optim._checkpoint import messages, saving, trackables
from tf_optim._checkpoint.snapshot import Manifest, Snapshot
from tf_optim._keras import config as configs
from tf_optim._keras import stock_configs
from tf_optim._keras.base import OptimizerBase
from tf_optim._state.state import ITERATIONS, LEARNING_RATE
from tf_optim._step import local_accumulation


class SaveableOptimizer(OptimizerBase):
    _untracked: ClassVar[tuple[str, ...]]  # the stock base's attributes that checkpoints leave out
    _node: trackables.Node

    def _attach(self) -> None:
        super()._attach()
        self._store(_node=trackables.Node(self))

    def _saved_arrays(self) -> dict[str, tf.Variable]:
        self._get_state()
        return saving.arrays(self._restore)

    def _manifest(self) -> Manifest:
        self._get_state()
        return saving.describe(self._restore, self._resolver) | {"schedule": self._scheduled()}

    def _scheduled(self) -> list[float]:
        """The learning rate's schedule, if it has one, halfway through the run so far and now."""
        if not (tf.executing_eagerly() and scalars.is_schedule(self._config.initial_lr)):
            return []
        source, now = self._lr_source(), self._get_state().count(ITERATIONS)
        counts = [now // 2, now] if now and scalars.is_schedule(source) else []
        return [float(self._call_schedule(source, tf.constant(n, tf.int64))) for n in counts]

    def _snapshot(self) -> Snapshot:
        self._exchange_local_sums()
        return saving.in_memory(self._restore, self._resolver)

    def _exchange_local_sums(self) -> None:
        """Before a save, gives each replica what only the others have accumulated."""
        local_accumulation.make_whole(self._get_state().buckets)

    def _load(self, saved: Snapshot, restore: compat.Restore | None = None) -> None:
        postponed, hand_over = self._postponed, restore.add_ops if restore else None
        self._store(_postponed=())  # their build waits for this state too
        try:
            self._get_state()
            with self._creating_variables():
                self._restore.load(saved, self._resolver.configs, hand_over)
        finally:
            self._store(_postponed=postponed)
        if own := self._scheduled():
            is_other = saved.schedule and not np.allclose(own, saved.schedule, 1e-4, 0)
            if is_other or LEARNING_RATE in saved.shared:
                messages.schedule_continued(self._get_state().count(ITERATIONS), own[-1])

    def _has_state_to_describe(self) -> bool:
        return self._is_built or bool(self._restore.pending or self._restore.scale_requests)

    def _state_in_config(self) -> dict[str, Any]:
        """Enough to recognise the variables."""
        keys = "path", "shape", "fingerprint", "memberships"
        return {
            "variables": [{k: entry[k] for k in keys} for entry in self._manifest()["variables"]]
        }

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        own = {id(variable) for variable in self._get_state().variables.values()}
        # A list that holds part of the state would be restored by position.
        children = {
            name: child
            for name, child in compat.tracked(self).items()
            if name not in self._untracked and _holds_none_of(child, own)
        }
        if exporting:
            children |= {f"setting_{k}": v for k, v in enumerate(self._other_captures())}
        name = trackables.PREFIX + self._config.rule.family
        return children | {name: self._node.for_export if exporting else self._node}

    def _other_captures(self) -> list[tf.Variable]:
        """The variables that a traced step uses beside the state."""
        resolver, stats = self._resolver, self._restore.state.stats
        values = [*(stats.variables if stats else ()), *resolver.dynamic_group_lrs]
        optimizers = [self, *resolver.group_optimizers]
        for optimizer, settings in zip(optimizers, resolver.dynamic_settings, strict=True):
            values += [*settings.values(), *optimizer._hyper_variables.values()]
        return [views.unwrap(value) for value in values if views.is_variable(value)]

    def restored_child(self, name: str, children: Mapping[str, Any]) -> Any:
        if name.startswith(trackables.PREFIX):
            return self._node.receiver()
        if name in compat.V2Fields.COUNTERS_IN_CHECKPOINTS and name not in children:
            return self._node.stock_counter()
        return children.get(name)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Creates an optimizer from the result of `get_config`, its own or the stock class's."""
        values = configs.revived(cls, stock_configs.arguments_for(cls, config), custom_objects)
        resolved = values.pop("resolved", None)  # which a subclass's constructor may not take
        optimizer = cls(**values)
        if resolved:
            configs.take_up(optimizer, resolved, custom_objects)
        return optimizer


def _holds_none_of(child: Any, variables: set[int]) -> bool:
    if isinstance(child, Mapping | list | tuple):
        parts = child.values() if isinstance(child, Mapping) else child
        return all(_holds_none_of(part, variables) for part in parts)
    return id(views.unwrap(child)) not in variables
