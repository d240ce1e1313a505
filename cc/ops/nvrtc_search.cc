// Lets Python tell the op library where NVRTC may be. The caller is _backends/native/nvrtc.py.
#ifdef TF_OPTIM_CUDA
#include "cc/cuda/toolchain.h"

extern "C" __attribute__((visibility("default"))) void tf_optim_search_for_nvrtc(
    const char* const* packages, int count, int major) {
  tf_optim::cuda::SetSearch({packages, packages + count}, major);
}
#endif
