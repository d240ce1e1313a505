"""The settings and words of a plan that random cases leave out. cc/host/plan.h describes them."""

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays, cases, checks
from tests.kernels.arrays import BFLOAT16, SQUARES, Call, Cpu, Gpu

MISSING = np.zeros(0, np.float32)
no_gpu = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=no_gpu)])
def device(request):
    return Cpu() if request.param == "cpu" else Gpu()


def with_words(call, words):
    call = call.copy()
    call.plan = call.plan.replace("\n", f" {words}\n", 1)
    return call


def descent(plan, state, inputs, **settings):
    return Call(plan, state, inputs, [*arrays.common_settings(rate=1.0, **settings), 1.0])


def filled(*values):
    return [np.full((3, 100), value, np.float32) for value in values]


@pytest.mark.parametrize(("count", "means"), [(2, [4, 4]), ([8, 1], [1, 8])])
def test_the_mean_is_over_the_given_number_of_micro_steps(device, count, means):
    plan = "v2 variables=2 accumulate\nsgd id=0\nsgd id=1"
    call = descent(plan, filled(0, 0, 5, 5), filled(3, 3), micro_steps=count)
    for phase in ("measure", "apply"):
        assert device.run(phase, call)[:, SQUARES].tolist() == [300 * m**2 for m in means]
    checks.assert_same_bits(call.state, filled(-means[0], -means[1], 0, 0), call.plan)


def test_the_stream_and_not_the_id_selects_the_random_bits(device):
    def rounded(index, stream):
        weights = arrays.encode(np.ones((3, 100)), BFLOAT16)
        call = descent(f"v2 variables=3\nsgd id={index}", [weights], filled(0.001), stream=stream)
        device.run("apply", call)
        return call.state[0].tobytes()

    assert rounded(0, 2) == rounded(1, [0, 2, 0]) != rounded(0, 0)


@pytest.mark.parametrize("width", [1, 100, 700])
@pytest.mark.parametrize("words", ["", "lazy"])
def test_a_row_mask_says_which_rows_are_listed_whatever_their_values(device, words, width):
    mask = np.array([1, 0, 0, 1, 0, 1, 1], np.uint8)
    weights, *zeros = (np.full((7, width), value, np.float32) for value in (4, 0, 0, 0))
    halving_decay = [0, 0.1, 0.1, 1, 1e-3, 0, 0.5, 1]
    settings = [*arrays.common_settings(), *halving_decay]
    plan = f"v2 variables=1\naddons_adam id=0 row_mask {words}"
    device.run("apply", Call(plan, [weights, *zeros[:2]], [zeros[2], mask], settings))
    np.testing.assert_array_equal(weights, np.where(mask, 2, 4)[:, None] * np.ones(width))


@pytest.mark.parametrize("words", ["", "sparse", "sparse lazy"])
def test_a_missing_gradient_leaves_its_variable_out(device, words):
    plan = f"v2 variables=2 optional\nsgd id=0 average {words}\nsgd id=1"
    absent = [MISSING] + [np.zeros((0, 0), np.int64)] * 2 * bool(words)
    call = descent(plan, filled(4, 4, 1), absent + filled(1), weight_decay=0.5)
    for phase in ("measure", "apply"):
        assert device.run(phase, call)[:, SQUARES].tolist() == [0, 300]
    checks.assert_same_bits(call.state, filled(4, 1, 1), plan)


def test_under_accumulation_a_missing_gradient_is_zero(device):
    plan = "v2 variables=1 accumulate optional\nsgd id=0"
    call = descent(plan, filled(4, 6), [MISSING], action=arrays.ACCUMULATE)
    device.run("apply", call)
    checks.assert_same_bits(call.state, filled(4, 6), plan)
    call = descent(plan, call.state, [MISSING], micro_steps=2)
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


def test_a_gradient_may_be_missing_only_if_the_plan_says_so(device):
    with pytest.raises(ValueError, match="gradient must have shape"):
        device.run("apply", descent("v2 variables=1\nsgd id=0", filled(0), [MISSING]))


def test_a_plan_from_an_older_saved_model_is_refused_with_its_cure(device):
    with pytest.raises(ValueError, match=r"traced by tf_optim 0\.2 or older.*export"):
        device.run("apply", descent("v1 " + "variables=1\nsgd id=0", filled(0), filled(1)))
