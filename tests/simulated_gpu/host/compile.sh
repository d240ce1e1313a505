#!/bin/sh
# Builds main.cc, in the folder of one program, and prints the path of its library.
set -eu
unset LD_PRELOAD
folder=$(dirname "$PWD")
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
echo "$library"
