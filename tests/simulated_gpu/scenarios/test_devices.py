"""The simulation itself: it computes what the CPU does, and notices what a GPU would refuse."""

import ctypes

import numpy as np
import pytest
import tensorflow as tf

from tests.simulated_gpu import controls
from tests.simulated_gpu.scenarios.common import GPUS, launches_on


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_stock_ops_run_on_each_gpu(gpu, xla):
    x = np.random.default_rng(0).normal(size=(5, 70)).astype("f")
    function = tf.function(
        lambda v: tf.reduce_sum(tf.tanh(v) @ tf.transpose(v), 1), jit_compile=xla
    )
    with tf.device(f"/GPU:{gpu}"), launches_on([gpu], "launch"):
        result = function(tf.Variable(x))
    assert result.device.endswith(f"GPU:{gpu}")
    np.testing.assert_allclose(result, (np.tanh(x) @ x.T).sum(1), rtol=1e-5)


class TestRefusals:
    LAUNCH_FAILED = 719
    STORE = b"""
        .visible .entry store(.param .u64 target) {
          ld.param.u64 %rd1, [target];
          st.global.u32 [%rd1], 7;
        }
    """

    @pytest.fixture
    def no_faults(self):
        before = controls.count("fault")
        yield
        assert controls.count("fault") == before + 1

    @pytest.fixture
    def cuda(self):
        """The driver, with a current context that the test may replace."""
        cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxPushCurrent_v2(context) == 0
        yield cuda
        cuda.cuCtxPopCurrent_v2(None)

    def allocate(self, cuda, gpu):
        address = ctypes.c_uint64()
        assert cuda.cudaSetDevice(gpu) == 0
        assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8)) == 0
        return address.value

    def store(self, cuda, address):
        module, kernel, target = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64(address)
        assert cuda.cuModuleLoadData(ctypes.byref(module), self.STORE) == 0
        assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"store") == 0
        arguments = ctypes.pointer(ctypes.pointer(target))
        return cuda.cuLaunchKernel(kernel, *[1] * 6, 0, None, arguments, None)

    @pytest.mark.parametrize("fault", ["a host address", "another GPU's memory", "misaligned"])
    def test_a_kernel_fails_on_a_bad_address(self, cuda, capfd, fault):
        host, other, own = np.zeros(2, "i"), self.allocate(cuda, 1), self.allocate(cuda, 0)
        bad = {"a host address": host.ctypes.data, "misaligned": own + 2}.get(fault, other)
        assert self.store(cuda, own) == 0
        assert self.store(cuda, bad) == self.LAUNCH_FAILED
        assert fault in capfd.readouterr().err
