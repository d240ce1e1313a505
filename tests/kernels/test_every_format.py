"""Each rule with each format of state and of weights, on a real or simulated GPU and on the CPU."""

import numpy as np
import pytest

from tests.kernels import arrays, cases, checks
from tests.kernels.arrays import BFLOAT16, Cpu, Gpu

pytestmark = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)

SLOTS = {"float32": np.float32, "bfloat16": BFLOAT16, "int8": np.uint8}
FLOATS = [np.float32, np.float16, BFLOAT16]
STEP = 1  # its position among the settings


def assert_alike(actual, expected, label):
    """Where float32 results differ in the last bit, a narrow format rounds a rare one apart."""
    if expected.dtype == np.float32:
        checks.assert_close(actual, expected, label)
        return
    codes = (array.view(f"u{array.itemsize}").astype(np.int64) for array in (actual, expected))
    apart = np.abs(np.subtract(*codes))
    assert apart.max() <= 1 and apart.mean() < 0.01, label


@pytest.mark.parametrize("slots", SLOTS)
@pytest.mark.parametrize("rule", cases.RULES)
def test_two_updates_match_the_cpu(rule, slots):
    # Each is a kernel to compile, so the weights' format and the extras take turns.
    number = list(cases.RULES).index(rule)
    turn = number + list(SLOTS).index(slots)
    floats, extras = FLOATS[turn % 3], (turn + number // 3) % 3 == 0
    call = cases.plain_call(rule, SLOTS[slots], floats, extras, shapes=[(5, 300), (3, 7)])
    for step in (1, 2):
        call.settings[STEP][...] = step
        call.inputs[0][...] = np.roll(call.inputs[0], 1)
        own, before = call.copy(), call.state[0].copy()
        Gpu().run("apply", own)
        Cpu().run("apply", call)
        assert (call.state[0] != before).any() and np.isfinite(arrays.decode(call.state[0])).all()
        if not rule.startswith(checks.INEXACT_ON_A_GPU):
            checks.assert_same_bits(own.state, call.state, call.plan)
            continue
        for k, (actual, expected) in enumerate(zip(own.state, call.state, strict=True)):
            assert_alike(actual, expected, f"array {k} after step {step}:\n{call.plan}")
