"""`gradient_transformers`: a user's functions between the replicas' sum and the step."""

from collections.abc import Iterable, Sequence
from typing import Any

from tf_optim._base import views


def check(value: Any) -> list[Any]:
    if value is not None and not (isinstance(value, list | tuple) and all(map(callable, value))):
        raise ValueError(
            f"`gradient_transformers` must be a list of functions. Received: {value!r}"
        )
    return list(value or ())


def applied(
    functions: Any, grads: Sequence[Any], variables: Sequence[Any]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """No function sees a variable that has no gradient."""
    pairs = list(zip(grads, variables, strict=True))
    missing = [pair for pair in pairs if pair[0] is None]
    for function in check(functions):
        pairs = _checked_pairs(function, function([p for p in pairs if p[0] is not None]))
    return [pair[0] for pair in pairs + missing], [pair[1] for pair in pairs + missing]


def _checked_pairs(function: Any, result: Any) -> list[Any]:
    pairs = list(result) if isinstance(result, Iterable) else [result]
    if not all(
        isinstance(p, list | tuple) and len(p) == 2 and views.is_variable(p[1]) for p in pairs
    ):
        raise ValueError(
            f"The gradient transformer {function!r} must return (gradient, variable) pairs."
        )
    return pairs
