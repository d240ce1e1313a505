// The CUDA runtime, on top of the driver. The two number their errors alike.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>
#include <utility>

#include "tests/simulated_gpu/driver/devices.h"

using namespace simulated_gpu;

namespace {

// Each library registers its fatbins, and the host stubs of their kernels, as it loads. A fatbin is
// read only when one of its kernels is launched.
struct Fatbin {
  const void* image;
  std::map<CUcontext, CUmodule> modules;
};

struct HostStub {
  Fatbin* fatbin;
  const char* name;
  std::map<CUcontext, CUfunction> functions;
};

auto& HostStubs() {
  static auto& stubs = *new std::unordered_map<const void*, HostStub>;
  return stubs;
}

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local std::vector<Configuration> configurations;
thread_local cudaError_t last_error;

cudaError_t Record(CUresult status) {
  if (status != CUDA_SUCCESS) last_error = static_cast<cudaError_t>(status);
  return static_cast<cudaError_t>(status);
}

// The runtime, unlike the driver, makes GPU 0 current if none is.
void EnsureContext() {
  if (!CurrentContext()) cudaSetDevice(0);
}

const CUctx_st* GpuAt(int ordinal) {
  return cuInit(0) == CUDA_SUCCESS ? ContextOfDevice(HandleOf(ordinal)) : nullptr;
}

}  // namespace

// NVIDIA's compiler emits calls to these.
extern "C" {

void** __cudaRegisterFatBinary(void* image) {
  return reinterpret_cast<void**>(new Fatbin{image, {}});
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** fatbin, const char* stub, char*, const char* name) {
  const std::lock_guard lock(Mutex());
  HostStubs()[stub] = {reinterpret_cast<Fatbin*>(fatbin), name, {}};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, void** stream) {
  const Configuration top = configurations.back();
  configurations.pop_back();
  *grid = top.grid;
  *block = top.block;
  *bytes = top.shared_bytes;
  *stream = top.stream;
  return cudaSuccess;
}

}  // extern "C"

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* found, const void* symbol) {
  const std::lock_guard lock(Mutex());
  EnsureContext();
  const auto entry = HostStubs().find(symbol);
  if (entry == HostStubs().end()) return last_error = cudaErrorInvalidDeviceFunction;
  HostStub& stub = entry->second;
  CUmodule& module = stub.fatbin->modules[CurrentContext()];
  CUfunction& function = stub.functions[CurrentContext()];
  CUresult status = module ? CUDA_SUCCESS : cuModuleLoadFatBinary(&module, stub.fatbin->image);
  if (!status && !function) status = cuModuleGetFunction(&function, module, stub.name);
  *found = function;
  return Record(status);
}

cudaError_t cudaLaunchKernel(const void* symbol, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  CUfunction function;
  if (const cudaError_t error = cudaGetFuncBySymbol(&function, symbol)) return error;
  return Record(cuLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                               shared_bytes, stream, arguments, nullptr));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* symbol,
                                void** arguments) {
  return cudaLaunchKernel(symbol, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  EnsureContext();
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads,
                                                          size_t) {
  *blocks = std::max(1, 1024 / threads);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* symbol,
                                                                   int threads, size_t bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, symbol, threads, bytes);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return "the simulated CUDA runtime failed"; }
const char* cudaGetErrorName(cudaError_t) { return "simulated error"; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return Record(cuDriverGetVersion(version)); }

cudaError_t cudaGetDeviceCount(int* count) {
  const CUresult status = cuInit(0);
  return Record(status ? status : cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = CurrentContext() ? CurrentContext()->ordinal : 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  CUcontext context;
  CUresult status = cuInit(0);
  if (!status) status = cuDevicePrimaryCtxRetain(&context, HandleOf(ordinal));
  return Record(status ? status : cuCtxSetCurrent(context));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const CUctx_st* gpu = GpuAt(ordinal);
  if (gpu == nullptr) return Record(CUDA_ERROR_INVALID_DEVICE);
  *value = Attribute(*gpu, static_cast<CUdevice_attribute>(attribute));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int ordinal) {
  const CUctx_st* gpu = GpuAt(ordinal);
  if (gpu == nullptr) return Record(CUDA_ERROR_INVALID_DEVICE);
  const auto get = [&](int which) { return Attribute(*gpu, CUdevice_attribute(which)); };
  *out = {};
  std::strcpy(out->name, kDeviceName);
  out->totalGlobalMem = kDeviceBytes;
  out->major = get(cudaDevAttrComputeCapabilityMajor);
  out->minor = get(cudaDevAttrComputeCapabilityMinor);
  out->multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  out->warpSize = get(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = get(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = get(cudaDevAttrMaxGridDimX + axis);
  }
  out->regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->l2CacheSize = get(cudaDevAttrL2CacheSize);
  out->clockRate = get(cudaDevAttrClockRate);
  out->memoryClockRate = get(cudaDevAttrMemoryClockRate);
  out->memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Record(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Record(cuStreamSynchronize(stream));
}

cudaError_t cudaDeviceSynchronize() {
  EnsureContext();
  return Record(cuCtxSynchronize());
}

// TensorFlow frees a null pointer to start the runtime.
cudaError_t cudaFree(void* data) {
  EnsureContext();
  return Record(cuMemFree(reinterpret_cast<CUdeviceptr>(data)));
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  EnsureContext();
  return Record(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(target),
                              reinterpret_cast<CUdeviceptr>(source), bytes, stream));
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  EnsureContext();
  return Record(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(target), value, bytes, stream));
}
