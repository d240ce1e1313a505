"""Builds one manylinux wheel in dist/, with a shim for each minor version of TensorFlow.

It needs pip, auditwheel and micromamba, which fetches a compiler for an old glibc. libstdc++ is
linked statically, since a system with that glibc has one that is too old.
"""

import argparse
import os
import pathlib
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile

from build_support import native, target

VERSIONS = [f"2.{minor}" for minor in range(target.OLDEST[1], 23)]
GLIBC = "2.17"
MOST_BYTES = 15_000_000
BUILD = native.ROOT / "build" / "wheel"
PREBUILT = "TF_OPTIM_PREBUILT"  # tells setup.py the folder of these libraries
_FRAMEWORK = "libtensorflow_framework.so.2"
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def _toolchain() -> pathlib.Path:
    folder = BUILD / "toolchain"
    if not (folder / "bin" / "patchelf").exists():
        if not shutil.which("micromamba"):
            raise SystemExit("`make wheel` needs micromamba on the PATH, to fetch its compiler.")
        packages = ["gxx_linux-64=12", f"sysroot_linux-64={GLIBC}", "patchelf"]
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *packages], check=True)
    return folder / "bin"


def _unpacked(minor: str) -> target.TensorFlow:
    """The headers and the one library that a shim is built against."""
    folder = BUILD / f"tensorflow-{minor}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=BUILD) as work:
            wanted = [f"tensorflow-cpu=={minor}.*", "--python-version=3.11", "--only-binary=:all:"]
            subprocess.run([*_PIP, "download", "--no-deps", "--dest", work, *wanted], check=True)
            [path] = pathlib.Path(work).glob("*.whl")
            with zipfile.ZipFile(path) as archive:
                starts = "tensorflow/include/", f"tensorflow/{_FRAMEWORK}"
                archive.extractall(work, [n for n in archive.namelist() if n.startswith(starts)])
            (path.parent / "tensorflow" / "version.txt").write_text(path.name.split("-")[1])
            (path.parent / "tensorflow").rename(folder)
    return target.TensorFlow("tensorflow-cpu", (folder / "version.txt").read_text(), str(folder))


def _compile(versions: list[str], tools: pathlib.Path) -> pathlib.Path:
    tensorflows, flags = [*map(_unpacked, versions)], "-static-libstdc++ -s"
    native.compile_for(
        tensorflows,
        BUILD / "native",
        TF_OPTIM_CUDA="ON",
        TF_OPTIM_MODULE="OFF",
        CMAKE_CXX_COMPILER=tools / "x86_64-conda-linux-gnu-g++",
        CMAKE_SHARED_LINKER_FLAGS=flags,
        CMAKE_MODULE_LINKER_FLAGS=flags,
    )
    record, libraries = native.record_of(tensorflows, True), native.libraries_of(tensorflows)
    native.install(record, libraries, BUILD / "native", BUILD / "libraries")
    for name in libraries:  # the compiler adds its own folder
        library = BUILD / "libraries" / name
        subprocess.run([tools / "patchelf", "--set-rpath", "$ORIGIN", library], check=True)
    return BUILD / "libraries"


def _package(libraries: pathlib.Path, tools: pathlib.Path) -> pathlib.Path:
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {PREBUILT: str(libraries), "PATH": path}
    tag = f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
    with tempfile.TemporaryDirectory() as work:
        build = [*_PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work]
        subprocess.run([*build, native.ROOT], env=environment, check=True)
        [plain] = pathlib.Path(work).glob("*.whl")
        repair = [sys.executable, "-m", "auditwheel", "repair", "--only-plat", "--plat", tag]
        repair += ["--exclude", _FRAMEWORK, "--wheel-dir", f"{work}/checked", str(plain)]
        subprocess.run(repair, env=environment, check=True)
        [wheel] = pathlib.Path(work, "checked").iterdir()
        if wheel.stat().st_size > MOST_BYTES:
            raise SystemExit(f"The wheel has {wheel.stat().st_size} bytes, over {MOST_BYTES}.")
        (native.ROOT / "dist").mkdir(exist_ok=True)
        return pathlib.Path(shutil.copy(wheel, native.ROOT / "dist"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", metavar="2.N", help="by default, all")
    versions = parser.parse_args().versions
    if unknown := set(versions) - set(VERSIONS):
        parser.error(f"there are shims for {', '.join(VERSIONS)}, not for {', '.join(unknown)}")
    if platform.machine() != "x86_64":
        parser.error("the wheel is for x86-64. Elsewhere, run `pip install .`")
    BUILD.mkdir(parents=True, exist_ok=True)
    tools = _toolchain()
    wheel = _package(_compile([v for v in VERSIONS if v in (versions or VERSIONS)], tools), tools)
    print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
