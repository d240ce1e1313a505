"""Builds the simulated GPU into a folder, and prints the exports that make a shell use it.

python -m tests.simulated_gpu.build host FOLDER [COMPILER FLAGS...]
python -m tests.simulated_gpu.build ptx FOLDER
python -m tests.simulated_gpu.build tensorflow FOLDER

`host` and `ptx` name the engine, and run tf_optim_kernels on NumPy's arrays. `tensorflow` has the
PTX engine too, and gives TensorFlow's CUDA wheel two GPUs with memory of their own.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NVRTC = "stand-in-nvrtc.so.12"  # not a name that the search could find
# The compiler cannot see that a lane reads only those elements of a tile that it has set.
WARNINGS = ["-Wall", "-Wextra", "-Wno-maybe-uninitialized", "-Werror"]
FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", *WARNINGS]
# -Bsymbolic keeps calls within a library away from TensorFlow's stubs of the same names.
LINK = ["-shared", "-Wl,-Bsymbolic", "-ldl"]
# TensorFlow makes no GPU unless all of these load. As links to one file they share its state.
LIBRARIES = (
    *("cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cufft.so.11", "cusolver.so.11"),
    *("cusparse.so.12", "cudnn.so.9", "nvidia-ml.so.1"),
)
# No CUDA graphs, no timing of candidates, and matrix products as plain loops, not on tensor cores.
XLA_FLAGS = (
    "--xla_gpu_enable_command_buffer=",
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_gemm_rewrite_size_threshold=1000000000",
)
STUBS = r"""#include <cstdio>
#define STUB(name) extern "C" [[gnu::weak]] int name() { \
  std::fputs("simulated GPU: lacks " #name "\n", stderr); return 801; }
"""


def _packaged(path: str, package: str) -> Path:
    """Finds a file among Python's packages, without importing them."""
    for folder in filter(None, sys.path):
        if (found := Path(folder, path)).exists():
            return found.absolute()
    raise FileNotFoundError(f"The simulated GPU needs {path}. Run `pip install {package}`.")


def _cuda_headers() -> Path:
    return _packaged("nvidia/cuda_runtime/include/cuda.h", "nvidia-cuda-runtime-cu12").parent


def _sources(*folders: str) -> list[Path]:
    return [path for folder in folders for path in sorted((HERE / folder).glob("*.cc"))]


def _compile(output: Path, sources: list[Path], *flags: object) -> Path:
    """Compiles the sources as one unit, which is several times faster than one by one."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    command = ["g++", *FLAGS, f"-I{ROOT}", "-xc++", "-", "-xnone", *map(str, flags), "-o", output]
    subprocess.run(command, input=unit, text=True, check=True)
    return output


def _link_driver(folder: Path, sources: list[Path], headers: Path, *flags: object) -> None:
    arguments = ["-isystem", headers, *flags, *LINK, "-Wl,-soname,libcuda.so.1"]
    _compile(folder / "libcuda.so.1", [*_sources("driver"), *sources], *arguments)


def host(folder: Path, *flags: str) -> dict[str, str]:
    """The flags also apply to the kernels, which may so be built with sanitizers."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.so"):
        old.unlink()
    for name in ("compile.sh", "device.h"):
        shutil.copy(HERE / "host" / name, folder)
    (folder / "flags.txt").write_text(" ".join([*FLAGS, "-shared", *flags]))
    grid = [HERE / "host/grid.cc", ROOT / "cc/cpu/parallel.cc"]
    fibers = _compile(folder / "grid.o", grid, "-c", *flags, "-O1")
    _link_driver(folder, [HERE / "host/engine.cc"], _cuda_headers(), fibers, *flags)
    _compile(folder / NVRTC, [HERE / "host/nvrtc.cc"], f'-DBUILD_FOLDER="{folder}"', *flags, *LINK)
    (folder / "nvrtc.txt").write_text("12 5 70 75 80 86 89 90")
    return _variables(folder) | {"SIMULATED_GPU_HOST_ARRAYS": "1"}


