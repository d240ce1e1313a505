"""The optimizers inside Addons' wrappers and its MultiOptimizer."""

import operator
from collections.abc import Mapping
from typing import Any

from tf_optim._base import front_ends, spelling
from tf_optim._keras import stock
from tf_optim._keras.optimizer import Optimizer


def adopted(outer: Any, value: Any, custom_objects: Any = None) -> Any:
    """A tf_optim optimizer, from one, a stock one, a name or what `serialized` returned."""
    if isinstance(value, str):
        value = _class_named(outer._front_end, value)()
    elif isinstance(value, Mapping) and {"class_name", "config"} <= value.keys():
        name = value.get("registered_name") or value["class_name"]
        cls = outer._registered_object(name, custom_objects) or _class_named(outer._front_end, name)
        config = dict(value["config"])
        if config.keys().isdisjoint({"resolved", "use_ema"}):  # so a stock OptimizerV2 wrote it
            config = stock.laziness_in_v2(cls.__name__, config.get("momentum", 0.0)) | config
        value = cls.from_config(config, custom_objects)
    elif not hasattr(value, "apply_gradients") or isinstance(value, type):
        raise TypeError(f"`optimizer` must be an optimizer, or the name of one. Got: {value!r}")
    if hasattr(value, "inner_optimizer"):
        raise ValueError("A `LossScaleOptimizer` goes around an optimizer of `addons`, not inside.")
    if not isinstance(value, Optimizer):
        value = stock.converted(value, stock.laziness(value))
    if value._front_end != outer._front_end:
        raise ValueError(
            f"The optimizer inside goes with `tf_optim.{value._front_end}`, and so must the one "
            f"around it: take that from `tf_optim.{value._front_end}.addons`."
        )
    return value


def serialized(optimizer: Any) -> dict[str, Any]:
    return {"class_name": optimizer._registered_name(optimizer), "config": optimizer.get_config()}


def classes(package: Any) -> dict[str, Any]:
    """A front end's optimizers. Addons' need their prefix only where another has the same name."""
    names = [*package.__all__, *(f"addons.{name}" for name in package.addons.__all__)]
    public = {name: operator.attrgetter(name)(package) for name in names if name != "Optimizer"}
    found = {n: c for n, c in public.items() if isinstance(c, type) and issubclass(c, Optimizer)}
    taken = set(map(str.lower, found))
    return found | {c.__name__: c for c in found.values() if c.__name__.lower() not in taken}


def _class_named(front_end: str, name: str) -> Any:
    known = classes(front_ends.named(front_end))
    return known[spelling.find("optimizer", name.replace("Addons>", "addons."), known)]
