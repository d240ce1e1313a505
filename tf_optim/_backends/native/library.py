"""Loads the op library for this TensorFlow, or says why it cannot, and how to get it back."""

import ctypes
import dataclasses
import functools
import json
import os
import pathlib
import re
import sys
from typing import Any

import tensorflow as tf

from tf_optim._backends.native import rebuild
from tf_optim._backends.native.core import Core
from tf_optim._base import compat

FOLDER = pathlib.Path(__file__).parent
HINT = rebuild.advice(FOLDER.parents[2])


@dataclasses.dataclass(frozen=True)
class Library:
    ops: Any = None
    core: Any = None  # a `Core`
    problem: str | None = None  # why `ops` is None
    built_for: str | None = None  # a TensorFlow version
    has_cuda: bool = False
    has_xla: bool = False
    cuda_failure: str | None = None  # why the GPU path was left out, unless that was asked for

    @property
    def why_no_cuda(self) -> str:
        return self.cuda_failure or "TF_OPTIM_CUDA was OFF"


def _interface(version: str) -> list[str]:
    """TensorFlow's C++ interface holds within a minor version, but not between nightly builds."""
    numbers = re.findall(r"\d+", version)
    return numbers if "dev" in version else numbers[:2]


def _package_folders() -> list[str]:
    """Where NVIDIA's packages may be. cc/cuda/toolchain.cc looks for NVRTC in them."""
    beside_tensorflow = os.path.dirname(tf.sysconfig.get_lib())
    on_path = [entry for entry in sys.path if entry and isinstance(entry, str)]
    return list(dict.fromkeys(map(os.path.abspath, [beside_tensorflow, *on_path])))


def _register_with_xla(shim: ctypes.CDLL) -> bool:
    if not hasattr(shim, "tf_optim_register_with_xla"):
        return False
    shim.tf_optim_register_with_xla.restype = ctypes.c_bool
    return shim.tf_optim_register_with_xla(compat.xla_ffi_api())


def open_library(folder: pathlib.Path) -> Library:
    record = folder / "build_info.json"
    if not record.exists():
        return Library(problem="the op library was not built")
    try:
        info = json.loads(record.read_text())
        if "failure" in info:
            return Library(problem=f"the op library was not built: {info['failure']}")
        paths = {version: folder / name for version, name in dict(info["shims"]).items()}
        has_cuda = info["cuda"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        return Library(problem=f"the op library's build record is unreadable ({error!r})")
    # Loading a library that was built for another version can crash the process.
    built_for = next((v for v in paths if _interface(v) == _interface(tf.__version__)), None)
    if built_for is None:
        return Library(
            problem=f"the op library was built for TensorFlow {', '.join(paths)}, "
            f"but this is TensorFlow {tf.__version__}"
        )
    try:
        ops, shim = tf.load_op_library(str(paths[built_for])), ctypes.CDLL(str(paths[built_for]))
        core, has_xla = Core(shim), _register_with_xla(shim)
    except (tf.errors.OpError, OSError, AttributeError) as error:
        return Library(problem=f"the op library does not load ({error})")
    if has_cuda:
        core.search_for_nvrtc(_package_folders())
    return Library(ops, core, None, built_for, has_cuda, has_xla, info.get("cuda_failure"))


@functools.cache
def load() -> Library:
    return open_library(FOLDER)
