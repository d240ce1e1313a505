"""`tf-optim doctor`: what is installed, and whether the kernels work."""

import argparse
import importlib.metadata
import platform

import tensorflow as tf

import tf_optim
from tf_optim._backends.native import library, selfcheck
from tf_optim._base import front_ends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 unless the kernels work on the CPU and on every GPU."


def run(args: argparse.Namespace) -> int:
    native = library.load()
    _show_versions()
    if native.problem:
        _show("backend", f"portable, because {native.problem}")
        print(library.CURE)
        return 1

    gpus = [f"/GPU:{index}" for index, _ in enumerate(tf.config.list_logical_devices("GPU"))]
    _show("backend", f"native, built for TensorFlow {native.built_for}")
    passed = [_show_instruction_set()]
    _show("XLA", "native" if native.has_xla else "portable (native needs TensorFlow 2.22)")
    _show("CUDA", f"{_cuda_support(native)}; GPUs found: {len(gpus)}")
    passed += [_check(device, compiled=False) for device in ("/CPU:0", *gpus)]
    passed += [_check(device, compiled=True) for device in gpus if native.has_xla]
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


def _show_instruction_set() -> bool:
    try:
        import tf_optim_kernels as kernels

        in_use, available = kernels.default_instruction_set(), kernels.instruction_sets()
    except (ImportError, ValueError) as error:
        _show("instruction set", f"FAILED: {error}")
        return False
    _show("instruction set", f"{in_use} (this machine runs {', '.join(available)})")
    return True


def _cuda_support(native: library.Library) -> str:
    if native.has_cuda:
        return "built"
    return f"not built, because {native.cuda_failure}" if native.cuda_failure else "not built"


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
