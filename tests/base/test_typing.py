"""Type checkers see the constructors' arguments and the package's names."""

import subprocess
import sys

import pytest

from tests.harness import ROOT

PROGRAM = """\
import tf_optim
tf_optim.AdamW(1e-3, state_dtype="int8")
tf_optim.legacy.SGD(0.1, momentum=0.9, groups=[tf_optim.Group("head", lr_scale=2.0)])
tf_optim.AdamW(weight_decy=.1)
tf_optim.Lambb
tf_optim.legacy.Adam(beta1=0.5)
tf_optim.Adam(amsgrad="yes")
"""


def test_mypy_accepts_what_is_right_and_rejects_what_is_misspelt(tmp_path):
    """In a process of its own, since mypy raises the recursion limit and retunes `gc`."""
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py", f"--cache-dir={tmp_path}"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line.split(":") for line in report.splitlines() if ": error:" in line]
    assert [int(number) for _, number, *_ in errors] == [4, 5, 6, 7], report
    assert 'did you mean "weight_decay"' in report
