"""The very source that NVRTC gets, with its signature as constants, on a real or simulated GPU.

Each of these kernels must be compiled, so there are few. test_gpu.py has the breadth.
"""

import numpy as np
import pytest

from tests.kernels import arrays, cases, checks
from tests.kernels.arrays import BFLOAT16, Cpu, Gpu

pytestmark = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)


@pytest.mark.parametrize("rule", cases.RULES)
def test_matches_the_oracle(rule):
    checks.against_oracle(Gpu(), cases.Case(rule, 1, narrow=False, shapes=[(5, 300)]))


@pytest.mark.parametrize(
    ("slots", "floats", "extras"),
    [
        (np.float32, np.float32, False),
        (BFLOAT16, np.float16, True),
        (np.uint8, np.float32, False),
        (np.uint8, BFLOAT16, True),
    ],
)
def test_each_format_matches_the_cpu(slots, floats, extras):
    call = cases.plain_call("adam", slots, floats, extras, shapes=[(5, 300), (3, 7)])
    own = call.copy()
    for _ in range(2):
        Gpu().run("apply", own)
        Cpu().run("apply", call)
    checks.assert_same_bits(own.state, call.state, call.plan)


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_mixed_formats_match_the_cpu(seed):
    checks.gpu_against_cpu("amsgrad", seed, shapes=[(33, 70)])


def test_sparse_rows_match_the_cpu():
    checks.gpu_adds_repeats(np.float16, 100)
