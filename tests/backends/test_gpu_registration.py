"""What a library with CUDA kernels must offer, on a machine that may have no GPU."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from tensorflow.python.framework import kernels

import tf_optim

NATIVE = Path(tf_optim.__file__).parent / "_backends" / "native"
BUILD = json.loads((NATIVE / "build_info.json").read_text())

pytestmark = pytest.mark.skipif(BUILD.get("cuda") is False, reason="built without CUDA")


def imported_symbols(pattern):
    listing = subprocess.check_output(["nm", "-D", "-u", *NATIVE.glob(pattern)], text=True)
    return [line.split()[-1] for line in listing.splitlines() if line.startswith(" ")]


@pytest.mark.parametrize("op", ["TfOptimMeasure", "TfOptimApply", "TfOptimScalars"])
def test_gpu_kernels_are_registered(op):
    by_device = {k.device_type: k for k in kernels.get_registered_kernels_for_op(op).kernel}
    assert list(by_device["GPU"].host_memory_arg) == ["state"] * (op != "TfOptimScalars")


def test_the_library_loads_with_no_driver_and_no_nvrtc():
    names = imported_symbols("*.so")
    assert names
    assert [name for name in names if name.lstrip("_").startswith(("cu", "nvrtc"))] == []


def test_the_core_needs_nothing_of_tensorflow():
    names = imported_symbols("libtf_optim_core.so")
    assert names
    assert [name for name in names if re.search("tensorflow|3tsl|4absl|3xla", name)] == []
