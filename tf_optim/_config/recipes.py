"""Groups that are read from a model's layers, under any Keras."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tf_optim._base import checks, compat, views
from tf_optim._config.grouping import Depth, FromModel, Group
from tf_optim._config.roles import KERNELS

_BIAS = re.compile(r"(^|_)bias(es)?(_|$)")


def layerwise_decay(matches: Any, rate: float) -> list[Group]:
    """Groups whose learning rates fall by a constant factor from the output towards the input.

    Call it after anything that adds variables, such as `enable_lora`. A subclassed model has its
    layers in the order in which it assigns them, so check the optimizer's `summary()`.

    Args:
        matches: A built model, or a list with one of `Group`'s matches for each depth, from the
            input to the output. In a model, each layer with weights is a depth. A nested model, or
            a layer that is mostly a stack of like blocks, gives a depth to each of its layers.
        rate: The last depth gets `lr_scale=1`, the one before it `rate`, then `rate**2`, and so on.

    Examples:
        >>> groups = tf_optim.layerwise_decay(model, 0.8)
        >>> [group.lr_scale for group in groups]
        [0.8, 1.0]
        >>> model.compile(tf_optim.AdamW(groups=groups), "mse")

    References:
        - Howard and Ruder 2018, Universal Language Model Fine-tuning for Text Classification.
          arXiv:1801.06146
    """
    rate = checks.number("rate", rate, at_least=0)
    if _is_layer(matches):
        named = _depths(_built(matches))
    elif isinstance(matches, str) or not isinstance(matches, Iterable):
        raise ValueError(
            f"`matches` must be a model, or a list with one match per depth. Got: {matches!r}"
        )
    else:
        named = [(None, match) for match in matches]
    return [
        Depth(match, lr_scale=rate ** (len(named) - 1 - depth), name=name)
        for depth, (name, match) in enumerate(named)
    ]


def norms_and_biases(model: Any) -> list[Any]:
    """The biases, and the gains and offsets of normalisation layers, frozen ones included.

    A vector that belongs to a layer class of your own counts too. The result serves as a `Group`'s
    match, and as `exclude_from_weight_decay`.

    Args:
        model: A built model or layer.

    Examples:
        >>> [tuple(variable.shape) for variable in tf_optim.norms_and_biases(model)]
        [(16,), (1,)]
    """
    return FromModel(v for layer, v in _parameters(model) if _is_norm_or_bias(layer, v))


def muon_groups(model: Any) -> list[Group]:
    """Groups that tell Muon which variables are linear maps, and which axes those map from.

    They cover dense, recurrent and convolution layers, any `EinsumDense` by its equation, LoRA
    factors, and the stacked kernels of a mixture of experts. Biases, norms, embeddings and
    depthwise filters get AdamW. Muon's own rules decide for any other variable of a layer class of
    your own. Its `exclude_layers` still applies, and is the place for the output layer.

    Args:
        model: A built model or layer.

    Examples:
        >>> model.compile(tf_optim.Muon(groups=tf_optim.muon_groups(model)), "mse")
    """
    matrices, others = collections.defaultdict[Any, Any](FromModel), FromModel()
    for layer, variable in _parameters(model):
        if len(variable.shape) < 2:
            continue
        if axes := _fan_in_axes(layer, variable):
            matrices[axes].append(variable)
        elif _is_stock(layer) or _is_norm_or_bias(layer, variable) or _is_a(layer, "Embedding"):
            others.append(variable)
    groups = [Group(own, fan_in_axes=axes, name="Muon") for axes, own in matrices.items()]
    return groups + [Group(others, orthogonalize=False, name="AdamW")] * bool(others)


def _is_layer(value: Any) -> bool:
    return any(base.__name__ == "Layer" for base in type(value).__mro__)


def _is_a(layer: Any, pattern: str) -> bool:
    """keras-hub's norms and embeddings have no base class in common with Keras's."""
    return any(re.search(pattern, base.__name__) for base in type(layer).__mro__)


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith(("keras.", "tf_keras."))


def _built(model: Any) -> Any:
    if not _is_layer(model):
        raise ValueError(f"`model` must be a Keras model or layer. Received: {model!r}")
    if not _all_parameters(model):
        raise ValueError(f"'{model.name}' has no weights yet. Build it, or call it on a batch.")
    return model


def _all_parameters(layer: Any) -> list[Any]:
    return [v for each in compat.sublayers(layer) for v in compat.own_parameters(each)]


def _parameters(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each variable once, with its layer."""
    seen = set()
    for layer in compat.sublayers(_built(model)):
        for variable in compat.own_parameters(layer):
            if views.key_of(variable) not in seen:
                seen.add(views.key_of(variable))
                yield layer, variable


def _name(variable: Any) -> str:
    return views.path_of(variable).rpartition("/")[2]


def _is_norm_or_bias(layer: Any, variable: Any) -> bool:
    is_wrapper = _is_a(layer, "^Wrapper$")  # as SpectralNormalization is
    if _BIAS.search(_name(variable)) or (_is_a(layer, "Norm") and not is_wrapper):
        return True
    return len(variable.shape) < 2 and not _is_stock(layer)


def _depths(model: Any) -> list[tuple[str | None, Any]]:
    """A variable that several layers share has the first one's depth."""
    found: list[tuple[str | None, Any]] = []
    seen: set[str] = set()
    for name, match, variables in _blocks(model):
        keys = set(map(views.key_of, variables))
        if not keys <= seen:
            found.append((f"depth_{len(found)}_{name}", FromModel([match])))
            seen |= keys
    return found


def _blocks(container: Any) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each depth's name, match and variables. The container's own variables come first."""
    if own := compat.own_parameters(container):
        yield container.name, own, own
    for layer in compat.child_layers(container):
        if _is_a(layer, "^Model$") or _is_stack(layer):
            yield from _blocks(layer)
        else:
            yield layer.name, layer, _all_parameters(layer)


def _is_stack(layer: Any) -> bool:
    children = list(filter(_all_parameters, compat.child_layers(layer)))
    kinds = collections.Counter(type(child) for child in children if compat.child_layers(child))
    count = max(kinds.values(), default=0)
    return count > 1 and 2 * count > len(children)


def _fan_in_axes(layer: Any, variable: Any) -> tuple[int, ...]:
    """Empty unless the variable is known to be a linear map."""
    name, rank = _name(variable), len(variable.shape)
    if _is_a(layer, "^Embedding$|Depthwise") or _is_norm_or_bias(layer, variable):
        return ()
    if _is_a(layer, "^EinsumDense$") and name == "kernel":
        return _contracted_axes(layer.equation)
    if _is_a(layer, "Dense$|Conv|Cell$") and (name in KERNELS or name.startswith("lora_kernel")):
        return tuple(range(rank - 1))
    return (1,) if rank == 3 and _is_a(layer, "Expert|Mo[eE]") else ()


def _contracted_axes(equation: str) -> tuple[int, ...]:
    """Those that the kernel sums over. Any before them count matrices, as heads may."""
    inputs, kernel, outputs = re.split(",|->", equation.replace("...", "").replace(" ", ""))
    summed = [k for k, letter in enumerate(kernel) if letter in inputs and letter not in outputs]
    if summed and summed[-1] == len(kernel) - 1:  # a transpose has the same update
        summed = [k for k, letter in enumerate(kernel) if letter not in inputs]
    after = kernel[summed[-1] + 1 :] if summed else ""
    is_block = after and summed == list(range(summed[0], summed[-1] + 1))
    is_shared = any(letter in inputs and letter in outputs for letter in after)
    return tuple(summed) if is_block and not is_shared else ()
