"""Lets a model train with copies of its optimizers, and then puts everything back."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tf_optim._base import compat, replicas, scalars
from tf_optim._keras import loss_scale, stock
from tf_optim._keras.config import FUNCTIONS
from tf_optim._keras.optimizer import Optimizer


def inside(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients")


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _holders(model: Any) -> Iterator[tuple[Any, str]]:
    """Each attribute of the model or its layers that is an optimizer, or a list or dict of them."""
    for held in map(vars, compat.sublayers(model)):
        for name, value in held.items():
            if not name.startswith("_self_") and any(map(_is_optimizer, _parts(value))):
                yield held, name


def optimizers_of(model: Any) -> list[Any]:
    found = (part for held, name in _holders(model) for part in _parts(held[name]))
    return list({id(part): part for part in found if _is_optimizer(part)}.values())


def copy_of(outer: Any, schedule: Any, model: Any) -> Any:
    """The optimizer, in any loss-scaling wrapper, with its state. A schedule replaces its own."""
    optimizer = inside(outer)
    with replicas.scope_of(optimizer):
        copy = type(optimizer).from_config(_without_functions(optimizer.get_config()))
        if isinstance(optimizer, Optimizer):
            for name in filter(optimizer._has_functions, FUNCTIONS):
                copy._set_setting(name, optimizer._get_setting(name))
            if optimizer._has_state_to_describe():
                copy._load(optimizer._snapshot())
            for each in (copy, *copy._resolver.group_optimizers) if schedule else ():
                each._set_setting("warmup_steps", 0)
        else:
            _copy_stock_state(optimizer, copy, model.trainable_variables)
        if schedule is not None:
            copy.learning_rate = schedule
        return copy if outer is optimizer else _wrapped_like(outer, copy)


def _without_functions(config: dict[str, Any], is_resolved: bool = False) -> dict[str, Any]:
    """A config has only their names, and warns of those that are not registered."""
    return {
        key: _without_functions(value, key == "resolved") if isinstance(value, dict) else value
        for key, value in config.items()
        if not (is_resolved and key in FUNCTIONS)
    }


def _copy_stock_state(optimizer: Any, copy: Any, variables: list[Any]) -> None:
    def state_of(own: Any) -> list[Any]:
        return own.variables() if callable(own.variables) else own.variables

    if int(optimizer.iterations.numpy()):
        variables = stock.variables_among(optimizer, variables)
        (copy._create_all_weights if hasattr(copy, "get_slot") else copy.build)(variables)
        copy.set_weights([variable.numpy() for variable in state_of(optimizer)])


def _wrapped_like(wrapper: Any, optimizer: Any) -> Any:
    config = {k: v for k, v in wrapper.get_config().items() if k != "inner_optimizer"}
    return type(wrapper)(optimizer, **config | {"initial_scale": loss_scale.current_scale(wrapper)})


@contextlib.contextmanager
def replaced(model: Any, copies: dict[int, Any]) -> Iterator[None]:
    """`copies` has a stand-in for each optimizer's id."""

    def swapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: swapped(part) for key, part in value.items()}
        return (
            list(map(swapped, value))
            if isinstance(value, list | tuple)
            else copies.get(id(value), value)
        )

    before = [(held, name, held[name]) for held, name in _holders(model)]
    try:
        for held, name, value in before:
            held[name] = swapped(value)
        yield
    finally:
        for held, name, value in before:
            held[name] = value


@contextlib.contextmanager
def with_a_new_trace(model: Any) -> Iterator[None]:
    """Of one step per call. The model's own trace and history come back afterwards."""
    names = ("train_function", "train_tf_function", "history", "stop_training")
    own = vars(model)
    kept, per_call = {name: own[name] for name in names if name in own}, model.steps_per_execution
    per_call = int(scalars.read(per_call or 1))
    own.update(train_function=None)
    try:
        if per_call > 1:
            model.steps_per_execution = 1
        yield
    finally:
        if per_call > 1:
            model.steps_per_execution = per_call
        for name in names:
            own.pop(name, None)
        own.update(kept)
