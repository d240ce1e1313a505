"""Continues the run of one of TensorFlow Addons' wrappers, and of the optimizers inside it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, front_ends, replicas, views
from tf_optim._keras import stock
from tf_optim._keras.addons import multi
from tf_optim._state.spec import AVERAGE

# With the type of each, since OptimizerV2 keeps a count in a float variable. Addons has already
# worked `num_updates` into `average_decay`.
_ARGUMENTS: dict[str, dict[str, type]] = {
    "Lookahead": {"sync_period": int, "slow_step_size": float},
    "SWA": {"start_averaging": int, "average_period": int},
    "MovingAverage": {"average_decay": float, "start_step": int, "dynamic_decay": bool},
    "MultiOptimizer": {},
}
_OF_THE_STEP = ("clipnorm", "clipvalue", "global_clipnorm", "gradient_transformers")


def is_wrapper(optimizer: Any) -> bool:
    return stock.name_of(optimizer) in [f"addons.{name}" for name in _ARGUMENTS]


def converted(wrapper: Any, overrides: Mapping[str, Any]) -> Any:
    name = type(wrapper).__name__
    cls = getattr(front_ends.named("legacy").addons, name)
    with replicas.scope_of(wrapper):
        held = compat.read_stock(wrapper, "legacy", ())
        arguments = {"name": held.attributes["name"]}
        for key, kind in _ARGUMENTS[name].items():
            value = held.attributes[key]
            is_stored = views.is_variable(value) or tf.is_tensor(value)
            arguments[key] = kind(value.numpy()) if is_stored else value
        if name == "MultiOptimizer":
            return _multi(cls, wrapper.optimizer_specs, arguments, overrides)
        return _averaging(cls, held, arguments, overrides)


def _split(overrides: Mapping[str, Any], inside: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    outer = {name: value for name, value in overrides.items() if name not in inside}
    return outer, {name: overrides[name] for name in inside}


def _averaging(
    cls: Any, held: compat.StockState, arguments: dict[str, Any], overrides: Mapping[str, Any]
) -> Any:
    own = {*arguments, "num_updates", "ema_dtype", "ema_qspec"}
    outer, inside = _split(overrides, overrides.keys() - own)
    inner = held.attributes["optimizer"]
    handed_on = {name: held.attributes[name] for name in _OF_THE_STEP if held.attributes[name]}
    reading = stock.read(inner, handed_on | inside)
    ours = cls(reading.ours, **arguments | outer)
    if held.calls and not held.arrays:
        raise ValueError(stock.NOT_BUILT)
    # Addons' SWA holds zeros until its first snapshot. Ours then starts from the weights.
    has_average = held.calls > arguments.get("start_averaging", 0)
    for key, slots in held.arrays.items():
        arrays = reading.arrays.setdefault(key, {})
        if has_average:
            arrays[AVERAGE] = tf.convert_to_tensor(slots[compat.ADDONS_AVERAGES[cls.__name__]])
    stock.load(ours, [reading._replace(held=reading.held._replace(calls=held.calls))])
    return ours


def _multi(cls: Any, specs: Any, arguments: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    outer, inside = _split(overrides, set(filter(multi.belongs_inside, overrides)))
    inners = [spec["optimizer"] for spec in specs]
    readings = [stock.read(inner, inside) for inner in inners]
    counts = [reading.held.calls for reading in readings]
    if len(set(counts)) > 1:
        raise ValueError(
            f"The optimizers in this MultiOptimizer have taken {counts} steps, but tf_optim's "
            "keeps one count. Convert each by itself, or start a new `addons.MultiOptimizer`."
        )
    specs = [
        {"optimizer": reading.ours, "weights": spec["weights"]}
        for reading, spec in zip(readings, specs, strict=True)
    ]
    ours = cls(optimizer_specs=specs, **arguments | outer)
    stock.load(ours, readings)
    return ours
