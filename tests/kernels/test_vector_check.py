"""scripts/check_vectors.py tells a loop that vectorised from one that did not."""

import pathlib
import platform
import shutil
import subprocess
import sys

import pytest

SCRIPT = pathlib.Path(__file__).parents[2] / "scripts" / "check_vectors.py"
SOURCE = """
namespace tf_optim::avx2 {
template <int kLag> void ApplyRule(float* p, int size) {
  for (int i = 1; i < size; ++i) p[i] = p[i - kLag] * 0.5f + 1;
}
template void ApplyRule<0>(float*, int);
template void ApplyRule<1>(float*, int);  // each element needs the one before
}
"""

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ["g++", "objdump"])),
    reason="the script reads x86-64 with objdump",
)


@pytest.mark.parametrize(("flag", "lags"), [("-mavx2", [1]), ("-msse2", [0, 1])])
def test_scalar_narrow_and_missing_loops_are_named(tmp_path, flag, lags):
    binary = tmp_path / "loops.so"
    command = ["g++", "-std=c++17", "-O3", flag, "-shared", "-xc++", "-", "-o", binary]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    result = subprocess.run([sys.executable, SCRIPT, binary], capture_output=True, text=True)
    assert result.returncode == 1
    assert [lag for lag in (0, 1) if f"avx2 ApplyRule<{lag}>: 0 vector" in result.stdout] == lags
    assert "avx2 Dot: not found" in result.stdout
    assert "avx2 ApplyRule: not found" not in result.stdout
