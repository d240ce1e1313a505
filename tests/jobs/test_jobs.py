import pytest

from tests.jobs import generator, runner


@pytest.mark.parametrize("seed", range(42))
def test_a_job_agrees_with_its_twin(seed, mirrored_strategy):
    report = runner.failure_of(generator.draw(seed), mirrored_strategy)
    assert report is None, report


def test_a_fault_is_found_and_shrunk(monkeypatch):
    """The fault here is a load that loses the optimizer's state."""
    monkeypatch.setattr(runner.Run, "reload", lambda run, *_: run.optimizer.reset_state())
    kinds = "eager", "freeze", "eager", "reload", "flush", "eager"
    actions = tuple((kind, "head", "checkpoint", k) for k, kind in enumerate(kinds))
    job = generator.Job(
        "unbroken", "legacy", "Adam", {"use_ema": True}, (), None, ("tied",), actions
    )
    report = runner.failure_of(job, None)
    assert "options={}" in report and "traits=()" in report and "'freeze'" not in report
    assert report.count("'checkpoint'") == 3
