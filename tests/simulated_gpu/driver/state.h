// What all of the driver's calls share. Work is done at once, on the calling thread, under one
// lock. The driver refuses what NVIDIA's reference says that one refuses: work outside a context, a
// kernel or stream of another context, an image for another GPU, and too large an argument.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_STATE_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_STATE_H_

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

// cuda.h leaves these opaque. Each GPU has one context, its primary one.
struct CUctx_st {
  int ordinal;
  int architecture;
  unsigned long long id;  // a reset changes it
  bool active = false;
  unsigned flags = 0;
};

struct CUstream_st {
  CUctx_st* context;
};

namespace simulated_gpu {

// The SIMULATED_GPU_* variables, which ../README.md lists.
struct Settings {
  std::vector<int> architectures;
  int version;
  bool trace;
  bool host_arrays;
};

const Settings& GetSettings();

std::recursive_mutex& Mutex();

// Empty until cuInit.
std::vector<CUctx_st>& Contexts();
// The calling thread's.
std::vector<CUctx_st*>& ContextStack();
CUctx_st* CurrentContext();
CUctx_st* ContextOf(CUstream stream);
CUdevice HandleOf(int ordinal);
// Null if there is no such device.
CUctx_st* ContextOfDevice(CUdevice device);

// Adds one to what tests read through simulated_gpu_count.
void Count(const std::string& event);

// Calls `work` under the lock. If that throws, prints why and returns `error`.
CUresult Try(const char* action, CUresult error, const std::function<void()>& work);

enum Needs { kNothing, kInit, kContext };

CUresult Enter(const char* function, Needs needs);

// Starts a call: takes the lock, counts the call, and returns early if it must fail.
#define ENTER(needs)                                  \
  const std::lock_guard lock(simulated_gpu::Mutex()); \
  if (const CUresult error = simulated_gpu::Enter(__func__, simulated_gpu::needs)) return error

}  // namespace simulated_gpu

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_STATE_H_
