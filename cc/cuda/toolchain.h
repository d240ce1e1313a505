// Finds a copy of NVRTC whose output a given GPU and driver can run.
#ifndef TF_OPTIM_CUDA_TOOLCHAIN_H_
#define TF_OPTIM_CUDA_TOOLCHAIN_H_

#include <optional>

#include "cc/cuda/nvrtc.h"

namespace tf_optim::cuda {

struct Toolchain {
  const Nvrtc* nvrtc;
  int architecture;  // to compile for, which may be older than the GPU's
  bool ptx;          // the GPU is newer than NVRTC, so the driver finishes the compilation
  int table_bytes;
};

// `packages` are Python's folders, which may hold NVIDIA's packages. A GPU that has run a
// kernel keeps its toolchain.
void SetSearch(std::vector<std::string> packages);

// With no driver's version, any new enough driver is assumed. Throws std::runtime_error, with the
// versions that it found and the cure.
Toolchain FindToolchain(int architecture, std::optional<int> driver_version);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_TOOLCHAIN_H_
