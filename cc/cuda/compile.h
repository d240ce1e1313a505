// Turns a program into an image that a driver can load. It needs no GPU.
#ifndef TF_OPTIM_CUDA_COMPILE_H_
#define TF_OPTIM_CUDA_COMPILE_H_

#include "cc/cuda/programs.h"
#include "cc/cuda/toolchain.h"

namespace tf_optim::cuda {

struct Compiled {
  Binary binary;
  bool from_cache;
  std::string path;  // in the cache; empty if it could not be written there
};

// Takes it from the cache, or compiles it and puts it there. Throws std::runtime_error.
Compiled Compile(const Program& program, const Toolchain& toolchain);

// The headers of cc/core and cc/cuda/kernels. build_support/embed.sh writes this function.
std::vector<SourceFile> EmbeddedSources();

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_COMPILE_H_
