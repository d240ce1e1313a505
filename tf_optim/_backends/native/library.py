"""Loads the op library, or says why it cannot be used and how to get it back."""

import dataclasses
import functools
import json
import pathlib
import re
from typing import Any

import tensorflow as tf

from tf_optim._backends.native import nvrtc, rebuild

FOLDER = pathlib.Path(__file__).parent
HINT = rebuild.advice(FOLDER.parents[2])


@dataclasses.dataclass(frozen=True)
class Library:
    ops: Any = None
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


def open_library(folder: pathlib.Path) -> Library:
    path, record = folder / "libtf_optim_ops.so", folder / "build_info.json"
    if not path.exists() and not record.exists():
        return Library(problem="the op library was not built")
    try:
        info = json.loads(record.read_text())
        if "failure" in info:
            return Library(problem=f"the op library was not built: {info['failure']}")
        built_for, has_cuda, has_xla = str(info["tensorflow"]), info["cuda"], info["xla"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        return Library(problem=f"the op library's build record is unreadable ({error!r})")
    # Loading a library that was built for another version can crash the process.
    if _interface(built_for) != _interface(tf.__version__):
        return Library(
            problem=f"the op library was built for TensorFlow {built_for}, "
            f"but this is TensorFlow {tf.__version__}",
            built_for=built_for,
        )
    try:
        ops = tf.load_op_library(str(path))
        if has_cuda:
            nvrtc.guide_op_library(path)
    except (tf.errors.OpError, OSError, AttributeError) as error:
        return Library(problem=f"the op library does not load ({error})", built_for=built_for)
    return Library(ops, None, built_for, has_cuda, has_xla, info.get("cuda_failure"))


@functools.cache
def load() -> Library:
    return open_library(FOLDER)
