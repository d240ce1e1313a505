"""Builds the stand-ins into a folder, and prints the variables that make a process use them.

python tests/kernels/emulation/build.py FOLDER [COMPILER FLAGS...]
"""

import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
NVRTC = "stand-in-nvrtc.so.12"  # not a name that the search could find
# The compiler cannot see that a lane reads only those elements of a tile that it has set.
WARNINGS = "-Wall -Wextra -Wno-maybe-uninitialized -Werror"
FLAGS = f"-std=c++17 -shared -fPIC -ffp-contract=off -fno-strict-aliasing {WARNINGS}"


def build(folder: Path, *flags: str) -> dict[str, str]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.so"):
        old.unlink()
    for name in ("compile.sh", "device.h"):
        shutil.copy(HERE / name, folder)
    (folder / "flags.txt").write_text(" ".join([FLAGS, *flags]))
    (folder / "nvrtc.txt").write_text("12 5 70 75 80 86 89 90")
    compiler = ["g++", f"@{folder}/flags.txt", f"-I{ROOT}"]
    driver = [HERE / "driver.cc", HERE / "grid.cc", ROOT / "cc/cpu/parallel.cc", "-O1"]
    subprocess.run(
        [*compiler, *driver, "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"], check=True
    )
    nvrtc = [HERE / "nvrtc.cc", f'-DEMULATION_FOLDER="{folder}"', "-Wl,-Bsymbolic"]
    subprocess.run([*compiler, *nvrtc, "-o", folder / NVRTC], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "TF_OPTIM_NVRTC": str(folder / NVRTC),
        "TF_OPTIM_CACHE": str(folder / "cache"),
    }


if __name__ == "__main__":
    for name, value in build(Path(sys.argv[1]).resolve(), *sys.argv[2:]).items():
        print(f"{name}={value}")
