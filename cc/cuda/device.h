// Devices and their memory, for callers that have no framework to provide them.
// Failures throw std::runtime_error.
#ifndef TF_OPTIM_CUDA_DEVICE_H_
#define TF_OPTIM_CUDA_DEVICE_H_

#include <memory>
#include <optional>

#include "cc/cuda/driver.h"

namespace tf_optim::cuda {

// 0 if there is no usable driver.
int DeviceCount();

// The driver's handle for the GPU with this number.
int DeviceAt(int ordinal);

// The number of the GPU that owns `data`, or nothing if it is host memory.
std::optional<int> DeviceOf(const void* data);

// The context that CUDA's runtime, and so every framework, uses on a GPU.
CUctx_st* PrimaryContext(int ordinal);

// Throws std::invalid_argument if `stream` is another context's.
void CheckStream(void* stream, CUctx_st* context);

// Releasing the memory waits for the work that may use it.
std::shared_ptr<void> Allocate(CUctx_st* context, size_t bytes);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_DEVICE_H_
