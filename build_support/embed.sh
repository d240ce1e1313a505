#!/bin/sh
# Writes to the file $1 the C++ function that holds the headers which NVRTC compiles at run time.
# Run it in the root of the source tree.
set -eu
{
  echo '#include "cc/cuda/compile.h"'
  echo 'std::vector<tf_optim::cuda::SourceFile> tf_optim::cuda::EmbeddedSources() { return {'
  find -L cc/core cc/cuda/kernels -name '*.h' | LC_ALL=C sort | while read -r name; do
    printf '{"%s", R"embedded(' "$name"
    cat "$name"
    echo ')embedded"},'
  done
  echo '}; }'
} >"$1"
