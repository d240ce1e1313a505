"""What a library with CUDA kernels must offer, on a machine that may have no GPU."""

import json
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_optim

NATIVE = Path(tf_optim.__file__).parent / "_backends" / "native"
BUILD = json.loads((NATIVE / "build_info.json").read_text())

pytestmark = pytest.mark.skipif(BUILD.get("cuda") is False, reason="built without CUDA")


def imported_symbols():
    listing = subprocess.check_output(["nm", "-D", "-u", NATIVE / "libtf_optim_ops.so"], text=True)
    return [line.split()[-1] for line in listing.splitlines()]


@pytest.mark.parametrize("op", ["TfOptimMeasure", "TfOptimApply", "TfOptimScalars"])
def test_gpu_kernels_are_registered(op):
    # XLA registers its kernels when it first compiles something.
    tf.function(lambda x: x + 1, jit_compile=True)(tf.constant(1.0))
    by_device = {k.device_type: k for k in kernels.get_registered_kernels_for_op(op).kernel}
    assert list(by_device["GPU"].host_memory_arg) == ["state"] * (op != "TfOptimScalars")
    if tf.test.is_built_with_cuda():
        assert ("XLA_GPU_JIT" in by_device) == BUILD["xla"]
    else:  # tensorflow-cpu has no such device to list kernels for, but the library still names it
        assert any("DEVICE_GPU_XLA_JIT" in name for name in imported_symbols()) == BUILD["xla"]


def test_the_library_loads_with_no_driver_and_no_nvrtc():
    names = imported_symbols()
    assert names
    assert [name for name in names if name.lstrip("_").startswith(("cu", "nvrtc"))] == []
