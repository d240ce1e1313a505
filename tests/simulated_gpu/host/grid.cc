// Runs a CUDA grid on one host thread, with a fiber for each thread of a block.
//
// A thread runs alone until it reaches a barrier, a shuffle or its end. That is as far apart as a
// GPU may let threads drift, so a missing barrier changes the result. Blocks run from last to
// first, and their threads in an order that flips from one block and launch to the next.
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "cc/cpu/parallel.h"
#include "tests/simulated_gpu/host/device.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

#define UNINSTRUMENTED __attribute__((noinline, no_sanitize("address", "undefined")))

dim3 threadIdx, blockIdx;

namespace fibers {

uint8_t signature[256];

namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 512 << 10;

struct Fiber {
  void* resume_at[5];  // for __builtin_setjmp
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Thread : Fiber {
  std::unique_ptr<char[]> memory;
  bool started = false;
  bool finished = false;
  std::optional<Collective> waits_at;
  uint64_t offered = 0;
};

Fiber scheduler;
std::deque<Thread> threads;
uint64_t exchanged[kMaxThreads];
Kernel current_kernel;
const void* current_argument;

UNINSTRUMENTED void Jump(Fiber& to) { __builtin_longjmp(to.resume_at, 1); }

// swapcontext would make a system call at every switch, so a context only starts a fiber.
UNINSTRUMENTED void Switch(Fiber& from, Fiber& to, const ucontext_t* start = nullptr) {
  [[maybe_unused]] void* fake_stack = nullptr;
  if (__builtin_setjmp(from.resume_at) == 0) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    if (start != nullptr) setcontext(start);
    Jump(to);
  }
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// A fiber serves the thread with its number in every block.
void ThreadMain() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  Thread& self = threads[threadIdx.x];
  while (true) {
    current_kernel(current_argument);
    self.finished = true;
    Switch(self, scheduler);
  }
}

void Start(Thread& thread) {
  thread.memory.reset(new char[kStackBytes]);
  thread.stack = thread.memory.get();
  thread.stack_bytes = kStackBytes;
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.memory.get(), 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, ThreadMain, 0);
  Switch(scheduler, thread, &context);
}

void Resume(unsigned index) {
  Thread& thread = threads[index];
  threadIdx.x = index;
  thread.started ? Switch(scheduler, thread) : Start(thread);
}

// Lets threads [first, first + count) go on, if all of them wait at `collective`.
bool Release(unsigned first, unsigned count, Collective collective) {
  for (unsigned k = first; k < first + count; ++k) {
    if (threads[k].waits_at != collective) return false;
  }
  for (unsigned k = first; k < first + count; ++k) {
    threads[k].waits_at.reset();
    exchanged[k] = threads[k].offered;
  }
  return true;
}

// Runs a warp until it ends, reaches a block barrier, or diverges.
void RunWarp(unsigned first, bool backwards) {
  std::optional<Collective> collective;
  do {
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      const unsigned k = first + (backwards ? kWarpSize - 1 - lane : lane);
      if (!threads[k].finished && !threads[k].waits_at) Resume(k);
    }
    collective = threads[first].waits_at;
  } while (collective && collective != Collective::kBlockBarrier &&
           Release(first, kWarpSize, *collective));
}

// False if some threads wait for others that never come.
bool RunBlock(unsigned count, bool backwards) {
  for (unsigned k = 0; k < count; ++k) threads[k].finished = false;
  do {
    for (unsigned first = 0; first < count; first += kWarpSize) {
      RunWarp(backwards ? count - kWarpSize - first : first, backwards);
    }
  } while (Release(0, count, Collective::kBlockBarrier));
  return std::all_of(threads.begin(), threads.begin() + count,
                     [](const Thread& thread) { return thread.finished; });
}

}  // namespace

const uint64_t* Meet(Collective collective, unsigned mask, uint64_t value) {
  Thread& self = threads[threadIdx.x];
  self.offered = value;
  self.waits_at = collective;
  // Only whole warps are simulated. With any other mask, the launch fails.
  if (mask != ~0u) self.waits_at.reset();
  Switch(self, scheduler);
  return exchanged + threadIdx.x / kWarpSize * kWarpSize;
}

bool RunGrid(dim3 grid, dim3 block, Kernel kernel, const void* argument) {
  static bool backwards = false;
  if (threads.size() < block.x) threads.resize(block.x);
  current_kernel = kernel;
  current_argument = argument;
  bool converged = true;
  // ParallelFor is here to flush denormals, as NVRTC's --ftz=true does.
  tf_optim::cpu::ParallelFor({}, 1, 0, [&](int64_t, int64_t) {
    for (blockIdx.x = grid.x; converged && blockIdx.x-- > 0;) {
      backwards = !backwards;
      converged = RunBlock(block.x, backwards);
    }
  });
  if (!converged) threads.clear();
  return converged;
}

}  // namespace fibers
