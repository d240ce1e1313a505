"""The optimizers inside Addons' wrappers and its MultiOptimizer."""

from collections.abc import Mapping
from typing import Any

from tf_optim._keras import stock
from tf_optim._keras.identifiers import Identifiers
from tf_optim._keras.optimizer import Optimizer


def adopted(outer: Any, value: Any, custom_objects: Any = None) -> Any:
    """A tf_optim optimizer, from one, a stock one, a name or what `serialized` returned."""
    identifiers = Identifiers(outer._front_end)
    if isinstance(value, str):
        value = identifiers.get(value)
    elif isinstance(value, Mapping):
        value = identifiers.deserialize(value, custom_objects)
    elif not hasattr(value, "apply_gradients") or isinstance(value, type):
        raise TypeError(f"`optimizer` must be an optimizer, or the name of one. Got: {value!r}")
    if hasattr(value, "inner_optimizer"):
        raise ValueError("A `LossScaleOptimizer` goes around an optimizer of `addons`, not inside.")
    if not isinstance(value, Optimizer):
        value = stock.converted(value, {})
    if value._keras is not outer._keras:
        raise ValueError(
            f"The optimizer inside goes with `tf_optim.{value._front_end}`, and so must the one "
            f"around it: take that from `tf_optim.{value._front_end}.addons`."
        )
    return value


def serialized(optimizer: Any) -> dict[str, Any]:
    return {"class_name": optimizer._registered_name(optimizer), "config": optimizer.get_config()}
