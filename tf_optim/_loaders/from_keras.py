"""Continues the run of a stock Keras optimizer."""

import dataclasses
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, views
from tf_optim._base.compat import STOCK_ARRAYS, StockState
from tf_optim._spec.selection import Exclusions
from tf_optim._state import snapshot, state
from tf_optim._state.layout import GRADIENT_SUM
from tf_optim._state.matching import Identity
from tf_optim._state.snapshot import Record, Snapshot
from tf_optim._step.loss_scale import Policy

_SHARED_ARGUMENTS = (
    *("name", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "decay"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency"),
    *("loss_scale_factor", "gradient_accumulation_steps"),
    *("gradient_aggregator", "gradient_transformers"),
)
# Off their defaults, these give the stock optimizer's state another meaning.
_FIXED_BY_STATE = ("rate_in_velocity", "factored", "factored_axes", "min_dim_size_to_factor")


def from_keras(optimizer: Any, **overrides: Any) -> Any:
    """Returns a tf_optim optimizer that goes on where a stock one stands, which stays as it is.

    It takes over the settings, the slots, the average, a partly accumulated gradient, the
    exclusions from weight decay and the number of updates. A stock `LossScaleOptimizer` becomes
    tf_optim's, with its scale.

    Under accumulation Keras 3 gives a schedule the number of micro-steps, and tf_optim the number
    of updates. Pass a `learning_rate` that is counted in updates to stay on the same curve.

    A Keras 3 optimizer gives one from `tf_optim.keras3`, built if it was. One from tf_keras gives
    one from `tf_optim.legacy`; it does not record its variables, so the state arrives with the
    first step, or with `build(model.trainable_variables)`.

    Args:
        optimizer: A stock Adam, AdamW, SGD, Adafactor, Adagrad, Ftrl, Lion or RMSprop, bare or in
            a stock `LossScaleOptimizer`.
        **overrides: Arguments of the new optimizer or its wrapper. `state_dtype="int8"` or
            `"bfloat16"` converts the state.
    """
    wrapper = optimizer if hasattr(optimizer, "inner_optimizer") else None
    stock = optimizer.inner_optimizer if wrapper else optimizer
    front_end = _front_end_of(stock)
    scaling = [field.name for field in dataclasses.fields(Policy)] if wrapper else []
    policy = {name: overrides.pop(name) for name in scaling if name in overrides}
    with replicas.scope_of(stock):
        cls = getattr(front_end, type(stock).__name__)
        sources = STOCK_ARRAYS[cls.__name__] | compat.STOCK_SHARED_ARRAYS
        held = compat.read_stock(stock, _kind(stock), [name for name, _ in sources.values()])
        ours = cls(**_arguments(stock, held, cls) | overrides)
        names = checks.regexes("var_names", held.undecayed_names)
        ours._recipe.replace(
            "exclusions", Exclusions(names=names, keys=frozenset(held.undecayed_keys))
        )
        _copy_state(held, _arrays_by_variable(stock, held, sources), ours)
        return _wrap(wrapper, front_end.LossScaleOptimizer, ours, policy) if wrapper else ours


def _front_end_of(stock: Any) -> Any:
    cls = type(stock)
    package, _, module = cls.__module__.partition(".")
    if package == "tf_optim":
        raise ValueError(f"This {cls.__name__} is a tf_optim optimizer already.")
    in_keras = package in ("keras", "tf_keras") and module.startswith("src.optimizers")
    if not in_keras or cls.__name__ not in STOCK_ARRAYS:
        raise ValueError(
            f"`from_keras` takes an instance of Keras's own {', '.join(STOCK_ARRAYS)}, and no "
            f"subclass, whose update may differ. Received: {stock!r}"
        )
    return front_ends.named("legacy" if package == front_ends.legacy_package() else "keras3")


def _kind(stock: Any) -> str:
    if hasattr(stock, "get_slot"):
        return "v2"
    return "keras3" if hasattr(stock, "stateless_apply") else "keras2"


def _arguments(stock: Any, held: StockState, cls: Any) -> dict[str, Any]:
    """Reads attributes, since `get_config` fails on a schedule that cannot be serialized."""
    arguments, known = {}, inspect.signature(cls).parameters
    for name in (*inspect.signature(type(stock).__init__).parameters, *_SHARED_ARGUMENTS):
        value = held.attributes.get(name)
        if value is not None and name in known:
            arguments[name] = float(value.numpy()) if views.is_variable(value) else value
    aggregator = arguments.get("gradient_aggregator")
    if getattr(aggregator, "__name__", None) == "all_reduce_sum_gradients":  # the default
        del arguments["gradient_aggregator"]
    return arguments


def _arrays_by_variable(stock: Any, held: StockState, sources: Any) -> dict[str, dict[str, Any]]:
    """These tensors share the variables' memory until the stock optimizer writes to them."""
    column = _kind(stock) == "v2"
    found = {
        key: {name: own.get(names[column]) for name, names in sources.items()}
        for key, own in held.arrays.items()
    }
    return {
        key: {name: tf.convert_to_tensor(v) for name, v in arrays.items() if v is not None}
        for key, arrays in found.items()
    }


def _copy_state(held: StockState, arrays: dict[str, dict[str, Any]], ours: Any) -> None:
    steps = held.attributes.get("gradient_accumulation_steps") or 1
    updates, micro_step = divmod(held.calls, steps)
    if held.calls:
        _check_state_fits(held, ours, bool(arrays), steps if micro_step else None)
        records = [
            Record(
                Identity(None, None, key=key),
                None,
                own,
                snapshot.entries_from_the_start(own.get(GRADIENT_SUM)),
            )
            for key, own in arrays.items()
        ]
        shared = {state.ITERATIONS: np.int64(updates), state.MICRO_STEP: np.int64(micro_step)}
        rules = [{"family": ours._recipe.rule.family, "first_rate": None}]
        ours._engine.load(Snapshot(rules, shared, records, from_stock=True))
    ours.build(held.variables)


def _check_state_fits(
    held: StockState, ours: Any, has_arrays: bool, unfinished_steps: int | None
) -> None:
    is_plain_sgd = ours._recipe.rule.family == "sgd" and not float(held.attributes["momentum"])
    if not has_arrays and not is_plain_sgd:
        raise ValueError(
            "The stock optimizer was restored but is not built, so its slots are still in the "
            "checkpoint. Build it, or let it take a step, before `from_keras`."
        )
    if unfinished_steps not in (None, ours._recipe.options.micro_steps):
        raise ValueError(
            "`gradient_accumulation_steps` cannot change while a gradient is partly accumulated. "
            "Convert the optimizer right after an update."
        )
    for name, parameter in inspect.signature(type(ours)).parameters.items():
        if name in _FIXED_BY_STATE and getattr(ours, name) != parameter.default:
            raise ValueError(f"The stock optimizer's state does not fit another `{name}`.")


def _wrap(stock: Any, cls: Any, inner: Any, policy: dict[str, Any]) -> Any:
    arguments = {name: getattr(stock, name) for name in ("initial_scale", "dynamic_growth_steps")}
    if not getattr(stock, "dynamic", True):
        return cls(inner, dynamic=False, **arguments | policy)
    ours = cls(inner, **arguments | policy)
    if hasattr(stock, "loss_scale"):
        scale, good_steps = stock.loss_scale, stock.dynamic_counter
    elif stock.built:
        scale, good_steps = stock.dynamic_scale, stock.step_counter
    else:
        return ours
    if "initial_scale" not in policy:
        replicas.assign(ours._dynamic_scale.scale, scale.numpy())
        replicas.assign(ours._dynamic_scale.good_steps, int(good_steps.numpy()))
    return ours
