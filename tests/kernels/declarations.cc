// Compiles only if what cc/cuda declares agrees with NVIDIA's headers.
#include <cuda.h>
#include <nvrtc.h>

#include <type_traits>

#include "cc/cuda/driver.h"
#include "cc/cuda/nvrtc.h"

namespace tf_optim::cuda {

// cc/cuda writes NVIDIA's enumerations as int.
template <class T, class = void>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using Type = int;
};
template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <class Result, class... Arguments>
struct Plain<Result(Arguments...)> {
  using Type = typename Plain<Result>::Type(typename Plain<Arguments>::Type...);
};

constexpr bool SameText(const char* a, const char* b) {
  return *a == *b && (*a == '\0' || SameText(a + 1, b + 1));
}

// A macro in NVIDIA's header would mean that the name is that of an obsolete version.
#define EXPANDED(name) #name
#define COMPARE(name, ...)                                                      \
  static_assert(std::is_same_v<Plain<decltype(name)>::Type, int(__VA_ARGS__)>); \
  static_assert(SameText(#name, EXPANDED(name)));
TF_OPTIM_DRIVER_FUNCTIONS(COMPARE)
TF_OPTIM_NVRTC_FUNCTIONS(COMPARE)

static_assert(std::is_same_v<Plain<decltype(nvrtcGetErrorString)>::Type, const char*(int)>);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kDeviceOrdinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kDeviceMemory == CU_MEMORYTYPE_DEVICE);

}  // namespace tf_optim::cuda
