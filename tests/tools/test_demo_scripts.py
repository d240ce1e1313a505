"""Short runs of the sparsity examples and of the benchmark that trains the demo model."""

import json
import math
import pathlib
import re
import runpy

import pytest

from tests.harness import needs_keras3

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def run(capsys):
    def run(script, *words):
        runpy.run_path(str(ROOT / script))["main"]([str(word) for word in words])
        return capsys.readouterr().out

    return run


def test_prune_demo(run, tmp_path):
    flags = ["--steps", 1, "--prune-steps", 2, "--sparsities", 0.75, "--output", tmp_path]
    assert "75.0% zeros" in run("examples/prune_demo.py", *flags)
    assert (tmp_path / "run_1" / "pruning.png").read_bytes().startswith(b"\x89PNG")


def test_large_embedding(run):
    printed = run("examples/large_embedding.py", "--rows", 50_000, "--width", 16, "--steps", 30)
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", printed).groups())
    assert after < before * 0.75
    listed, changed = re.search(r"(\S+) listed, (\S+) changed", printed).groups()
    assert listed == changed != "50,000"
    assert len(re.findall(r"Adagrad .* lazy, rowwise +200,000", printed)) == 2
    assert re.search(r"hidden/kernel .* AdamW .* int8", printed)


def test_state_quality(run, tmp_path):
    printed = run("benchmarks/state_quality.py", "--steps", 3, "--seeds", 1, "--output", tmp_path)
    curves = json.loads((tmp_path / "run_1" / "curves.json").read_text())
    losses = {name: runs[0]["held_out"][-1] for name, runs in curves.items()}
    assert len(set(losses.values())) == 3
    for name, loss in losses.items():
        assert loss == pytest.approx(losses["float32"], rel=0.01)
        assert f"| {name} | {loss:.4f} |" in printed
    assert (tmp_path / "run_1" / "state_quality.png").read_bytes().startswith(b"\x89PNG")


def test_large_table(run):
    printed = run("benchmarks/large_table.py", "--rows", 250_000, "--width", 8, "--rounds", 1)
    assert "| row-wise | 1 |" in printed and "| lazy | 8 |" in printed


def test_examples_use_public_names_only():
    for path in (ROOT / "examples").glob("*.py"):
        assert not re.search(r"tf_optim\S*(\.| import )_[a-z]|optimizer\._", path.read_text()), path


@needs_keras3
def test_time_to_loss_finds_the_best_settings_and_the_steps(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = runpy.run_path(str(ROOT / "benchmarks/time_to_loss.py"))
    best = script["tuned"](lambda s: abs(math.log(s.rate / 0.03)) + abs(s.momentum - 0.94))
    assert best == (0.032, 0.95)
    lengths, steps_to_reach = [25, 50, 100, 200], script["steps_to_reach"]
    for first in (0, 3):
        _, steps = steps_to_reach(lambda n: -math.log(n), -math.log(70), lengths, first)
        assert steps == pytest.approx(70)
    assert math.isnan(steps_to_reach(lambda n: 1.0, 0.5, lengths, 2)[1])
