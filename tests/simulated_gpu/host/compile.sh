#!/bin/sh
# Builds main.cc, in the folder of one program, and prints the last two lines of its image.
#
# The source is built as it stands, unless SIMULATED_GPU_GENERAL is set. Then the signature is taken out
# of it and read at run time, so that one build serves the thousands that random plans have.
set -eu
unset LD_PRELOAD
folder=$(dirname "$PWD")
signature=
if [ -n "${SIMULATED_GPU_GENERAL:-}" ]; then
  signature=$(sed -n 's/^#define TF_OPTIM_SIGNATURE //p' main.cc)
  reads=$(echo "$signature" | awk -F, '{for (k = 0; k < NF; k++) printf "fibers::signature[%d],", k}')
  sed -i -e '/TF_OPTIM_COMPILED_PARTS\|TF_OPTIM_BLOCKS/d' -e "s/\(TF_OPTIM_SIGNATURE \).*/\1$reads/" main.cc
fi
name=$(sed -n 's|.*kernels/\(.*\)\.h"|\1|p' main.cc)
echo "extern \"C\" const size_t argument_bytes = fibers::ArgumentBytes(tf_optim::tf_optim_$name);" >>main.cc

library=$folder/$(find main.cc cc -type f | sort | xargs cat | sha256sum | cut -c-32).so
# A process that needs the same library waits for it, and does not build it again.
exec 9>"$library.lock"
flock 9
if [ ! -e "$library" ]; then
  g++ "@$folder/flags.txt" -I. -include "$folder/device.h" -DTF_OPTIM_TARGET=simulated main.cc \
    "$folder/libcuda.so.1" -o kernel.so
  mv kernel.so "$library"
fi
printf '%s\n%s\n' "$library" "$signature"
