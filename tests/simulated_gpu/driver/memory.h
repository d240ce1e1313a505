// Device memory. It is one of two kinds:
//
// - By default each GPU has a range of addresses that is mapped with no access, so the host crashes
//   if it reads one. The bytes live in a second mapping. Nothing is ever freed.
// - With SIMULATED_GPU_HOST_ARRAYS it is the host's heap. Then NumPy's arrays serve as a GPU's,
//   kernels that were compiled for the host can run, and a sanitizer sees each allocation.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_MEMORY_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_MEMORY_H_

#include <cstddef>
#include <cstdint>

namespace simulated_gpu {

// On the current GPU. Returns 0 if there is no room.
uint64_t Allocate(size_t bytes);

// Where a copy finds an address of the host or of any GPU.
char* BytesForCopy(uint64_t address, size_t bytes);

// Where a kernel finds an address. Throws unless it is the current GPU's, or pinned.
char* BytesForKernel(uint64_t address, size_t bytes);

// Whether it is any GPU's, or pinned.
bool IsKnownToCuda(uint64_t address, size_t bytes);

}  // namespace simulated_gpu

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_MEMORY_H_
