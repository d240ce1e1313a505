"""The kernels of another architecture, under an emulator. scripts/check_aarch64.sh runs these."""

import os
import shlex
import subprocess

import numpy as np
import pytest

from tests.kernels import arrays, checks
from tests.kernels.arrays import Cpu, Served
from tests.kernels.cases import RULES, Case

COMMAND = os.environ.get("TF_OPTIM_TEST_SERVER")

pytestmark = pytest.mark.skipif(not COMMAND, reason="scripts/check_aarch64.sh builds its server")


@pytest.fixture
def server():
    pipe = subprocess.PIPE
    with subprocess.Popen(shlex.split(COMMAND), stdin=pipe, stdout=pipe) as process:
        yield process
    assert process.returncode == 0


@pytest.mark.parametrize("rule", RULES)
def test_matches_the_oracle(server, rule):
    for seed in range(4):
        checks.against_oracle(Served(server), Case(rule, seed, narrow=False))


# Each architecture has its own powf.
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "ftrl_power"])
def test_gives_the_bits_of_this_machine(server, rule):
    for seed in range(1, 5):
        checks.identical([Cpu(), Served(server)], Case(rule, seed, narrow=seed % 3 > 0))


def test_threads_give_the_same_bits(server):
    case = Case("amsgrad", 1, narrow=True, shapes=[(300, 257), (2, 33000), (1200, 64)])
    checks.identical([Cpu(), Served(server, threads=3)], case)


@pytest.mark.parametrize("slots", [np.uint8, arrays.BFLOAT16])
@pytest.mark.parametrize("rule", checks.SLOT_ARRANGEMENTS)
def test_blocks_give_the_bits_of_the_general_codecs(server, rule, slots):
    checks.blocks_against_elements(Served(server), rule, slots)


def test_denormals_are_flushed(server):
    call = checks.lone_call("adam", 32, np.float32, None)
    call.inputs[0][:] = 1e-20
    Served(server).run("apply", call)
    _, m, v = call.state
    assert m.all() and not v.view(np.uint32).any()
