"""Builds the CUDA kernels, times them beside PyTorch, and checks them on a GPU.

It needs g++, pybind11, NumPy, pytest, pytest-xdist and PyTorch, whose CUDA build brings NVRTC, but
neither TensorFlow nor CMake. Each stage runs in processes of its own and has a time budget, so a
failure hides nothing that comes after it.

  build     compiles tf_optim_kernels into build/gpu
  time      times the tables of docs/gpu.md, and a lazy embedding with and without padding
  check     compares the kernels with the oracle and with the CPU
  xla       builds the handler of XLA's custom call for JAX, which it needs, and compares it too
  nvrtc     repeats the quick checks with each library that --nvrtc names
  sanitize  repeats them under compute-sanitizer's memcheck, racecheck, synccheck and initcheck

The targets on an H100 are 90% of a copy's bandwidth, no slower than PyTorch on plain AdamW, and
1.3 times PyTorch with clipping and EMA.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pybind11

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "time", "check", "xla", "nvrtc", "sanitize")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# -P, the import mode and the empty pythonpath keep a build in the checkout from hiding this one.
PYTHON = [sys.executable, "-P", "-u"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "--durations=5", "-pno:benchmark"]
PYTEST += ["--confcutdir=tests/kernels", "--import-mode=append", "-opythonpath="]
# Few kernels, but each format, traversal and reduction.
QUICK_TESTS = [f"tests/kernels/test_{name}.py" for name in ("specialised", "scalars", "quantize")]
DESCRIBE_TOOLS = """
import torch
from tf_optim_kernels import cuda
tools = cuda.Toolchain(cuda.architecture(0))
print("Simulated GPU" if cuda.emulated else torch.cuda.get_device_name(), end=", ")
print(f"sm_{cuda.architecture(0)}, driver for CUDA {cuda.driver_version()}, NVRTC {tools.version},",
      f"tables of {tools.table_bytes} bytes, PyTorch {torch.__version__}")
