"""Machines unlike the usual one, with the real NVRTC. scripts/check_simulated_gpu.sh runs these."""

import os
import subprocess
import sys

import pytest

from tests.simulated_gpu import build

NVRTC = os.environ.get("SIMULATED_GPU_NVRTC")

pytestmark = pytest.mark.skipif(not NVRTC, reason="it needs the simulated GPU that interprets PTX")

SCRIPT = """
from tf_optim_kernels import cuda
from tests.kernels import checks
from tests.simulated_gpu import controls

checks.gpu_against_cpu("adam", 1, shapes=[(7, 3)] * 70, alike=True)
print(controls.count("tf_optim_sweep on GPU 0"), cuda.Toolchain(cuda.architecture(0)).ptx)
"""


def run(**variables):
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | variables
    launches, ptx = subprocess.check_output(command, cwd=build.ROOT, env=environment).split()
    return int(launches), ptx == b"True"


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    """No stand-in is between tf_optim and NVRTC here."""
    machine = {"SIMULATED_GPU_ARCHITECTURES": "200", "SIMULATED_GPU_DRIVER": "13000"}
    launches, ptx = run(**machine, TF_OPTIM_NVRTC=NVRTC)
    assert launches > 0 and ptx


def test_the_oldest_driver_gets_tables_of_4_kb():
    (small_tables, _), (large_tables, _) = run(SIMULATED_GPU_DRIVER="12000"), run()
    assert small_tables > large_tables > 0
