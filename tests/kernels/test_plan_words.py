"""The words of a plan's first line that move or add operands. cc/host/plan.h describes them."""

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays, cases, checks
from tests.kernels.arrays import BFLOAT16, SQUARES, Call, Cpu, Gpu

COMMON = len(arrays.common_settings())
MISSING = np.zeros(0, np.float32)
no_gpu = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=no_gpu)])
def device(request):
    return Cpu() if request.param == "cpu" else Gpu()


def with_words(call, words, *settings):
    """A copy, with those words in its plan and their settings after the common ones."""
    call = call.copy()
    call.plan = call.plan.replace("\n", f" {words}\n", 1)
    call.settings[COMMON:COMMON] = [np.array(setting, np.float64) for setting in settings]
    return call


def descent(plan, state, inputs, **settings):
    return Call(plan, state, inputs, [*arrays.common_settings(rate=1.0, **settings), 1.0])


def filled(*values):
    return [np.full((3, 100), value, np.float32) for value in values]


@pytest.mark.parametrize(("count", "means"), [(2, [4, 4]), ([8, 1], [1, 8])])
def test_counted_replaces_the_number_of_micro_steps(device, count, means):
    plan = "v1 variables=2 accumulate=4\nsgd id=0\nsgd id=1"
    call = with_words(descent(plan, filled(0, 5, 0, 5), filled(3, 3)), "counted", count)
    for phase in ("measure", "apply"):
        assert device.run(phase, call)[:, SQUARES].tolist() == [300 * m**2 for m in means]
    checks.assert_same_bits(call.state, filled(-means[0], 0, -means[1], 0), call.plan)


def test_streams_give_a_variable_the_random_bits_of_another_id(device):
    def rounded(index, *stream):
        weights = arrays.encode(np.ones((3, 100)), BFLOAT16)
        call = descent(f"v1 variables=3\nsgd id={index}", [weights], filled(0.001))
        call = with_words(call, "streams", *stream) if stream else call
        device.run("apply", call)
        return call.state[0].tobytes()

    assert rounded(0, 2) == rounded(1, [0, 2, 0]) == rounded(2)
    assert rounded(0) != rounded(2)


def test_the_count_comes_before_the_streams(device):
    plain = cases.plain_call("adam", np.uint8, BFLOAT16, extras=True)
    other = with_words(plain, "streams counted", 2, 1)
    other.plan = other.plan.replace("accumulate=2", "accumulate=9")
    plain.plan = plain.plan.replace("variables=1", "variables=2").replace("id=0", "id=1")
    for call in (plain, other):
        device.run("apply", call)
    checks.assert_same_bits(other.state, plain.state, other.plan)


@pytest.mark.parametrize("rule", ["amsgrad", "adafactor_momentum"])
def test_weights_first_only_moves_the_weights(device, rule):
    case = cases.Case(rule, 2, narrow=True, count=3)
    call, _ = case.call(arrays.UPDATE, 1)
    weights = [id(variable.weights) for variable in case.variables]
    order = np.argsort([id(array) not in weights for array in call.state], kind="stable")
    moved = with_words(call, "weights_first")
    moved.state = [moved.state[k] for k in order]
    for phase in ("measure", "apply"):
        np.testing.assert_array_equal(device.run(phase, moved), device.run(phase, call))
    checks.assert_same_bits(moved.state, [call.state[k] for k in order], moved.plan)


@pytest.mark.parametrize("words", ["", "sparse", "sparse lazy"])
def test_a_missing_gradient_leaves_its_variable_out(device, words):
    plan = f"v1 variables=2 optional\nsgd id=0 average {words}\nsgd id=1"
    absent = [MISSING] + [np.zeros((0, 0), np.int64)] * 2 * bool(words)
    call = descent(plan, filled(4, 1, 4), absent + filled(1), weight_decay=0.5)
    for phase in ("measure", "apply"):
        assert device.run(phase, call)[:, SQUARES].tolist() == [0, 300]
    checks.assert_same_bits(call.state, filled(4, 1, 1), plan)


def test_under_accumulation_a_missing_gradient_is_zero(device):
    plan = "v1 variables=1 accumulate=2 optional\nsgd id=0"
    call = descent(plan, filled(4, 6), [MISSING], action=arrays.ACCUMULATE)
    device.run("apply", call)
    checks.assert_same_bits(call.state, filled(4, 6), plan)
    call = descent(plan, call.state, [MISSING])
    assert device.run("measure", call)[0, SQUARES] == 300 * 3**2
    device.run("apply", call)
    checks.assert_same_bits(call.state, filled(1, 0), plan)


@pytest.mark.parametrize("rule", cases.RULES)
def test_coefficients_are_checked_by_name(device, rule):
    names = tf_optim_kernels.rules()[rule]
    call = cases.plain_call(rule)
    named = with_words(call, f"coefficients={','.join(names)}")
    wrong = with_words(call, f"coefficients={','.join([*names[:0:-1], 'other'])}")
    with pytest.raises(ValueError, match=f"{rule} takes the coefficients {','.join(names)}, got"):
        device.run("apply", wrong)
    for each in (call, named):
        device.run("apply", each)
    checks.assert_same_bits(named.state, call.state, named.plan)


@pytest.mark.parametrize(
    ("words", "gradient", "message"),
    [
        ("counted", filled(1), "needs 12 settings, got 11"),
        ("counted streams", filled(1), "expected from 12 to"),
        ("weights_first", [MISSING], "gradient must have shape"),
    ],
)
def test_operands_that_do_not_fit_the_words_are_refused(device, words, gradient, message):
    with pytest.raises(ValueError, match=message):
        device.run("apply", descent(f"v1 variables=1 {words}\nsgd id=0", filled(0), gradient))