"""


class Command(NamedTuple):
    name: str
    seconds: int  # its budget
    arguments: list[str]
    environment: dict[str, str] | None = None


def build(folder: Path) -> None:
    includes = [
        f"-I{path}" for path in (ROOT, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    host = ["g++", "-std=c++17", "-DTF_OPTIM_CUDA", *includes, "-O2", "-fPIC", "-ffp-contract=off"]
    host += ["-fvisibility=hidden"]
    folder.mkdir(parents=True, exist_ok=True)
    sources = [folder / "embedded_sources.cc"]
    subprocess.run(["sh", "build_support/embed.sh", sources[0]], cwd=ROOT, check=True)
    sources += [
        p for name in ("api", "host", "cpu", "cuda", "python") for p in ROOT.glob(f"cc/{name}/*.cc")
    ]
    commands = [[*host, str(source)] for source in sources if source.name != "kernels.cc"]
    # The CPU is only the reference here, so each instruction set gets the same plain code.
    for name in ("baseline", "avx2", "avx512"):
        commands.append([*host, "-O1", f"-DTF_OPTIM_TARGET={name}", f"{ROOT}/cc/cpu/kernels.cc"])

    def compile_one(index: int) -> str:
        output = str(folder / f"{index}.o")
        subprocess.run([*commands[index], "-c", "-o", output], check=True)
        return output

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, range(len(commands))))
    module = folder / f"tf_optim_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["g++", "-shared", *objects, "-ldl", "-o", str(module)], check=True)


def handlers_for_jax(folder: Path) -> Command:
    """The objects hold the Python module too, which this library never calls."""
    jaxlib = importlib.util.find_spec("jaxlib")
    include = f"-I{Path(jaxlib.origin).parent / 'include'}" if jaxlib and jaxlib.origin else "-I."
    sources = ["tests/kernels/jax_handlers.cc", *map(str, folder.glob("*.o"))]
    flags = ["-std=c++17", "-DTF_OPTIM_CUDA", "-I.", include, "-shared", "-fPIC"]
    return Command("build for JAX", 60, ["g++", *flags, *sources, "-o", f"{folder}/handlers.so"])


def simulate(folder: Path) -> None:
    """Gives child processes a simulated GPU, which runs kernels that are compiled for the host."""
    sys.path.insert(0, str(ROOT))
    from tests.simulated_gpu.build import host

    os.environ.update(host(folder, "-O1"), SIMULATED_GPU_GENERAL="1")


def commands_of(stage: str, folder: Path, other_nvrtcs: list[str]) -> Iterator[Command]:
    describe = [*PYTHON, "-c", DESCRIBE_TOOLS]
    # Most of the time goes to compiling kernels, which each worker does for itself.
    parallel = [*PYTEST, f"--numprocesses={min(os.cpu_count() or 1, 14)}", "--dist=worksteal"]
    if stage == "time":
        yield Command("tools", 60, describe)
        yield Command("time", 120, [*PYTHON, "benchmarks/gpu_step.py"])
    elif stage == "check":
        more = [f"tests/kernels/test_{name}.py" for name in ("gpu", "plan_words")]
        yield Command("check", 400, [*parallel, *QUICK_TESTS, *more])
    elif stage == "xla":
        yield handlers_for_jax(folder)
        built = {"TF_OPTIM_TEST_JAX_HANDLERS": f"{folder}/handlers.so"}
        yield Command("xla", 90, [*PYTEST, "-s", "tests/kernels/test_jax.py"], built)
    elif stage == "nvrtc":
        for library in other_nvrtcs:
            chosen = {"TF_OPTIM_NVRTC": library}
            yield Command(f"tools with {library}", 60, describe, chosen)
            yield Command(f"check with {library}", 90, [*parallel, *QUICK_TESTS], chosen)
    elif stage == "sanitize":
        # With PyTorch's cache, a stray access would land in memory that is allocated.
        bare = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TF_OPTIM_TEST_SANITIZED": "1"}
        for tool in SANITIZERS:
            sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
            ours = "--kernel-name=kernel_substring=tf_optim"
            tests = [*PYTEST, *QUICK_TESTS, "-k", "not cpu- and not random and not refused"]
            yield Command(tool, 90, [*sanitizer, *[ours] * (tool != "initcheck"), *tests], bare)


def run(command: Command) -> str:
    """Returns the outcome in a few words."""
    if shutil.which(command.arguments[0]) is None:
        return f"FAILED: {command.arguments[0]} is not on the PATH"
    environment = os.environ | (command.environment or {})
    process = subprocess.Popen(command.arguments, cwd=ROOT, env=environment, process_group=0)
    try:
        status = process.wait(command.seconds)
    except subprocess.TimeoutExpired:
        return f"FAILED: not finished within its budget of {command.seconds} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--nvrtc", nargs="+", default=[], help="other copies of libnvrtc to check")
    parser.add_argument("--dry-run", action="store_true", help="try this script on a simulated GPU")
    args = parser.parse_args()
    folder = ROOT / "build" / ("gpu-dry-run" if args.dry_run else "gpu")
    if "build" in args.stages:
        build(folder)
    paths = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["TF_OPTIM_TEST_BUILD"] = str(folder)
    if args.dry_run:
        simulate(folder / "simulated")
    outcomes = []
    for stage in args.stages:
        if stage in ("xla", "sanitize") and args.dry_run:
            continue
        for command in commands_of(stage, folder, args.nvrtc):
            print(f"--- {command.name}", flush=True)
            start = time.monotonic()
            outcomes.append(f"{command.name}: {run(command)} ({time.monotonic() - start:.0f} s)")
    print("--- summary", *outcomes, sep="\n")
    sys.exit(any("FAILED" in outcome for outcome in outcomes))


if __name__ == "__main__":
    main()
