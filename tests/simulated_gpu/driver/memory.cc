#include "tests/simulated_gpu/driver/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>

#include "tests/simulated_gpu/driver/state.h"

namespace simulated_gpu {
namespace {

// GPU n has the addresses from kBase + n * kSpan.
constexpr uint64_t kBase = 0x200000000000, kSpan = uint64_t{1} << 32;
constexpr int kMostGpus = 8;
constexpr size_t kAlignment = 512, kPageBytes = 4096;
// So much of a new allocation is filled with NaNs, so that reading it shows.
constexpr size_t kPoisonedBytes = 64 << 20;

struct Arena {
  char* bytes = nullptr;
  uint64_t used = kPageBytes;
} arenas[kMostGpus];

auto& pinned = *new std::map<uint64_t, size_t>;
int owner_of_host_arrays = 0;

// -1 for an address of the host.
int ArenaOf(uint64_t address) {
  const uint64_t index = (address - kBase) / kSpan;
  return index < kMostGpus ? static_cast<int>(index) : -1;
}

int OwnerOf(uint64_t address) {
  return GetSettings().host_arrays ? owner_of_host_arrays : ArenaOf(address);
}

bool IsPinned(uint64_t address, size_t bytes) {
  auto range = pinned.upper_bound(address);
  if (range == pinned.begin()) return false;
  --range;
  return address + bytes <= range->first + range->second;
}

uint64_t AllocateOnHeap(size_t bytes) {
  void* data = nullptr;
  return posix_memalign(&data, kAlignment, bytes) ? 0 : reinterpret_cast<uint64_t>(data);
}

uint64_t AllocateInArena(int ordinal, size_t bytes) {
  if (ordinal >= kMostGpus) return 0;
  Arena& arena = arenas[ordinal];
  const uint64_t start = kBase + ordinal * kSpan;
  if (arena.bytes == nullptr) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* wanted = reinterpret_cast<void*>(start);
    if (mmap(wanted, kSpan, PROT_NONE, flags | MAP_FIXED_NOREPLACE, -1, 0) != wanted) return 0;
    void* backing = mmap(nullptr, kSpan, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (backing == MAP_FAILED) return 0;
    arena.bytes = static_cast<char*>(backing);
  }
  if (bytes > kSpan - arena.used) return 0;
  const uint64_t address = start + arena.used;
  arena.used += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  return address;
}

}  // namespace

uint64_t Allocate(size_t bytes) {
  const uint64_t address = GetSettings().host_arrays
                               ? AllocateOnHeap(bytes)
                               : AllocateInArena(CurrentContext()->ordinal, bytes);
  if (address) std::memset(BytesForCopy(address, bytes), 0xff, std::min(bytes, kPoisonedBytes));
  return address;
}

char* BytesForCopy(uint64_t address, size_t bytes) {
  const int ordinal = ArenaOf(address);
  if (ordinal < 0) return reinterpret_cast<char*>(address);
  const Arena& arena = arenas[ordinal];
  const uint64_t offset = address % kSpan;
  if (!arena.bytes || offset + bytes > arena.used) throw std::runtime_error("unallocated memory");
  return arena.bytes + offset;
}

char* BytesForKernel(uint64_t address, size_t bytes) {
  if (!GetSettings().host_arrays) {
    const int ordinal = ArenaOf(address);
    if (ordinal < 0 && !IsPinned(address, bytes)) throw std::runtime_error("a host address");
    if (ordinal >= 0 && ordinal != CurrentContext()->ordinal) {
      throw std::runtime_error("another GPU's memory");
    }
  }
  return BytesForCopy(address, bytes);
}

bool IsKnownToCuda(uint64_t address, size_t bytes) {
  return OwnerOf(address) >= 0 || IsPinned(address, bytes);
}

extern "C" void simulated_gpu_set_owner(int ordinal) { owner_of_host_arrays = ordinal; }

}  // namespace simulated_gpu

using namespace simulated_gpu;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER(kContext);
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *address = Allocate(bytes);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(kContext);
  if (GetSettings().host_arrays) std::free(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* data, size_t bytes, unsigned) {
  ENTER(kInit);
  pinned[reinterpret_cast<uint64_t>(data)] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* data) {
  ENTER(kInit);
  return pinned.erase(reinterpret_cast<uint64_t>(data)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
  if (posix_memalign(data, kPageBytes, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return cuMemHostRegister(*data, bytes, flags);
}

CUresult cuMemFreeHost(void* data) {
  const CUresult status = cuMemHostUnregister(data);
  if (status == CUDA_SUCCESS) std::free(data);
  return status;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(kInit);
  const int owner = OwnerOf(address);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *static_cast<CUcontext*>(value) = ContextOfDevice(HandleOf(owner));
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<unsigned*>(value) = owner < 0 ? 0 : CU_MEMORYTYPE_DEVICE;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(value) = owner;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  for (unsigned k = 0; k < count; ++k) {
    if (CUresult error = cuPointerGetAttribute(values[k], attributes[k], address)) return error;
  }
  return CUDA_SUCCESS;
}
