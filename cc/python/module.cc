// tf_optim_kernels: the kernels on plain arrays, for tests and benchmarks. It needs no TensorFlow.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>

#include "cc/cpu/run.h"
#include "cc/python/host_arrays.h"
#include "cc/python/quantize.h"
#include "cc/python/scalars.h"

#ifdef TF_OPTIM_CUDA
#include "cc/python/gpu_call.h"
#include "cc/python/gpu_compile.h"
#endif

namespace tf_optim {
namespace {

// Starts a thread for each piece of work, and joins them all on destruction.
class OwnThreads {
 public:
  explicit OwnThreads(int count) : count_(count) {
    if (count < 1) Refuse("threads must be at least 1, got ", count);
  }
  ~OwnThreads() {
    for (std::thread& thread : threads_) thread.join();
  }

  cpu::Threads Pool() {
    return {count_, [this](std::function<void()> work) { threads_.emplace_back(std::move(work)); }};
  }

 private:
  int count_;
  std::vector<std::thread> threads_;
};

template <Phase kPhase>
py::array_t<double> RunOnCpu(const std::string& plan, const Objects& state, const Objects& inputs,
                             const Objects& settings, int threads,
                             const std::string& instruction_set) {
  const Operands operands = {HostArrays(state, kPhase == Phase::kApply), HostArrays(inputs, false),
                             HostArrays(settings, false)};
  const Job job = MakeJob(ParsePlan(plan), kPhase, operands);
  CheckRowIds(job);
  py::array_t<double> sums({job.id_count, int64_t{kSumCount}});
  Sums* result = reinterpret_cast<Sums*>(sums.mutable_data());
  {
    const py::gil_scoped_release release;
    const std::unique_ptr<double[]> scratch(new double[job.scratch_bytes / sizeof(double)]);
    OwnThreads own(threads);
    cpu::Run(job, scratch.get(), result, own.Pool(), cpu::KernelsFor(instruction_set));
  }
  return sums;
}

void StreamArrays(const py::object& source_object, const Objects& target_objects, int threads) {
  const Array source = HostArray(source_object, false);
  std::vector<float*> targets;
  for (const Array& target : HostArrays(target_objects, true)) {
    if (source.dtype != DType::kFloat32 || target.dtype != source.dtype ||
        target.shape != source.shape) {
      Refuse("stream needs float32 arrays of one shape");
    }
    targets.push_back(static_cast<float*>(target.data));
  }
  if (targets.empty() || targets.size() > 4) Refuse("stream needs from 1 to 4 targets");
  const CpuKernels& kernels = cpu::KernelsFor();
  const int64_t size = ElementCount(source.shape);
  constexpr int64_t kChunk = 1 << 14;
  const py::gil_scoped_release release;
  OwnThreads own(threads);
  cpu::ParallelFor(own.Pool(), (size + kChunk - 1) / kChunk, size,
                   [&](int64_t first, int64_t last) {
                     kernels.stream(static_cast<const float*>(source.data), targets.data(),
                                    static_cast<int>(targets.size()), first * kChunk,
                                    std::min(last * kChunk, size));
                   });
}

py::dict CoefficientsByRule() {
  py::dict rules;
  for (const RuleInfo& rule : AllRules()) {
    rules[py::cast(rule.name)] = py::cast(rule.coefficient_names).attr("split")(",");
  }
  return rules;
}

template <Phase kPhase>
void DefineStep(py::module_& module, const char* name, const char* doc) {
  module.def(name, &RunOnCpu<kPhase>, doc, py::arg("plan"), py::arg("state"), py::arg("inputs"),
             py::arg("settings"), py::kw_only(), py::arg("threads") = 1,
             py::arg("instruction_set") = "");
}

}  // namespace

PYBIND11_MODULE(tf_optim_kernels, module) {
  module.doc() = "The kernels of tf_optim on plain arrays. cc/host/job.h describes the arguments.";
  module.def("instruction_sets", &cpu::InstructionSets, "The sets that this machine can run.");
  module.def("default_instruction_set", &cpu::DefaultInstructionSet);
  module.def("rules", &CoefficientsByRule, "Each rule's name, with those of its coefficients.");
  DefineStep<Phase::kMeasure>(module, "measure", "Returns sums over the gradients.");
  DefineStep<Phase::kApply>(module, "apply", "Updates the state in place, and returns the sums.");
  DefineQuantize(module);
  DefineScalars(module);
  module.def("stream", &StreamArrays, "Adds `source` to each target: a yardstick for memory speed.",
             py::arg("source"), py::arg("targets"), py::kw_only(), py::arg("threads") = 1);
#ifdef TF_OPTIM_CUDA
  py::module_ gpu = module.def_submodule("cuda", "The CUDA kernels, on arrays with DLPack.");
  DefineGpuCalls(gpu);
  DefineGpuQuantize(gpu);
  DefineGpuScalars(gpu);
  DefineGpuCompile(gpu);
#endif
}

}  // namespace tf_optim
