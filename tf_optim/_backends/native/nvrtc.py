"""Tells the compiled libraries where to look for NVRTC. cc/cuda/toolchain.cc does the looking."""

import ctypes
import os
import pathlib
import sys
from typing import Any

import tensorflow as tf


def _package_folders() -> list[bytes]:
    beside_tensorflow = os.path.dirname(tf.sysconfig.get_lib())
    folders = [
        beside_tensorflow,
        *(entry for entry in sys.path if entry and isinstance(entry, str)),
    ]
    return list(dict.fromkeys(os.fsencode(os.path.abspath(folder)) for folder in folders))


def _tensorflows_cuda() -> int:
    """Its major version, or 0 in a build without CUDA."""
    major = str(tf.sysconfig.get_build_info().get("cuda_version", "")).partition(".")[0]
    return int(major) if major.isdecimal() else 0


def guide_op_library(path: pathlib.Path) -> None:
    folders = _package_folders()
    search = ctypes.CDLL(str(path)).tf_optim_search_for_nvrtc
    search.restype = None
    search((ctypes.c_char_p * len(folders))(*folders), len(folders), _tensorflows_cuda())


def guided_module() -> Any:
    """`tf_optim_kernels.cuda`, set to choose the same NVRTC as the op library."""
    from tf_optim_kernels import cuda

    cuda.search_for_nvrtc(_package_folders(), _tensorflows_cuda())
    return cuda
