#include "cc/cuda/device.h"

#include "cc/cuda/once.h"
#include "cc/host/array.h"

namespace tf_optim::cuda {

int DeviceCount() {
  try {
    int count = 0;
    return GetDriver().cuDeviceGetCount(&count) == 0 ? count : 0;
  } catch (const std::runtime_error&) {
    return 0;
  }
}

int DeviceAt(int ordinal) {
  int device = 0;
  GetDriver().Check(GetDriver().cuDeviceGet(&device, ordinal), "find a GPU");
  return device;
}

std::optional<int> DeviceOf(const void* data) {
  // This form of the query leaves the type at 0 for memory that CUDA does not know.
  unsigned type = 0;
  int ordinal = 0, attributes[] = {kMemoryType, kDeviceOrdinal};
  void* values[] = {&type, &ordinal};
  GetDriver().Check(GetDriver().cuPointerGetAttributes(2, attributes, values, AddressOf(data)),
                    "locate an array");
  return type == kDeviceMemory ? std::optional(ordinal) : std::nullopt;
}

// It is never released, since kernels stay loaded in it.
CUctx_st* PrimaryContext(int ordinal) {
  static auto& retained = *new OncePerKey<int, CUctx_st*>;
  return retained.Get(ordinal, [&] {
    CUctx_st* context = nullptr;
    GetDriver().Check(GetDriver().cuDevicePrimaryCtxRetain(&context, DeviceAt(ordinal)),
                      "open a GPU");
    return context;
  });
}

void CheckStream(void* stream, CUctx_st* context) {
  const ScopedContext current(context);
  if (ContextOf(static_cast<CUstream_st*>(stream)) != context) {
    Refuse("the stream does not belong to the GPU that holds the arrays");
  }
}

std::shared_ptr<void> Allocate(CUctx_st* context, size_t bytes) {
  const Driver& driver = GetDriver();
  const ScopedContext current(context);
  DevicePointer address = 0;
  driver.Check(driver.cuMemAlloc_v2(&address, bytes), "allocate memory");
  // A destructor may run on any thread, and must not throw.
  return {reinterpret_cast<void*>(address), [&driver, context](void* memory) {
            if (driver.cuCtxPushCurrent_v2(context) != 0) return;
            driver.cuCtxSynchronize();
            driver.cuMemFree_v2(AddressOf(memory));
            CUctx_st* popped;
            driver.cuCtxPopCurrent_v2(&popped);
          }};
}

}  // namespace tf_optim::cuda
