"""`tf-optim doctor`, and what all commands share."""

import subprocess
import sys

import pytest
import tensorflow as tf
import tf_optim_kernels

from build_support.native import ROOT
from tf_optim._backends.native import library, selfcheck
from tf_optim._tools.cli import doctor
from tf_optim._tools.cli.main import main


def raising(error):
    def function(*args):
        raise error

    return function


def test_doctor_reports_a_working_install(capsys):
    assert main(["doctor"]) == 0
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    report = {label: text.strip() for label, text in lines.items()}
    assert report["TensorFlow"] == tf.__version__
    assert report["backend"].startswith("native")
    assert report["instruction set"].startswith(tf_optim_kernels.default_instruction_set())
    assert report["check CPU:0"].startswith("passed")


@pytest.mark.parametrize(
    "check",
    [
        lambda *_: 0.1,
        lambda *_: float("nan"),
        raising(tf.errors.InternalError(None, None, "broken")),
    ],
    ids=["differs", "nan", "raises"],
)
def test_doctor_fails_with_the_check(monkeypatch, capsys, check):
    monkeypatch.setattr(selfcheck, "largest_difference", check)
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_doctor_gives_the_cause_and_the_cure(monkeypatch, capsys):
    monkeypatch.setattr(library, "load", lambda: library.Library(problem="of a test"))
    assert main(["doctor"]) == 1
    assert f"portable, because of a test\n{library.CURE}" in capsys.readouterr().out


@pytest.mark.parametrize("words", [[], ["nurse"], ["doctor", "--fast"], ["train", "--steps=x"]])
def test_bad_usage_gets_one_line(capsys, words):
    with pytest.raises(SystemExit) as raised:
        main(words)
    assert raised.value.code == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("tf-optim") and "error: " in line


@pytest.mark.parametrize("error", [ValueError("bad\ninput"), FileNotFoundError("bad input")])
def test_bad_input_gets_one_line(monkeypatch, capsys, error):
    monkeypatch.setattr(doctor, "run", raising(error))
    assert main(["doctor"]) == 2
    assert capsys.readouterr().err == "tf-optim: error: bad input\n"


def test_help_does_not_load_tensorflow():
    script = "import sys, _tf_optim_launcher as m; sys.modules['tensorflow'] = None; m.main()"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], cwd=ROOT, text=True)
    assert all(command in output for command in ("train", "bench", "doctor"))
