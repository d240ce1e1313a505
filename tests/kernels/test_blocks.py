"""The CPU's codecs for whole blocks give the bits of the general ones, which a GPU also uses."""

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays, cases, checks
from tests.kernels.arrays import Cpu

SETS = tf_optim_kernels.instruction_sets()


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("slots", [np.uint8, arrays.BFLOAT16])
@pytest.mark.parametrize("rule", checks.SLOT_ARRANGEMENTS)
def test_blocks_give_the_bits_of_the_general_codecs(rule, slots, name):
    checks.blocks_against_elements(Cpu(name), rule, slots)


@pytest.mark.parametrize("slots", [np.uint8, arrays.BFLOAT16])
def test_long_tiles_give_the_state_of_short_ones(slots):
    """A float32 average keeps a variable's tiles short."""
    size = 2 * 1024 + 256 + 7
    long, short = (checks.lone_call("adam", size, slots, average) for average in (None, np.float32))
    for step in (1, 2, 3):
        for call in (long, short):
            call.inputs[0][:] = np.random.default_rng(step).lognormal(sigma=step, size=size)
            call.settings[1][...] = step
            Cpu().run("apply", call)
    checks.assert_same_bits(long.state, short.state[:-1], long.plan)


@pytest.mark.parametrize("slots", [np.float32, np.uint8])
def test_many_strips_step_as_the_open_blocks_of_an_open_matrix(slots):
    """More strips than are listed at once, of several widths, in bands that are cut short."""
    rng = np.random.default_rng(0)
    rows, cols, height, width = 21, 32 * 150 + 5, 8, 32
    gate = (rng.random((3, 151)) < 0.5).astype(np.float32)
    gradient = rng.normal(size=(rows, cols)).astype(np.float32)

    def stepped(gate):
        state = [np.zeros((rows, cols), np.float32), np.zeros((rows, cols), slots)]
        state += [np.zeros(rows * 151, np.int16)] * (slots == np.uint8)
        plan = f"v2 variables=1\nmomentum id=0 gate={height}x{width}"
        settings = [*arrays.common_settings(), 0.9, -1, 1, 0]
        for _ in range(2):
            Cpu().run("apply", arrays.Call(plan, state, [gradient, gate], settings))
        return state[0]

    is_open = gate.repeat(height, 0).repeat(width, 1)[:rows, :cols] != 0
    everywhere = stepped(np.ones_like(gate))
    assert np.abs(everywhere + 2.9 * gradient).max() < (1e-5 if slots == np.float32 else 0.3)
    np.testing.assert_array_equal(stepped(gate), np.where(is_open, everywhere, 0))


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("floats", [arrays.BFLOAT16, np.float16])
@pytest.mark.parametrize("slots", [np.uint8, arrays.BFLOAT16])
def test_the_loop_over_pairs_gives_the_bits_of_the_general_stages(slots, floats, name):
    """A limit on the gradient's values sends a tile through the stages, even if none reaches it."""
    rng, size = np.random.default_rng(0), 2 * 1024 + 256 + 64 + 7
    scaled = {"gradient_scale": 0.3, "clip_scale": 0.7, "weight_decay": 0.1}
    for rule in sorted(cases.RULES.keys() - {*cases.ROWWISE, *cases.FACTORED}):
        start = cases.plain_call(rule, slots, floats, shapes=[(size,)])
        calls = start, start.copy()
        for step, settings in enumerate([{}, scaled, {}], 1):
            gradient, sums = arrays.encode(rng.normal(size=size) * 10.0**-step, floats), []
            for call, limit in zip(calls, (0, 1e30), strict=True):
                common = arrays.common_settings(step=step, clip_value=limit, **settings)
                own = arrays.Call(call.plan, call.state, [gradient], common)
                own.settings += call.settings[len(common) :]
                sums.append(Cpu(name).run("apply", own)[0, 0])
            checks.assert_same_bits(calls[0].state, calls[1].state, rule)
            np.testing.assert_allclose(*sums, rtol=1e-6)
