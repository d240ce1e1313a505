// The part of CUDA's driver API that is used here. It is declared here because a build has no CUDA
// headers. `scripts/check_native.sh declarations` compares it with NVIDIA's.
#ifndef TF_OPTIM_CUDA_DRIVER_H_
#define TF_OPTIM_CUDA_DRIVER_H_

#include <cstddef>
#include <string>

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace tf_optim::cuda {

using DevicePointer = unsigned long long;

constexpr int kOutOfMemory = 2;                              // an error
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;  // attributes of a device
constexpr int kMemoryType = 2, kDeviceOrdinal = 9;           // attributes of a pointer
constexpr unsigned kDeviceMemory = 2;                        // a type, also that of managed memory

// Each is named as the driver exports it, and returns 0 or an error.
#define TF_OPTIM_DRIVER_FUNCTIONS(F)                                                              \
  F(cuCtxGetDevice, int* device)                                                                  \
  F(cuCtxGetId, CUctx_st*, unsigned long long* id)                                                \
  F(cuCtxPopCurrent_v2, CUctx_st**)                                                               \
  F(cuCtxPushCurrent_v2, CUctx_st*)                                                               \
  F(cuCtxSynchronize, void)                                                                       \
  F(cuDeviceGet, int* device, int ordinal)                                                        \
  F(cuDeviceGetAttribute, int* value, int attribute, int device)                                  \
  F(cuDeviceGetCount, int* count)                                                                 \
  F(cuDevicePrimaryCtxRetain, CUctx_st**, int device)                                             \
  F(cuDriverGetVersion, int* version)                                                             \
  F(cuGetErrorString, int error, const char** text)                                               \
  F(cuInit, unsigned flags)                                                                       \
  F(cuLaunchKernel, CUfunc_st*, unsigned grid_x, unsigned grid_y, unsigned grid_z,                \
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream_st*,    \
    void** arguments, void** extra)                                                               \
  F(cuMemAlloc_v2, DevicePointer*, size_t bytes)                                                  \
  F(cuMemFree_v2, DevicePointer)                                                                  \
  F(cuMemcpyDtoDAsync_v2, DevicePointer target, DevicePointer source, size_t bytes, CUstream_st*) \
  F(cuMemsetD8Async, DevicePointer, unsigned char value, size_t bytes, CUstream_st*)              \
  F(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char* name)                                \
  F(cuModuleLoadData, CUmod_st**, const void* image)                                              \
  F(cuPointerGetAttributes, unsigned count, int* attributes, void** values, DevicePointer)        \
  F(cuStreamGetCtx, CUstream_st*, CUctx_st**)

struct Driver {
#define TF_OPTIM_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  TF_OPTIM_DRIVER_FUNCTIONS(TF_OPTIM_DECLARE)
#undef TF_OPTIM_DECLARE

  int version;    // the newest CUDA that it supports
  bool emulated;  // it is the driver of tests/simulated_gpu

  // "CUDA could not <action>: <cause>".
  std::string Explain(int status, const char* action) const;
  // Throws that, as a std::runtime_error, unless the status is 0.
  void Check(int status, const char* action) const;
};

// Loads and starts the driver on first use. Throws std::runtime_error, with the cure.
const Driver& GetDriver();

inline DevicePointer AddressOf(const void* data) { return reinterpret_cast<DevicePointer>(data); }

// For the null stream, that is the calling thread's current context.
CUctx_st* ContextOf(CUstream_st* stream);

// Makes a context the calling thread's current one for its lifetime.
class ScopedContext {
 public:
  explicit ScopedContext(CUctx_st* context);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();
};

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_DRIVER_H_
