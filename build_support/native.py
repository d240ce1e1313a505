"""Runs CMake. A failure is recorded for tf_optim to report, because pip hides a build's output."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from build_support import target

ROOT = pathlib.Path(__file__).resolve().parent.parent
# The same for every build, so that the next one is incremental.
BUILD = ROOT / "build" / f"native-{sysconfig.get_config_var('SOABI')}"
FOLDER = "tf_optim/_backends/native"
RECORD = f"{FOLDER}/build_info.json"
CORE = f"{FOLDER}/libtf_optim_core.so"
MODULE = f"tf_optim_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
_SWITCH_VALUES = {"1": "ON", "TRUE": "ON", "0": "OFF", "FALSE": "OFF"}


class BuildError(Exception):
    """Its text completes "the op library was not built: ..."."""


def _switch(name: str, *choices: str) -> str:
    """An environment variable's value. The first choice is the default."""
    given = os.environ.get(name) or choices[0]
    value = _SWITCH_VALUES.get(given.upper(), given.upper())
    if value not in choices:
        raise SystemExit(f"{name} must be one of {', '.join(choices)}, got {given!r}.")
    return value


def _version(tool: str) -> tuple[int, ...]:
    # A launcher that pip installed is on the path, but does not run inside build isolation.
    try:
        output = subprocess.run([tool, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, re.findall(r"\d+", output.stdout)[:2]))


def missing_tools() -> list[str]:
    needed = {"cmake": (3, 22), "ninja": (1, 10)}
    return [f"{tool}>={x}.{y}" for tool, (x, y) in needed.items() if _version(tool) < (x, y)]


def _cause(output: str) -> str:
    if re.search(r"No CMAKE_CXX_COMPILER could be found|environment variable CXX", output):
        return "no C++ compiler was found"
    if "is not able to compile a simple test program" in " ".join(output.split()):
        return "the compiler cannot build a test program"
    first_error = re.search(r"CMake Error.*(\n  .+)*|.*\b(error|fatal)\b.*", output)
    text = first_error[0] if first_error else output[-300:]
    return f"the build stopped at `{' '.join(text.split())[:300]}`"


def _run(*command: str) -> None:
    lines = []
    try:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
    except OSError as error:
        raise BuildError(f"{command[0]} does not run ({error.strerror})") from error
    if process.returncode:
        raise BuildError(_cause("".join(lines)))


def _pybind11_folder() -> pathlib.Path:
    """A lasting copy: pip unpacks pybind11 in a new place for every build."""
    try:
        import pybind11
    except ImportError as error:
        raise BuildError("pybind11 is not installed") from error
    copy = BUILD / f"pybind11-{pybind11.__version__}"
    shutil.copytree(
        pathlib.Path(pybind11.__file__).parent,
        copy,
        dirs_exist_ok=True,
        copy_function=lambda source, to: os.path.exists(to) or shutil.copy(source, to),
    )
    return copy / "share" / "cmake" / "pybind11"


def _shim(tensorflow: target.TensorFlow) -> str:
    return "libtf_optim_ops_{}_{}.so".format(*tensorflow.release)


def products_in(folder: pathlib.Path) -> list[str]:
    found = [*folder.glob(f"{FOLDER}/*.so"), folder / MODULE, folder / RECORD]
    return [str(path.relative_to(folder)) for path in found if path.exists()]


def compile_for(
    tensorflows: Sequence[target.TensorFlow], build: pathlib.Path, **settings: object
) -> None:
    """Leaves the libraries under `build`/lib. `settings` are CMake's."""
    # The cache remembers compilers and temporary paths. The objects outlive it.
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    settings["TF_OPTIM_TENSORFLOWS"] = ";".join(f"{t.version}={t.folder}" for t in tensorflows)
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    _run("cmake", "-G", "Ninja", "-S", str(ROOT), "-B", str(build), *definitions)
    _run("cmake", "--build", str(build))


def record_of(tensorflows: Sequence[target.TensorFlow], has_cuda: bool) -> dict[str, object]:
    """What Python checks before it loads a library."""
    return {"shims": {each.version: _shim(each) for each in tensorflows}, "cuda": has_cuda}


def libraries_of(tensorflows: Sequence[target.TensorFlow]) -> list[str]:
    return [CORE, *(f"{FOLDER}/{_shim(each)}" for each in tensorflows)]


def install(
    record: dict[str, object], libraries: list[str], build: pathlib.Path, folder: pathlib.Path
) -> None:
    """Replaces the products under `folder`."""
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    for name in products_in(folder):
        # Writing over a library would crash a process that has it loaded.
        (folder / name).unlink()
    for name in libraries:
        shutil.copy(build / "lib" / name, folder / name)
    (folder / RECORD).write_text(json.dumps(record) + "\n")


def _compile(tensorflow: target.TensorFlow, cuda: str) -> None:
    python = {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": _pybind11_folder()}
    compile_for([tensorflow], BUILD, TF_OPTIM_CUDA=cuda, **python)


def _compile_what_compiles(cuda: str) -> tuple[dict[str, object], list[str]]:
    """Returns the build's record and its libraries."""
    tensorflow = target.find()
    if tensorflow is None:
        raise BuildError(f"{target.requirement(None)} was not installed")
    record = record_of([tensorflow], cuda != "OFF")
    try:
        _compile(tensorflow, cuda)
    except BuildError as error:
        if cuda != "AUTO":
            raise
        print("tf_optim: trying again without CUDA.", flush=True)
        _compile(tensorflow, "OFF")
        record |= {"cuda": False, "cuda_failure": str(error)}
    return record, [MODULE, *libraries_of([tensorflow])]


def build_into(folder: pathlib.Path) -> None:
    """Builds for the environment's TensorFlow. After a failure, only the record is in `folder`."""
    cuda = _switch("TF_OPTIM_CUDA", "AUTO", "ON", "OFF")
    required = _switch("TF_OPTIM_REQUIRE_NATIVE", "OFF", "ON") == "ON" or cuda == "ON"
    try:
        record, libraries = _compile_what_compiles(cuda)
    except BuildError as error:
        message = f"tf_optim: the op library was not built: {error}."
        if required:
            raise SystemExit(message) from error
        print(message, "Installing the portable backend alone.", file=sys.stderr)
        record, libraries = {"failure": str(error)}, []
    install(record, libraries, BUILD, folder)
