"""Takes over the settings and the state of a stock optimizer."""

import inspect
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, compat, front_ends, replicas, scalars, views
from tf_optim._base.compat import STOCK_ARRAYS, StockState
from tf_optim._checkpoint import snapshot
from tf_optim._checkpoint.identity import VariableId
from tf_optim._checkpoint.snapshot import Record
from tf_optim._rules import muon, nadam, schedule_free
from tf_optim._state import counters, state
from tf_optim._state.spec import GRADIENT_SUM, make_spec

_SHARED_ARGUMENTS = (
    *("name", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "decay"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency"),
    *("loss_scale_factor", "gradient_accumulation_steps"),
    *("gradient_aggregator", "gradient_transformers", "exclude_from_weight_decay"),
)
_ADDONS = "tensorflow_addons.optimizers."
_Arrays = dict[str, dict[str, Any]]
_Entries = dict[str, dict[str, float]]
# Off their defaults, these give the stock optimizer's state another meaning.
_FIXED_BY_STATE = ("rate_in_velocity", "factored", "factored_axes", "min_dim_size_to_factor")
NOT_BUILT = (
    "The stock optimizer was restored but is not built, so its slots are still in the "
    "checkpoint. Build it, or let it take a step, before `from_keras`."
)


class Reading(NamedTuple):
    """A stock optimizer's state, beside one of ours that has its settings and no state yet."""

    ours: Any
    held: StockState
    arrays: _Arrays  # by a variable's key, and then by our name


def converted(stock: Any, overrides: Mapping[str, Any]) -> Any:
    """A tf_optim optimizer with the settings and the state of a bare stock one."""
    front_end_of(stock)
    with replicas.scope_of(stock):
        reading = read(stock, overrides)
        load(reading.ours, [reading])
        return reading.ours


def read(stock: Any, overrides: Mapping[str, Any]) -> Reading:
    front_end, name = front_end_of(stock), name_of(stock)
    cls = operator.attrgetter(name)(front_end)
    sources = STOCK_ARRAYS[name] | compat.STOCK_SHARED_ARRAYS
    held = compat.read_stock(stock, _kind(stock), [name for name, _ in sources.values()])
    ours = cls(**_arguments(stock, held, cls) | dict(overrides))
    names = checks.regexes("var_names", held.undecayed_names)
    ours._set_exclusions(names=names, keys=frozenset(held.undecayed_keys))
    return Reading(ours, held, _arrays_by_variable(stock, held, sources))


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("keras.src.", "tf_keras.src.", _ADDONS))


def name_of(stock: Any) -> str:
    """That of our class, within its front end. It is empty for a class from elsewhere."""
    cls = type(stock)
    return "addons." * cls.__module__.startswith(_ADDONS) + cls.__name__ if is_stock(cls) else ""


def front_end_of(stock: Any) -> Any:
    cls = type(stock)
    if cls.__module__.startswith("tf_optim."):
        raise ValueError(f"This {cls.__name__} is a tf_optim optimizer already.")
    if name_of(stock) not in STOCK_ARRAYS:
        raise ValueError(
            f"`from_keras` takes an instance of Keras's own {', '.join(STOCK_ARRAYS)}, or one of "
            "Addons' wrappers directly around them. It takes no subclass, whose update may differ. "
            f"Received: {stock!r}"
        )
    return front_ends.named(_kind(stock))


def variables_among(stock: Any, variables: Sequence[Any]) -> list[Any]:
    """Those that a stock optimizer has state for, in its own order."""
    held = compat.read_stock(stock, _kind(stock), ())
    by_key = {views.key_of(variable): variable for variable in variables}
    return held.variables or [by_key[key] for key in held.arrays if key in by_key]


def _kind(stock: Any) -> str:
    if hasattr(stock, "get_slot"):
        return "legacy"
    return "keras3" if hasattr(stock, "stateless_apply") else "keras2"


def _arguments(stock: Any, held: StockState, cls: Any) -> dict[str, Any]:
    """Reads attributes, since `get_config` fails on a schedule that cannot be serialized."""
    arguments, known = {}, inspect.signature(cls).parameters
    for name in (*inspect.signature(type(stock).__init__).parameters, *_SHARED_ARGUMENTS):
        value = held.attributes.get(name)
        is_record = name == "exclude_from_weight_decay" and _kind(stock) != "legacy"
        if value is not None and name in known and not is_record:
            arguments[name] = float(value.numpy()) if views.is_variable(value) else value
    aggregator = arguments.get("gradient_aggregator")
    if getattr(aggregator, "__name__", None) == "all_reduce_sum_gradients":  # the default
        del arguments["gradient_aggregator"]
    if "schedule_decay" in known:  # OptimizerV2's Nadam keeps it as `decay`
        kept = arguments.pop("decay", 1.0)
        arguments["schedule_decay"] = held.attributes.get("initial_decay", kept)
    return arguments


