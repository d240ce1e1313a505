#!/bin/bash
# Runs the GPU path on a simulated GPU, which interprets the PTX that NVRTC and XLA emit.
#
#   scripts/check_simulated_gpu.sh [PYTEST ARGUMENTS...]
#
#   PARTS       "kernels scenarios" by default. `kernels` is every rule and format on plain arrays,
#               and `scenarios` is training on TensorFlow's GPU devices
#   PYTHON      has this checkout installed with its test extra; .venv/bin/python by default
#   TF_VERSION  of the CUDA wheel, which is put in front of PYTHON's TensorFlow; by default the same
#   JOBS        pytest's workers, or 0 for none; 2 by default
#   BUILD       where the wheel (2 GB) and the builds go; build/simulated-gpu by default
#
# It needs x86-64 Linux, g++ 12 or newer, and Debian's liblz4-1 and libzstd1 or their like.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-.venv/bin/python}
BUILD=$(realpath -m "${BUILD:-build/simulated-gpu}")
export TF_OPTIM_REQUIRE_NATIVE=1 TF_CPP_MIN_LOG_LEVEL=${TF_CPP_MIN_LOG_LEVEL:-2}

installed_tensorflow() {
  "$PYTHON" -c '
from importlib import metadata
version = metadata.version(metadata.packages_distributions()["tensorflow"][0])
print(version.rpartition(".")[0])'
}

# install FOLDER REQUIREMENTS...
install() {
  [[ ! -d $1 ]] || return 0
  rm -rf "$1.partial"
  "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
    --target "$1.partial" "${@:2}"
  mv "$1.partial" "$1"
}

# simulate BUILD_KIND FOLDER PYTEST_ARGUMENTS...
simulate() {
  local exports
  exports=$("$PYTHON" -m tests.simulated_gpu.build "$1" "$BUILD/$2") || return
  eval "$exports"
  "$PYTHON" -m pytest -q -n "${JOBS:-2}" --max-worker-restart=0 "${@:3}"
}

check_kernels() {
  simulate ptx ptx --confcutdir=tests/kernels --dist=worksteal \
    tests/kernels/test_{every_format,ptx,quantize,scalars,specialised}.py "$@"
}

check_scenarios() {
  local version=${TF_VERSION:-$(installed_tensorflow)}
  local packages=$BUILD/packages-$version
  # XLA needs libdevice, from the compiler's package.
  install "$packages" "tensorflow==$version.*" nvidia-cuda-nvcc-cu12==12.5.82
  export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
  unset PYTHONDONTWRITEBYTECODE # or each process compiles TensorFlow's modules again
  simulate tensorflow "tensorflow-$version" --confcutdir=tests/simulated_gpu --dist=worksteal \
    tests/simulated_gpu/scenarios "$@"
}

outcomes=
for part in ${PARTS:-kernels scenarios}; do
  if ! declare -F "check_$part" >/dev/null; then
    echo "Unknown part '$part'. There are: kernels, scenarios." >&2
    exit 2
  fi
  echo "--- [$SECONDS s] $part"
  # A subshell keeps one part's variables from the next, and a failure from hiding it.
  set +e
  (
    set -e
    "check_$part" "$@"
  )
  status=$?
  set -e
  # pytest's 5 says that the arguments select none of this part's tests.
  case $status in 0) outcomes+=" passed" ;; 5) ;; *) outcomes+=" failed" ;; esac
done
if [[ -z $outcomes || $outcomes == *failed* ]]; then
  echo "--- [$SECONDS s] FAILED"
  exit 1
fi
echo "--- [$SECONDS s] passed"