def _variables(folder: Path) -> dict[str, str]:
    return {
        "LD_LIBRARY_PATH": str(folder),
        "TF_OPTIM_NVRTC": str(folder / NVRTC),
        # These kernels are filed as machine code, so they must stay out of the real cache.
        "TF_OPTIM_CACHE": str(folder / "cache"),
        "TF_OPTIM_TEST_SIMULATED": "1",
    }


def _missing_calls(folder: Path, headers: Path) -> Path:
    """A weak stub for every call in CUDA's headers, which names itself and is "not supported"."""
    text = "".join((headers / name).read_text() for name in ("cuda.h", "cuda_runtime_api.h"))
    names = re.findall(r"(?:CUDAAPI |CUDARTAPI |#define cu\w+ +(?:__CUDA\w+\()?)(cu\w+)", text)
    (folder / "stubs.cc").write_text(STUBS + "".join(f"STUB({f})\n" for f in sorted(set(names))))
    return _compile(folder / "stubs.o", [folder / "stubs.cc"], "-c")


def _interpreter(parent: Path) -> Path:
    """It takes the longest to build, so builds in one parent folder share it until it changes."""
    inputs = sorted([*HERE.glob("ptx/*"), *HERE.glob("driver/*.h"), Path(__file__)])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    built = parent / f"interpreter-{digest}.o"
    if not built.exists():
        # It must round as each instruction says.
        flags = ["-c", "-O2", "-frounding-math", "-fno-semantic-interposition"]
        _compile(parent / f"{os.getpid()}.o", _sources("ptx"), *flags).rename(built)
    return built


def _with_real_nvrtc(folder: Path) -> dict[str, str]:
    real = _packaged("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia-cuda-nvrtc-cu12")
    # The cache tells compilers apart by their size, and would see only that of the stand-in.
    cache = folder.parent / f"kernels-{real.stat().st_size}"
    _compile(folder / NVRTC, _sources("compilers"), *LINK)
    return _variables(folder) | {
        "LD_LIBRARY_PATH": f"{folder}:{real.parent}",  # NVRTC loads its builtins by name
        "SIMULATED_GPU_NVRTC": str(real),
        "TF_OPTIM_CACHE": str(cache),
    }


def ptx(folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    _link_driver(folder, [], _cuda_headers(), "-O1", _interpreter(folder.parent))
    return _with_real_nvrtc(folder) | {"SIMULATED_GPU_HOST_ARRAYS": "1"}


def tensorflow(folder: Path) -> dict[str, str]:
    wheel = "tensorflow/include/third_party/gpus/cuda/include/cuda.h"
    headers = _packaged(wheel, "tensorflow").parent
    libdevice = _packaged("nvidia/cuda_nvcc/nvvm/libdevice", "nvidia-cuda-nvcc-cu12")
    shutil.rmtree(folder, ignore_errors=True)
    toolkit = folder / "toolkit"
    for part in ("bin", "nvvm"):
        (toolkit / part).mkdir(parents=True)
    shutil.copy(HERE / "compilers/ptxas", toolkit / "bin")
    (toolkit / "nvvm/libdevice").symlink_to(libdevice)
    objects = _interpreter(folder.parent), _missing_calls(folder, headers)
    _link_driver(folder, _sources("libraries"), headers, "-O1", *objects)
    for name in LIBRARIES:
        (folder / f"lib{name}").symlink_to("libcuda.so.1")
    flags = [f"--xla_gpu_cuda_data_dir={toolkit}", *XLA_FLAGS, os.environ.get("XLA_FLAGS", "")]
    return _with_real_nvrtc(folder) | {
        "PATH": f"{toolkit}/bin:{os.environ['PATH']}",
        "SIMULATED_GPU_ARCHITECTURES": "90 90",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # or TensorFlow takes each GPU's whole memory at once
        "TF_OPTIM_TEST_SIMULATED": "tensorflow",
        "XLA_FLAGS": " ".join(flags).strip(),
    }


if __name__ == "__main__":
    builders = {"host": host, "ptx": ptx, "tensorflow": tensorflow}
    if len(sys.argv) < 3 or sys.argv[1] not in builders:
        sys.exit(__doc__)
    for name, value in builders[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:]).items():
        print(f"export {name}={shlex.quote(value)}")
