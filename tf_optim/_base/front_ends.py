"""Finds out which Keras this process uses."""

import functools
import importlib
import os
import types
from typing import Any

NAMES = ("keras3", "keras2", "legacy")


@functools.cache
def has_keras3() -> bool:
    version = importlib.import_module("keras").__version__
    release = tuple(map(int, version.split(".")[:2]))
    if (3, 0) <= release < (3, 7):  # they have other variables and counters
        raise ImportError(
            f"tf_optim needs Keras 3.7 or later, or Keras 2. This is Keras {version}."
        )
    return release >= (3, 0)


def legacy_package() -> str:
    return "tf_keras" if has_keras3() else "keras"


@functools.cache
def current() -> types.ModuleType:
    """`tf_optim.keras3` or `tf_optim.keras2`, whichever goes with `tf.keras`."""
    legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1") or not has_keras3()
    return named("keras2" if legacy else "keras3")


def named(name: str | None) -> types.ModuleType:
    """The front end that a `front_end` argument asks for. None follows `tf.keras`."""
    if name is None:
        return current()
    if name not in NAMES:
        raise ValueError(f"`front_end` must be one of {list(NAMES)}, or None. Received: {name!r}")
    return importlib.import_module(f"tf_optim.{name}")


def keras_of(model: object) -> Any:
    """The Keras package that a model was made with."""
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    return importlib.import_module("tf_keras" if "tf_keras" in packages else "keras")
