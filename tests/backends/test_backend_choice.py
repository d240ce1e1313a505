"""What `backend="auto"` does on a GPU. A CPU stands in for it."""

import dataclasses

import pytest
import tensorflow as tf

from tests.harness import needs_xla
from tf_optim._backends import choice
from tf_optim._backends.native import library, selfcheck
from tf_optim._base import compat


@pytest.fixture
def checks(monkeypatch):
    """Pretends that there are two GPUs, of which the second computes wrongly."""
    made = []

    def largest_difference(device, compiled):
        made.append((device, compiled))
        return 0.0 if device == "/GPU:0" else float("nan")

    with_cuda = dataclasses.replace(library.load(), has_cuda=True, has_xla=True)
    monkeypatch.setattr(library, "load", lambda: with_cuda)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(selfcheck, "largest_difference", largest_difference)
    monkeypatch.setattr(choice, "_warned", set())
    selfcheck.failure_on_local_gpu.cache_clear()
    yield made
    selfcheck.failure_on_local_gpu.cache_clear()


def test_each_gpu_is_checked_once_and_a_failure_falls_back(checks):
    with pytest.warns(UserWarning, match="failed their check.*doctor") as caught:
        chosen = [choice.choose("auto", f"/GPU:{k}", tf.float32).name for k in (0, 1, 0, 1)]
    assert chosen == ["native", "portable"] * 2
    assert checks == [("/GPU:0", False), ("/GPU:1", False)]
    assert len(caught) == 1


def test_an_op_without_a_device_is_checked_on_the_first_gpu_as_it_will_run(checks, monkeypatch):
    monkeypatch.setattr(compat, "in_xla", lambda: True)
    assert choice.choose("auto", "", tf.float32).backend is choice.NATIVE
    assert checks == [("/GPU:0", True)]


@needs_xla
def test_the_check_can_run_under_xla():
    assert selfcheck.largest_difference("/CPU:0", compiled=True) <= selfcheck.TOLERANCE
