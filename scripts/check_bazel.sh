#!/bin/bash
# Builds the op library with Bazel 7, and checks that it loads and steps. Arguments go to `bazel build`.
# TF_OPTIM_PYTHON names a Python that has TensorFlow, and BAZEL the program.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/python ]] && default=$PWD/.venv/bin/python || default=python3
TF_OPTIM_PYTHON=$("${TF_OPTIM_PYTHON:-$default}" -c 'import sys; print(sys.executable)')
export TF_OPTIM_PYTHON

"${BAZEL:-bazel}" --batch build --experimental_repository_disable_download "$@" //:ops

# A copy of the package, so that a library built by CMake cannot pass for Bazel's.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r tf_optim "$work"
cp -f bazel-bin/libtf_optim_ops.so bazel-bin/build_info.json "$work/tf_optim/_backends/native"
cd "$work"
TF_CPP_MIN_LOG_LEVEL=2 "$TF_OPTIM_PYTHON" - <<'PYTHON'
import pathlib

import numpy as np
import tensorflow as tf

import tf_optim
from tf_optim._backends.native import library
from tf_optim._backends.native import selfcheck

assert library.FOLDER.resolve().is_relative_to(pathlib.Path.cwd()), library.FOLDER
assert selfcheck.largest_difference("/CPU:0") <= selfcheck.TOLERANCE

weight = tf.Variable([1.0, 2.0])
optimizer = tf_optim.SGD(0.5, backend="native")
optimizer.build([weight])
native = library.load()
step = tf.function(optimizer.apply_gradients, jit_compile=native.has_xla)
step([(tf.ones(2), weight)])
np.testing.assert_array_equal(weight, [0.5, 1.5])
print(f"Bazel's library loads and steps (XLA: {native.has_xla}, CUDA: {native.has_cuda}).")
PYTHON
