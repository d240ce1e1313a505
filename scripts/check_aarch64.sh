#!/bin/bash
# Cross-compiles the CPU kernels for 64-bit Arm, and tests them under qemu: against the oracle, and
# bit for bit against this machine's.
#
# It needs Debian's g++-aarch64-linux-gnu and qemu-user, and a `python` with tf_optim and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
for program in aarch64-linux-gnu-g++ qemu-aarch64; do
  if ! command -v $program >/dev/null; then
    echo "$program is missing. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user" >&2
    exit 2
  fi
done

mkdir -p build
aarch64-linux-gnu-g++ -std=c++17 -O3 -Wall -Wextra -Wno-psabi -Werror -I. -DTF_OPTIM_TARGET=baseline \
  -fno-math-errno -fno-trapping-math -ffp-contract=off -static -pthread \
  cc/host/{array,bind,job,plan}.cc cc/cpu/{dispatch,kernels,parallel,run}.cc tests/kernels/server.cc \
  -o build/server_aarch64
TF_OPTIM_TEST_SERVER="qemu-aarch64 build/server_aarch64" \
  python -m pytest -q --confcutdir=tests/kernels tests/kernels/test_foreign.py "$@"
