"""Continues the run of a stock Keras optimizer."""

import dataclasses
import inspect
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, front_ends, views
from tf_optim._rules.base import Tensors
from tf_optim._state.layout import AVERAGE, COLUMN_MOMENT, GRADIENT_SUM, ROW_MOMENT
from tf_optim._step import replicas, state
from tf_optim._step.loss_scale import Policy

# For each class, our arrays: the list that holds them in Keras, and their slot in an OptimizerV2.
_Sources = dict[str, tuple[str, str | None]]
_ADAM: _Sources = {
    "m": ("_momentums", "m"),
    "v": ("_velocities", "v"),
    "vhat": ("_velocity_hats", "vhat"),
}
_ACCUMULATOR: _Sources = {"accumulator": ("_accumulators", "accumulator")}
_ARRAYS: dict[str, _Sources] = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": {"momentum": ("momentums", "momentum")},
    "Adafactor": {"v": ("_v", None), ROW_MOMENT: ("_r", None), COLUMN_MOMENT: ("_c", None)},
    "Adagrad": _ACCUMULATOR,
    "Ftrl": _ACCUMULATOR | {"linear": ("_linears", "linear")},
    "Lion": {"m": ("_momentums", None)},
    "RMSprop": {
        "v": ("_velocities", "rms"),
        "mean": ("_average_gradients", "mg"),
        "momentum": ("_momentums", "momentum"),
    },
}
_SHARED_ARRAYS: _Sources = {
    AVERAGE: ("_model_variables_moving_average", None),
    GRADIENT_SUM: ("_accumulated_gradients", None),
}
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
        ours = cls(**_arguments(stock, cls) | overrides)
        _copy_exclusions(stock, ours)
        _copy_state(stock, ours)
        return _wrap(wrapper, front_end.LossScaleOptimizer, ours, policy) if wrapper else ours


def _front_end_of(stock: Any) -> Any:
    cls = type(stock)
    package, _, module = cls.__module__.partition(".")
    if package == "tf_optim":
        raise ValueError(f"This {cls.__name__} is a tf_optim optimizer already.")
    in_keras = package in ("keras", "tf_keras") and module.startswith("src.optimizers")
    if not in_keras or cls.__name__ not in _ARRAYS:
        raise ValueError(
            f"`from_keras` takes an instance of Keras's own {', '.join(_ARRAYS)}, and no subclass, "
            f"whose update may differ. Received: {stock!r}"
        )
    return front_ends.named("legacy" if package == front_ends.legacy_package() else "keras3")


def _is_optimizer_v2(stock: Any) -> bool:
    return hasattr(stock, "_hyper")


def _arguments(stock: Any, cls: Any) -> dict[str, Any]:
    """Reads attributes, since `get_config` fails on a schedule that cannot be serialized."""
    if _is_optimizer_v2(stock):
        stock._create_hypers()  # runs a checkpoint's deferred restore
    held = vars(stock) | getattr(stock, "_hyper", {})
    arguments = {}
    for name in (*inspect.signature(type(stock).__init__).parameters, *_SHARED_ARGUMENTS):
        value = held.get(name, held.get("_" + name))
        if value is not None and name in cls._signature.parameters:
            arguments[name] = float(value.numpy()) if views.is_variable(value) else value
    aggregator = arguments.get("gradient_aggregator")
    if getattr(aggregator, "__name__", None) == "all_reduce_sum_gradients":  # the default
        del arguments["gradient_aggregator"]
    return arguments


def _copy_exclusions(stock: Any, ours: Any) -> None:
    pattern = getattr(stock, "_exclude_from_weight_decay_pattern", None)
    names = getattr(stock, "_exclude_from_weight_decay_names", None)
    ours._engine.exclusions.names = checks.regexes("var_names", pattern or names)
    ours._engine.exclusions.keys = set(getattr(stock, "_exclude_from_weight_decay", ()))


def _arrays_by_variable(stock: Any) -> dict[str, Tensors]:
    """These tensors share the variables' memory until the stock optimizer writes to them."""
    sources = _ARRAYS[type(stock).__name__] | _SHARED_ARRAYS
    if _is_optimizer_v2(stock):
        found = {
            key: {name: slots.get(slot) for name, (_, slot) in sources.items()}
            for key, slots in stock._slots.items()
        }
    else:
        lists = {name: getattr(stock, attribute, None) for name, (attribute, _) in sources.items()}
        if type(stock).__name__ == "Lion":  # tf_keras drops the underscore
            lists["m"] = lists["m"] or getattr(stock, "momentums", None)
        indices = getattr(stock, "_trainable_variables_indices", getattr(stock, "_index_dict", {}))
        found = {
            key: {name: arrays[index] for name, arrays in lists.items() if arrays}
            for key, index in indices.items()
        }
    return {
        key: {name: tf.convert_to_tensor(v) for name, v in arrays.items() if v is not None}
        for key, arrays in found.items()
    }


def _copy_state(stock: Any, ours: Any) -> None:
    engine = ours._engine
    calls = int((stock.iterations if _is_optimizer_v2(stock) else stock._iterations).numpy())
    steps = getattr(stock, "gradient_accumulation_steps", None) or 1
    updates, micro_step = divmod(calls, steps)
    if calls:
        arrays = _arrays_by_variable(stock)
        _check_state_fits(stock, ours, arrays, steps if micro_step else None)
        engine.store.inherited = arrays
        replicas.assign(engine.scalars[state.ITERATIONS], updates)
        replicas.assign(engine.scalars[state.MICRO_STEP], micro_step)
    ours.build(getattr(stock, "_trainable_variables", ()))


def _check_state_fits(
    stock: Any, ours: Any, arrays: dict[str, Tensors], unfinished_steps: int | None
) -> None:
    keeps_nothing = (
        _is_optimizer_v2(stock) and type(stock).__name__ == "SGD" and not stock._momentum
    )
    if not arrays and not keeps_nothing:
        raise ValueError(
            "The stock optimizer was restored but is not built, so its slots are still in the "
            "checkpoint. Build it, or let it take a step, before `from_keras`."
        )
    if unfinished_steps not in (None, ours._engine.options.micro_steps):
        raise ValueError(
            "`gradient_accumulation_steps` cannot change while a gradient is partly accumulated. "
            "Convert the optimizer right after an update."
        )
    for field in dataclasses.fields(ours._engine.rule):
        if field.name in _FIXED_BY_STATE and getattr(ours, field.name) != field.default:
            raise ValueError(f"The stock optimizer's state does not fit another `{field.name}`.")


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
