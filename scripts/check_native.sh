#!/bin/bash
# The checks of the C++ and CUDA kernels that need builds of their own. None needs a GPU.
#
#   scripts/check_native.sh [symbols] [vectors] [declarations] [spills] [memory] [threads]
#
# The default is all of them.
# It needs g++, cmake and a `python` with pybind11, NumPy, pytest and pytest-xdist. `vectors` also
# needs tf_optim, and `declarations`, `spills` and `memory` the NVIDIA packages that .ci/run
# installs. Builds go to $BUILD, and $JOBS processes work at once, by default one for each core.
set -euo pipefail
cd "$(dirname "$0")/.."
BUILD=${BUILD:-build/checks}
JOBS=${JOBS:-$(nproc)}
mkdir -p "$BUILD"

# See Note [One namespace per target] in cc/core/target.h. Without optimisation nothing is inlined
# away, so every function that the linker could share between instruction sets has a symbol.
check_symbols() {
  g++ -std=c++17 -O0 -I. -DTF_OPTIM_TARGET=probe -c cc/cpu/kernels.cc -o "$BUILD/probe.o"
  nm --defined-only --extern-only "$BUILD/probe.o" >"$BUILD/probe.txt"
  grep -q 8tf_optim5probe "$BUILD/probe.txt"
  if grep -v -e 8tf_optim5probe -e __gxx_personality "$BUILD/probe.txt" | c++filt | grep .; then
    echo "The symbols above are outside the namespace of their instruction set." >&2
    return 1
  fi
}

check_vectors() {
  if [[ $(uname -m) != x86_64 ]]; then
    echo "Skipped: it reads only x86-64."
    return
  fi
  python scripts/check_vectors.py
}

# cc/cuda declares the driver's and NVRTC's functions itself. This compares them with the headers.
check_declarations() {
  local nvidia
  nvidia=$(python -c 'import nvidia.cuda_runtime as m; print(m.__path__[0])')/..
  g++ -std=c++17 -fsyntax-only -I. -I"$nvidia/cuda_runtime/include" -I"$nvidia/cuda_nvrtc/include" \
    tests/kernels/declarations.cc
}

check_spills() {
  python scripts/check_kernels.py
}

SANITIZER_FLAGS=(-Og -g1 -fno-sanitize-recover=all)

# sanitized NAME SANITIZERS RUNTIME TF_OPTIM_CUDA PYTEST_ARGUMENTS...
sanitized() {
  local folder=$BUILD/$1 flags="${SANITIZER_FLAGS[*]} -fsanitize=$2" runtime=$3 cuda=$4
  shift 4
  local python
  python=$(python -c 'import sys; print(sys.executable)')
  cmake -S . -B "$folder" -DPython_EXECUTABLE="$python" -DCMAKE_CXX_COMPILER=g++ \
    -DCMAKE_CXX_FLAGS_RELEASE="$flags" -DTF_OPTIM_OPS=OFF -DTF_OPTIM_CUDA="$cuda" >/dev/null
  cmake --build "$folder" -j "$JOBS" >/dev/null
  # -P, the import mode and the empty pythonpath keep a build in the checkout from hiding this one.
  # Python is not C++, so the sanitizer finds the C++ runtime only if that is loaded with it.
  local lib
  lib=$(realpath "$folder/lib")
  LD_PRELOAD="$(g++ -print-file-name="$runtime") $(g++ -print-file-name=libstdc++.so)" \
    PYTHONPATH=$lib TF_OPTIM_TEST_BUILD=$lib TF_OPTIM_TEST_SANITIZED=1 OPENBLAS_NUM_THREADS=1 \
    "$python" -P -m pytest -q --capture=sys --confcutdir=tests/kernels --import-mode=append \
    -opythonpath= "$@"
}

# An ordinary build's GPU path, on a simulated GPU whose kernels are compiled for the host.
check_memory() (
  local exports workers=(-n "$JOBS" --dist=worksteal --max-worker-restart=0)
  exports=$(python -m tests.simulated_gpu.build host "$BUILD/simulated" "${SANITIZER_FLAGS[@]}" \
    -fsanitize=address,undefined)
  eval "$exports"
  export ASAN_OPTIONS=detect_leaks=0
  SIMULATED_GPU_GENERAL=1 sanitized memory address,undefined libasan.so ON "${workers[@]}" \
    tests/kernels/test_{blocks,cpu,gpu,plan_words,quantize,scalars}.py
  python -m tests.simulated_gpu.build host "$BUILD/simulated" -Og >/dev/null
  sanitized memory address,undefined libasan.so ON "${workers[@]}" tests/kernels/test_specialised.py
)

check_threads() {
  TSAN_OPTIONS=halt_on_error=1 sanitized threads thread libtsan.so OFF \
    tests/kernels/test_cpu.py -k threads
}

(($#)) || set -- symbols vectors declarations spills memory threads
for name; do
  if ! declare -F "check_$name" >/dev/null; then
    echo "Unknown check '$name'. There are: symbols, vectors, declarations, spills, memory, threads." >&2
    exit 2
  fi
  echo "--- [$SECONDS s] $name"
  "check_$name"
done
echo "--- [$SECONDS s] passed"