def _arrays_by_variable(stock: Any, held: StockState, sources: Any) -> _Arrays:
    """These tensors share the variables' memory until the stock optimizer writes to them."""
    column = _kind(stock) == "legacy"
    found = {
        key: {name: own.get(names[column]) for name, names in sources.items()}
        for key, own in held.arrays.items()
    }
    return {
        key: {name: tf.convert_to_tensor(v) for name, v in arrays.items() if v is not None}
        for key, arrays in found.items()
    }


def load(ours: Any, readings: Sequence[Reading]) -> None:
    """Gives `ours` the state of the optimizers that make it up, which have counted alike."""
    held = readings[0].held
    steps = held.attributes.get("gradient_accumulation_steps") or 1
    updates, micro_step = divmod(held.calls, steps)
    if held.calls:
        for reading in readings:
            _check_state_fits(*reading, steps if micro_step else None)
        records = [record for reading in readings for record in _records(reading, ours)]
        shared = {state.ITERATIONS: np.int64(updates), state.MICRO_STEP: np.int64(micro_step)}
        ours._load(snapshot.of_stock(ours._config.rule.family, shared, records))
    ours.build(held.variables)


def _records(reading: Reading, whole: Any) -> list[Record]:
    ours, held, arrays = reading
    rule = ours._config.rule
    entries = _TRANSLATIONS.get(rule.family, _as_it_is)(held, arrays, ours)
    return [
        Record(
            VariableId(None, None, key=key),
            None if rule.family == whole._config.rule.family else rule.state_kind,
            own,
            snapshot.entries_from_the_start(own.get(GRADIENT_SUM)) | entries.get(key, {}),
        )
        for key, own in arrays.items()
    ]


# These rewrite the arrays, and return entries of the counters by each variable's key.


def _as_it_is(held: StockState, arrays: _Arrays, ours: Any) -> _Entries:
    return {}


def _from_nadam(held: StockState, arrays: _Arrays, ours: Any) -> _Entries:
    product = held.attributes["m_cache" if "m_cache" in held.attributes else "u_product"]
    return {key: {nadam.CORRECTION: 1 - float(product.numpy())} for key in arrays}


def _from_muon(held: StockState, arrays: _Arrays, ours: Any) -> _Entries:
    """Keras routes by rank, so its state for some variables is of the other algorithm."""
    entries, paths, resolver = {}, [], ours._resolver
    memberships = resolver.memberships(held.variables, warn=False)
    for variable, own in zip(held.variables, memberships, strict=True):
        key, spec = views.key_of(variable), make_spec(0, variable, resolver.config_of(own))
        if "m" not in arrays[key]:
            continue
        if ("v" in arrays[key]) != ("v" in spec.arrays):
            arrays[key] = {n: a for n, a in arrays[key].items() if n not in ("m", "v")}
            entries[key] = {counters.FIRST_STEPS: counters.NOT_STARTED}
            paths.append(spec.path)
        elif "v" not in spec.arrays:
            arrays[key][muon.MOMENTUM.name] = arrays[key].pop("m")
    if paths:
        warnings.warn(
            f"tf_optim's Muon routes {paths} otherwise than Keras's, so their moments start "
            "afresh. `summary()` shows the routing, and a `Group` can set `orthogonalize`.",
            stacklevel=5,
        )
    return entries


def _from_schedule_free(held: StockState, arrays: _Arrays, ours: Any) -> _Entries:
    """Keras's weights are the plain mean of its fast iterates, as at a constant learning rate."""
    for variable in held.variables:
        own = arrays[views.key_of(variable)]
        if schedule_free.LEAD.name in own:
            own[schedule_free.LEAD.name] -= tf.convert_to_tensor(views.unwrap(variable))
    count = held.calls // (held.attributes.get("gradient_accumulation_steps") or 1)
    learning_rate = float(
        scalars.read(ours._evaluate(ours._lr_source(), count - int(ours._update_counter().numpy())))
    )
    learning_rate *= min(count / (ours.warmup_steps or 1), 1.0)
    sums = {schedule_free.PEAK: learning_rate, schedule_free.TOTAL: count * learning_rate**2}
    return dict.fromkeys(arrays, sums)


_TRANSLATIONS = {"nadam": _from_nadam, "muon": _from_muon, "schedule_free": _from_schedule_free}


def _check_state_fits(
    ours: Any, held: StockState, arrays: _Arrays, unfinished_steps: int | None
) -> None:
    is_plain_sgd = ours._config.rule.family == "sgd" and not float(held.attributes["momentum"])
    if not arrays and not is_plain_sgd:
        raise ValueError(NOT_BUILT)
    if unfinished_steps not in (None, ours._config.options.micro_steps):
        raise ValueError(
            "`gradient_accumulation_steps` cannot change while a gradient is partly accumulated. "
            "Convert the optimizer right after an update."
        )
    for name, parameter in inspect.signature(type(ours)).parameters.items():
        if name in _FIXED_BY_STATE and getattr(ours, name) != parameter.default:
            raise ValueError(f"The stock optimizer's state does not fit another `{name}`.")
