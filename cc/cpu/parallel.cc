#include "cc/cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tf_optim::cpu {
namespace {

// Waking a thread takes about as long as updating this many elements.
constexpr int64_t kElementsPerThread = 1 << 16;

// TensorFlow's own threads flush denormals and others do not. Results must not depend on which
// thread took a chunk, and decayed moments would otherwise slow the arithmetic down a lot.
class ScopedFlushToZero {
 public:
  ScopedFlushToZero() : saved_(Read()) { Write(saved_ | kFlush); }
  ~ScopedFlushToZero() { Write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // flush to zero, and denormals are zero
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Read() { return 0; }
  static void Write(uint64_t) {}
#endif
  const uint64_t saved_;
};

// In a virtual machine Linux often wakes a thread on its waker's core, while another is idle, and
// moves it only milliseconds later. The thread's affinity ends as it was.
void MoveOffCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

// A helper that starts late finds nothing left to claim, and never touches `body`.
class SharedLoop {
 public:
  SharedLoop(int64_t items, int workers, const std::function<void(int64_t, int64_t)>& body)
      : items_(items), workers_(workers), body_(&body) {}

  void Work() {
    const ScopedFlushToZero flush;
    int64_t first = next_.load();
    while (first < items_) {
      // Long ranges first keep memory access sequential; short ones last even out the finish.
      const int64_t last = first + std::max<int64_t>((items_ - first) / (4 * workers_), 1);
      if (!next_.compare_exchange_weak(first, last)) continue;
      (*body_)(first, last);
      if (finished_.fetch_add(last - first) + (last - first) == items_) {
        const std::lock_guard lock(mutex_);
        all_finished_.notify_one();
      }
      first = next_.load();
    }
  }

  void Wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_.load() == items_; });
  }

 private:
  const int64_t items_;
  const int workers_;
  const std::function<void(int64_t, int64_t)>* body_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> finished_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

}  // namespace

void ParallelFor(const Threads& threads, int64_t items, int64_t elements,
                 const std::function<void(int64_t, int64_t)>& body) {
  const int workers =
      static_cast<int>(std::min({int64_t{threads.count}, items, elements / kElementsPerThread}));
  if (workers <= 1) {
    const ScopedFlushToZero flush;
    body(0, items);
    return;
  }
  const auto loop = std::make_shared<SharedLoop>(items, workers, body);
  const int core = sched_getcpu();
  try {
    for (int k = 1; k < workers; ++k)
      threads.schedule([loop, core] {
        MoveOffCore(core);
        loop->Work();
      });
  } catch (const std::exception&) {
    // No more threads are to be had. Those that did start share the work with this one.
  }
  std::this_thread::yield();  // to a helper that was woken on this core
  loop->Work();
  loop->Wait();
}

}  // namespace tf_optim::cpu
