import os

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays, checks
from tests.kernels.arrays import Cpu
from tests.kernels.cases import RULES, Case

SETS = tf_optim_kernels.instruction_sets()


def test_every_rule_of_the_kernels_has_a_case():
    counts = {name: len(rule.coefficients(1)) for name, rule in RULES.items()}
    assert counts == {name: len(names) for name, names in tf_optim_kernels.rules().items()}


@pytest.mark.parametrize("rule", RULES)
def test_matches_the_oracle(rule):
    for seed in range(12):
        checks.against_oracle(Cpu(), Case(rule, seed, narrow=False))


@pytest.mark.parametrize("rule", RULES)
def test_instruction_sets_give_the_same_bits(rule):
    for seed in range(8):
        checks.identical([Cpu(name) for name in SETS], Case(rule, seed, narrow=seed % 3 > 0))


@pytest.mark.parametrize("rule", ["amsgrad", "yellowfin", "adafactor_momentum", "adam_rowwise"])
def test_threads_give_the_same_bits(rule):
    # A smaller job would stay on one thread.
    shapes = [(300, 257), (2, 33000), (1200, 64), (7, 3), (90, 20, 50)]
    devices = [Cpu(SETS[0], 1), *(Cpu(name, 2 + k) for k, name in enumerate(SETS))]
    for seed in range(3):
        checks.identical(devices, Case(rule, seed, narrow=seed > 0, shapes=shapes))


def test_threads_give_the_same_bits_on_many_small_factored_variables():
    """One thread takes a whole variable through its passes, unless there are many threads."""
    shapes = [(130, 140)] * 12 + [(0, 5), (7, 3)]
    for seed in range(2):
        case = Case("adafactor_momentum", seed, narrow=seed > 0, shapes=shapes)
        checks.identical([Cpu(threads=count) for count in (16, 1, 2)], case)


@pytest.mark.parametrize(
    "ids, order, message",
    [
        ([0, 40], [0, 1], "row id 40 is out of range"),
        ([-1, 2], [0, 1], "row id -1 is out of range"),
        ([1, 2], [0, 2], "order 2 is out of range"),
        ([2, 1], [0, 1], "not sorted"),
    ],
)
def test_bad_ids_are_refused_before_anything_is_written(ids, order, message):
    call = checks.call_with_ids("lazy", ids, order)
    with pytest.raises(ValueError, match=message):
        Cpu().run("apply", call)
    assert not call.state[0].any()


@pytest.mark.skipif(not os.environ.get("TF_OPTIM_TEST_HUGE"), reason="needs 9 GB of memory")
def test_a_variable_beyond_32_bit_offsets():
    size = 2**31 + 17
    weights, gradient = np.zeros(size, arrays.BFLOAT16), np.zeros(size, np.float16)
    places = [5, 2**31 - 1, 2**31, size - 1]
    gradient[places] = 1, 2, 3, 4
    settings = [*arrays.common_settings(rate=1.0), 1.0]
    call = arrays.Call("v2 variables=1\nsgd id=0", [weights], [gradient], settings)
    for phase in ("measure", "apply"):
        assert Cpu(threads=2).run(phase, call)[0, arrays.SQUARES] == 30
    assert arrays.decode(weights[places]).tolist() == [-1, -2, -3, -4]
    assert np.count_nonzero(weights) == len(places)
