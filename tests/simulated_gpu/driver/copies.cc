// Copies and fills.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "tests/simulated_gpu/driver/memory.h"
#include "tests/simulated_gpu/driver/state.h"

using namespace simulated_gpu;

namespace {

CUdeviceptr AddressOf(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

CUresult Copy(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  if (bytes == 0) return CUDA_SUCCESS;
  if (GetSettings().trace) std::fprintf(stderr, "simulated GPU: copy %zu bytes\n", bytes);
  return Try("copy", CUDA_ERROR_INVALID_VALUE,
             [&] { std::memcpy(BytesForCopy(target, bytes), BytesForCopy(source, bytes), bytes); });
}

CUresult CopyBetweenDevices(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  const bool known = bytes == 0 || (IsKnownToCuda(target, bytes) && IsKnownToCuda(source, bytes));
  return known ? Copy(target, source, bytes) : CUDA_ERROR_INVALID_VALUE;
}

template <class T>
CUresult Fill(CUdeviceptr target, T value, size_t count, CUstream stream) {
  if (ContextOf(stream) != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  if (count == 0) return CUDA_SUCCESS;
  return Try("fill memory", CUDA_ERROR_INVALID_VALUE, [&] {
    std::fill_n(reinterpret_cast<T*>(BytesForKernel(target, count * sizeof value)), count, value);
  });
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream) {
  ENTER(kContext);
  return Copy(target, source, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream) {
  ENTER(kContext);
  return Copy(target, AddressOf(source), bytes);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream) {
  ENTER(kContext);
  return Copy(AddressOf(target), source, bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  ENTER(kContext);
  if (ContextOf(stream) != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  return CopyBetweenDevices(target, source, bytes);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext, CUdeviceptr source, CUcontext,
                           size_t bytes, CUstream) {
  ENTER(kContext);
  return CopyBetweenDevices(target, source, bytes);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return cuMemcpyHtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoHAsync(target, source, bytes, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  ENTER(kContext);
  return Fill(target, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
  ENTER(kContext);
  return Fill(target, value, count, stream);
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t count) {
  return cuMemsetD8Async(target, value, count, nullptr);
}

CUresult cuMemsetD32(CUdeviceptr target, unsigned value, size_t count) {
  return cuMemsetD32Async(target, value, count, nullptr);
}
