// What NVRTC declares for the files of cc/cuda/kernels, on the host. grid.cc runs the threads.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_HOST_DEVICE_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_HOST_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __grid_constant__ &  // so that every kernel is called as a Kernel
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx;

namespace fibers {

using Kernel = void (*)(const void* argument);

template <class Argument>
constexpr size_t ArgumentBytes(void (*)(const Argument&)) {
  return sizeof(Argument);
}

// What a general kernel reads in place of the constants of a specialised one. See nvrtc.cc.
extern uint8_t signature[256];

enum class Collective { kBlockBarrier, kWarpBarrier, kShuffle, kVote };

// Waits for the other threads of the block or warp, and returns the values of the warp's lanes.
const uint64_t* Meet(Collective collective, unsigned mask, uint64_t value);

// False if the threads of a block diverged at a barrier or a shuffle.
bool RunGrid(dim3 grid, dim3 block, Kernel kernel, const void* argument);

// Aligned as on a GPU, so that UBSan reports what would be a misaligned address there.
template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
};

}  // namespace fibers

using float4 = fibers::Vector4<float>;
using ushort4 = fibers::Vector4<uint16_t>;
using uchar4 = fibers::Vector4<uint8_t>;

template <class T>
void __stwb(T* target, T value) {
  *target = value;
}

inline void __syncthreads() { Meet(fibers::Collective::kBlockBarrier, ~0u, 0); }
inline void __syncwarp(unsigned mask) { Meet(fibers::Collective::kWarpBarrier, mask, 0); }

inline int __any_sync(unsigned mask, int predicate) {
  const uint64_t* votes = Meet(fibers::Collective::kVote, mask, predicate != 0);
  uint64_t any = 0;
  for (int lane = 0; lane < 32; ++lane) any |= votes[lane];
  return static_cast<int>(any);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* lanes = Meet(fibers::Collective::kShuffle, mask, bits);
  std::memcpy(&value, &lanes[lane], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_HOST_DEVICE_H_
