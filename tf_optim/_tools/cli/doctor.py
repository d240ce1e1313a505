"""`tf-optim doctor`: what is installed, and whether the kernels work."""

import argparse
import importlib.metadata
import platform
import re

import tensorflow as tf

import tf_optim
from tf_optim._backends.native import library, precompile, selfcheck
from tf_optim._backends.native.core import Core, Kernel, Toolchain
from tf_optim._base import front_ends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 unless the kernels work on the CPU and on every GPU."
    parser.add_argument(
        "--gpu_arch",
        nargs="*",
        metavar="sm_90",
        help="instead, compiles the usual GPU kernels into TF_OPTIM_CACHE, which needs no GPU. With"
        " no name: for this machine's GPUs",
    )


def run(args: argparse.Namespace) -> int:
    native = library.load()
    _show_versions()
    if native.problem:
        _show("backend", f"portable, because {native.problem}")
        print(library.HINT)
        return 1
    if args.gpu_arch is not None:
        return 0 if _precompile(args.gpu_arch, native) else 1

    gpus = [f"/GPU:{index}" for index, _ in enumerate(tf.config.list_logical_devices("GPU"))]
    _show("backend", f"native, built for TensorFlow {native.built_for}")
    passed = [_show_instruction_set(native.core)]
    _show("XLA", "native" if native.has_xla else "portable (native needs TensorFlow 2.17)")
    _show("CUDA", f"{_cuda_support(native)}; GPUs found: {len(gpus)}")
    if gpus and native.has_cuda:
        _show_toolchains(native.core)
    passed += [_check(device, compiled=False) for device in ("/CPU:0", *gpus)]
    passed += [_check(device, compiled=True) for device in ("/CPU:0", *gpus) if native.has_xla]
    return 0 if all(passed) else 1


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<17}{text}", flush=True)


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _show_versions() -> None:
    _show("tf-optim", tf_optim.__version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("TensorFlow", tf.__version__)
    _show("Keras", _version("keras"))
    _show("tf_keras", _version("tf-keras"))
    _show("NumPy", _version("numpy"))
    _show("front end", front_ends.current().__name__)


def _show_instruction_set(core: Core) -> bool:
    try:
        in_use, *available = core.instruction_sets()
    except ValueError as error:
        _show("instruction set", f"FAILED: {error}")
        return False
    _show("instruction set", f"{in_use} (this machine runs {', '.join(available)})")
    return True


def _cuda_support(native: library.Library) -> str:
    return "built" if native.has_cuda else f"not built, because {native.why_no_cuda}"


def _describe(toolchain: Toolchain) -> str:
    output = "PTX" if toolchain.ptx else "machine code"
    return (
        f"{output} for sm_{toolchain.architecture}, NVRTC {toolchain.version} at {toolchain.path}"
    )


def _show_toolchains(core: Core) -> None:
    """Whether they work is for the checks to say, which go through the op library."""
    try:
        _show("driver", f"supports CUDA {core.driver_version()}")
        for architecture in precompile.architectures([], core):
            _show(f"sm_{architecture}", _describe(core.toolchain(architecture)))
        _show("kernel cache", core.cache_folder() or "none")
    except (RuntimeError, ValueError) as error:
        _show("GPU tools", f"FAILED: {error}")


def _precompile(names: list[str], native: library.Library) -> bool:
    if not native.has_cuda:
        _show("CUDA", _cuda_support(native))
        print(library.HINT)
        return False
    try:
        core = native.core
        architectures = precompile.architectures(names, core)
        _show("kernel cache", core.cache_folder() or "none")
        for architecture, toolchain in [(a, core.toolchain(a)) for a in architectures]:
            if toolchain.ptx:
                raise RuntimeError(
                    f"NVRTC {toolchain.version} at {toolchain.path} does not know "
                    f"sm_{architecture}. For a newer one, run "
                    "`pip install --upgrade nvidia-cuda-nvrtc-cu12`."
                )
            _show(f"sm_{architecture}", _describe(toolchain))
            for kernel in precompile.compile_usual(architecture, core):
                _show_kernel(kernel)
    except RuntimeError as error:
        _show("GPU kernels", f"FAILED: {error}")
        return False
    return True


def _show_kernel(kernel: Kernel) -> None:
    # The log has figures for each function that the kernel calls, too.
    found = {u: re.findall(rf"(\d+) {u}", kernel.log) for u in ("registers", "bytes spill stores")}
    figures = [f"{max(map(int, counts))} {unit}" for unit, counts in found.items() if counts]
    print(f"  {kernel.status:<9}{', '.join(figures):>36}  {kernel.description}", flush=True)


def _check(device: str, compiled: bool) -> bool:
    label = f"check {device[1:]}" + " XLA" * compiled
    try:
        difference = selfcheck.largest_difference(device, compiled)
    except (tf.errors.OpError, RuntimeError) as error:
        _show(label, f"FAILED: {' '.join(str(error).split())}")
        return False
    passed = difference <= selfcheck.TOLERANCE
    detail = f"native and portable differ by {difference:.1e}, limit {selfcheck.TOLERANCE:.0e}"
    _show(label, f"{'passed' if passed else 'FAILED'} ({detail})")
    return passed
