#!/bin/bash
# The checks of the C++ and CUDA kernels that need builds of their own. None needs a GPU.
#
#   scripts/check_native.sh [symbols] [declarations] [spills] [memory] [threads]   (default: all)
#
# It needs g++, cmake and a `python` with pybind11, NumPy and pytest. `declarations` and `spills` also
# need tf_optim and the NVIDIA packages that .ci/run installs. Builds go to $BUILD.
set -euo pipefail
cd "$(dirname "$0")/.."
BUILD=${BUILD:-build/checks}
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
  cmake --build "$folder" -j "$(nproc)" >/dev/null
  # The module is imported before pytest starts, which would find the ordinary build first. Python
  # is not C++, so the sanitizer finds the C++ runtime only if that is loaded with it.
  LD_PRELOAD="$(g++ -print-file-name="$runtime") $(g++ -print-file-name=libstdc++.so)" \
    TF_OPTIM_TEST_SANITIZED=1 OPENBLAS_NUM_THREADS=1 "$python" -c '
import sys
sys.path.insert(0, sys.argv.pop(1))
import pytest, tf_optim_kernels
sys.exit(pytest.main(["-q", "--capture=sys", "--confcutdir=tests/kernels", *sys.argv[1:]]))
' "$folder/lib" "$@"
}

# An ordinary build's GPU path, on the stand-ins for the driver and NVRTC.
check_memory() (
  python tests/kernels/emulation/build.py "$BUILD/emulation" "${SANITIZER_FLAGS[@]}" \
    -fsanitize=address,undefined >"$BUILD/emulation.txt"
  while read -r setting; do export "${setting?}"; done <"$BUILD/emulation.txt"
  export ASAN_OPTIONS=detect_leaks=0 TF_OPTIM_TEST_EMULATED=1
  EMULATED_GENERAL=1 sanitized memory address,undefined libasan.so ON \
    tests/kernels/test_{cpu,gpu,plan_words,quantize,scalars}.py
  python tests/kernels/emulation/build.py "$BUILD/emulation" -Og >/dev/null
  sanitized memory address,undefined libasan.so ON tests/kernels/test_specialised.py
)

check_threads() {
  TSAN_OPTIONS=halt_on_error=1 sanitized threads thread libtsan.so OFF \
    tests/kernels/test_cpu.py -k threads
}

(($#)) || set -- symbols declarations spills memory threads
for name; do
  if ! declare -F "check_$name" >/dev/null; then
    echo "Unknown check '$name'. There are: symbols, declarations, spills, memory, threads." >&2
    exit 2
  fi
  echo "--- [$SECONDS s] $name"
  "check_$name"
done
echo "--- [$SECONDS s] passed"
