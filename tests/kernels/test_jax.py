"""The handler of XLA's custom call under JAX. scripts/check_gpu.py builds it and runs this."""

import ctypes
import os

import numpy as np
import pytest

from tests.kernels import cases, checks
from tests.kernels.arrays import BFLOAT16, SUM_COUNT, Cpu

if "TF_OPTIM_TEST_JAX_HANDLERS" not in os.environ:
    pytest.skip("needs the handlers that are built for JAX", allow_module_level=True)

import jax

SCRATCH_BYTES = 1 << 22


class Xla:
    def run(self, phase, call):
        written = len(call.state) * (phase == "apply")
        arrays = [*call.state, *call.inputs, *call.settings]
        arrays = [a.view(jax.numpy.bfloat16) if a.dtype == BFLOAT16 else a for a in arrays]
        results = [((call.id_count, SUM_COUNT), np.float64), ((SCRATCH_BYTES,), np.uint8)]
        results += [(a.shape, a.dtype) for a in arrays[:written]]
        custom_call = jax.ffi.ffi_call(
            "tf_optim_step",
            [jax.ShapeDtypeStruct(*result) for result in results],
            input_output_aliases={k: 2 + k for k in range(written)},
        )
        counts = {"state_count": len(call.state), "setting_count": len(call.settings)}
        attributes = {"plan": call.plan, "apply": int(phase == "apply"), **counts}
        sums, _, *state = jax.jit(lambda *operands: custom_call(*operands, **attributes))(*arrays)
        for array, result in zip(call.state, state, strict=False):
            array[...] = np.asarray(result).view(array.dtype)
        return np.asarray(sums)


@pytest.fixture(scope="module", autouse=True)
def handlers():
    jax.config.update("jax_enable_x64", True)
    library, kind = ctypes.CDLL(os.environ["TF_OPTIM_TEST_JAX_HANDLERS"]), jax.default_backend()
    print("JAX", jax.__version__, "on", jax.devices()[0].device_kind)
    if kind == "gpu":
        packages = [os.fsencode(os.path.dirname(jax.__path__[0]))]
        say = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(print)
        assert not library.tf_optim_ask(
            b"search_for_nvrtc", (ctypes.c_char_p * 1)(*packages), 1, say
        )
    handler = jax.ffi.pycapsule(library[f"step_on_{kind}"])
    jax.ffi.register_ffi_target("tf_optim_step", handler, "CUDA" if kind == "gpu" else "cpu")


@pytest.mark.parametrize("rule", ["adam", "lamb", "adafactor"])
def test_matches_the_oracle(rule):
    checks.against_oracle(Xla(), cases.Case(rule, 1, narrow=False, shapes=[(5, 300)]))


@pytest.mark.parametrize(("slots", "floats"), [(np.float32, np.float32), (np.uint8, BFLOAT16)])
def test_each_format_matches_the_cpu(slots, floats):
    call = cases.plain_call("adam", slots, floats, True, shapes=[(500, 300), (3, 7)])
    own = call.copy()
    for _ in range(2):
        Xla().run("apply", own)
        Cpu().run("apply", call)
    checks.assert_same_bits(own.state, call.state, call.plan)


def test_sparse_rows_skip_the_padding():
    padding = [2**63 - 1] * 2
    call = checks.call_with_ids("sparse lazy", [3, 3, 17, *padding], [0, 2, 1, *padding])
    Xla().run("apply", call)
    expected = np.zeros_like(call.state[0])
    expected[3], expected[17] = -2, -1
    np.testing.assert_array_equal(call.state[0], expected)
