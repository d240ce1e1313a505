#include "cc/cpu/run.h"

#include <algorithm>

namespace tf_optim::cpu {
namespace {

// A strip of gated blocks pays off only if it is tall, so one thread takes several chunks at once.
int64_t ChunksAtOnce(const Tensor& t, const Task& task) {
  constexpr int64_t kStripRows = 64;
  return t.by_strips ? std::max<int64_t>(kStripRows / task.units_per_chunk, 1) : 1;
}

void Add(const Sums& part, Sums& total) {
  for (int k = 0; k < kSumCount; ++k) total.value[k] += part.value[k];
}

// Marks the variables that one thread should take through all their passes, so that the later ones
// find them in its cache. They are small enough for that, and too small to keep other threads
// waiting.
std::vector<bool> ChooseWhole(const Job& job, int threads) {
  constexpr int64_t kCachedElements = 1 << 20;
  const auto fits = [](const Tensor& t) { return t.factored && t.size <= kCachedElements; };
  int64_t elements = 0;
  for (const Tensor& t : job.tensors) elements += fits(t) ? t.size : 0;
  std::vector<bool> whole;
  for (const Tensor& t : job.tensors) {
    whole.push_back(job.sweeps.size() > 1 && fits(t) && t.size * 4 * threads <= elements);
  }
  return whole;
}

// However the chunks are shared out, each has the same units and their sums are added in order.
class Runner {
 public:
  Runner(const Job& job, const Call& call, const Threads& threads, const CpuKernels& kernels)
      : job_(job),
        call_(call),
        threads_(threads),
        kernels_(kernels),
        whole_(ChooseWhole(job, threads.count)) {}

  void RunWholeVariables() const {
    std::vector<int32_t> chosen;
    int64_t elements = 0;
    for (size_t k = 0; k < whole_.size(); ++k) {
      if (!whole_[k]) continue;
      chosen.push_back(static_cast<int32_t>(k));
      elements += job_.tensors[k].size;
    }
    ParallelFor(threads_, chosen.size(), elements, [&](int64_t first, int64_t last) {
      for (int64_t k = first; k < last; ++k) RunWhole(chosen[k]);
    });
  }

  // For all the other variables.
  void RunSweep(const Sweep& sweep) const {
    Sums* partials = reinterpret_cast<Sums*>(call_.scratch + job_.partials);
    ParallelFor(threads_, sweep.chunks, sweep.elements, [&](int64_t first, int64_t last) {
      auto task = std::partition_point(sweep.tasks.begin(), sweep.tasks.end(), [&](const Task& t) {
        return t.first_chunk + t.chunks <= first;
      });
      for (int64_t chunk = first; chunk < last; ++chunk) {
        if (chunk == task->first_chunk + task->chunks) ++task;
        if (whole_[task->tensor]) continue;
        partials[chunk] = RunChunk(sweep.pass, *task, chunk - task->first_chunk);
      }
    });
    for (const Task& task : sweep.tasks) {
      if (whole_[task.tensor]) continue;
      Sums total = {};
      for (int64_t k = 0; k < task.chunks; ++k) Add(partials[task.first_chunk + k], total);
      call_.sums[job_.tensors[task.tensor].id] = total;
    }
  }

 private:
  Sums RunChunk(Pass pass, const Task& task, int64_t chunk) const {
    const Tensor& t = job_.tensors[task.tensor];
    const int64_t at_once = ChunksAtOnce(t, task);
    Sums sums = {};
    if (chunk % at_once != 0) return sums;
    const int64_t end = std::min((chunk + at_once) * task.units_per_chunk, task.units);
    kernels_.run_units(pass, call_, t, chunk * task.units_per_chunk, end, &sums);
    return sums;
  }

  void RunWhole(int32_t tensor) const {
    for (const Sweep& sweep : job_.sweeps) {
      const auto task = std::partition_point(sweep.tasks.begin(), sweep.tasks.end(),
                                             [&](const Task& t) { return t.tensor < tensor; });
      if (task == sweep.tasks.end() || task->tensor != tensor) continue;
      Sums total = {};
      for (int64_t k = 0; k < task->chunks; ++k) Add(RunChunk(sweep.pass, *task, k), total);
      call_.sums[job_.tensors[tensor].id] = total;
    }
  }

  const Job& job_;
  const Call& call_;
  const Threads& threads_;
  const CpuKernels& kernels_;
  const std::vector<bool> whole_;
};

}  // namespace

void Run(const Job& job, void* scratch, Sums* sums, const Threads& threads,
         const CpuKernels& kernels) {
  Call call = job.call;
  call.scratch = static_cast<char*>(scratch);
  call.sums = sums;
  std::fill_n(sums, job.id_count, Sums{});
  const Runner runner(job, call, threads, kernels);
  runner.RunWholeVariables();
  for (const Sweep& sweep : job.sweeps) runner.RunSweep(sweep);
}

}  // namespace tf_optim::cpu
