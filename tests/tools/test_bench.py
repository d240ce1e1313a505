import json

import pytest

from tf_optim._backends.native import library
from tf_optim._tools.bench import suites, timing, workloads
from tf_optim._tools.bench.contenders import Runner
from tf_optim._tools.cli import main


def test_minilm_has_the_documented_size():
    workload = workloads.minilm()
    assert (len(workload.shapes), round(workload.parameters / 1e5)) == (100, 226)


@pytest.mark.parametrize("name", suites.SUITES)
def test_our_contenders_step(name):
    """Stock Keras is left out, since tracing it takes most of a benchmark's time."""
    suite = suites.SUITES[name]
    skipped = ("Keras", "bitsandbytes", *(() if library.load().has_xla else ("XLA",)))
    contenders = [c for c in suite.contenders if not any(word in c.name for word in skipped)]
    tiny = workloads.Workload([(128, 64)], 16 if name.startswith("sparse") else None)
    result = timing.run(suites.Suite("", lambda _: tiny, contenders), rounds=1, scale=1)
    assert {row.name for row in result.rows} | set(result.missing) == {c.name for c in contenders}
    assert not any("tf_optim" in name or "kernel" in name for name in result.missing)


def test_contenders_take_turns_and_a_missing_one_is_reported():
    calls = []

    def contender(name):
        return suites.Contender(name, lambda _: Runner(lambda: calls.append(name)))

    def missing(_):
        raise ImportError(name="peer")

    contenders = [contender("a"), suites.Contender("b", missing), contender("c")]
    result = timing.run(suites.Suite("", workloads.square, contenders), rounds=3, scale=1)
    turns = [name for name, last in zip(calls, [None, *calls], strict=False) if name != last]
    assert turns == ["a", "c"] * 4
    assert result.missing == {"b": "peer"}
    assert [(row.name, row.against) for row in result.rows] == [("a", "a"), ("c", "a")]


def test_only_graphs_are_spared_the_overhead(monkeypatch):
    monkeypatch.setattr(timing, "_seconds", lambda step: step())
    contenders = [
        suites.Contender("graph", lambda _: Runner(lambda: 5.0), in_graph=True),
        suites.Contender("peer", lambda _: Runner(lambda: 6.0)),
        suites.OVERHEAD._replace(set_up=lambda _: Runner(lambda: 2.0)),
    ]
    rows = timing.run(suites.Suite("", workloads.square, contenders), rounds=1, scale=1).rows
    assert [(row.ratio, row.net_ratio) for row in rows] == [(1, 1), (1.2, 2), (0.4, None)]


def test_the_command_writes_its_table_json_and_plot(tmp_path, capsys):
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    flags = ["--rounds=1", "--scale=0.001", f"--json={results}", f"--plot={plot}"]
    assert main.main(["bench", "sparse", *flags]) == 0
    assert "tf_optim, not lazy" in capsys.readouterr().out
    first = json.loads(results.read_text())["sparse"]["rows"][0]
    assert first["state_bytes_per_parameter"] == pytest.approx(8, abs=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_wide_suite_lists_the_worst_first(tmp_path, capsys):
    flags = ["--rounds=1", "--only=^(SGD|YellowFin), small", f"--json={tmp_path / 'wide.json'}"]
    assert main.main(["bench", "wide", *flags]) == 0
    ratios = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert (
        ratios == sorted(ratios)
        and len(json.loads((tmp_path / "wide.json").read_text())["wide"]) == 2
    )
    assert main.main(["bench", "wide", "--only=adma"]) != 0


def test_an_unknown_suite_is_named(capsys):
    assert main.main(["bench", "adma"]) != 0
    assert "adma" in capsys.readouterr().err
