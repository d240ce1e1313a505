// A call of the CUDA kernels on arrays that some other Python library owns.
#ifndef TF_OPTIM_PYTHON_GPU_CALL_H_
#define TF_OPTIM_PYTHON_GPU_CALL_H_

#include <pybind11/stl.h>

#include "cc/cuda/device.h"
#include "cc/cuda/run.h"
#include "cc/python/dlpack.h"
#include "cc/python/host_arrays.h"

namespace tf_optim {

// Exporting hundreds of arrays takes longer than a step on a GPU, so they are bound once. Settings
// and gradients are read on the device, and may be changed in place between runs.
class GpuCall {
 public:
  GpuCall(Phase phase, const std::string& plan, const Objects& state, const Objects& inputs,
          const Objects& settings, const pybind11::object& sums, uintptr_t stream)
      : stream_(stream) {
    job_ = MakeJob(ParsePlan(plan), phase, {Borrow(state), Borrow(inputs), Borrow(settings)});
    const Array result = Borrow(sums);
    const Shape shape = {job_.id_count, kSumCount};
    if (result.dtype != DType::kFloat64 || result.shape != shape) {
      Refuse("sums must be float64 of shape ", Describe(shape), ", got ", Describe(result.dtype),
             " of shape ", Describe(result.shape));
    }
    sums_ = static_cast<Sums*>(result.data);
    const pybind11::gil_scoped_release release;
    context_ = cuda::PrimaryContext(device_.value_or(0));
    cuda::CheckStream(reinterpret_cast<void*>(stream_), context_);
    const cuda::ScopedContext current(context_);
    cuda::Prepare(job_, reinterpret_cast<void*>(stream_));
    scratch_ = cuda::Allocate(context_, job_.scratch_bytes);
  }

  void Enqueue() const {
    const cuda::ScopedContext current(context_);
    cuda::Run(job_, scratch_.get(), sums_, reinterpret_cast<void*>(stream_));
  }

 private:
  Array Borrow(const pybind11::object& object) {
    Array array = dlpack::ArrayIn(capsules_.emplace_back(dlpack::Export(object, stream_)));
    if (ElementCount(array.shape) == 0) return array;
    const std::optional<int> device = cuda::DeviceOf(array.data);
    if (!device) Refuse("an array of shape ", Describe(array.shape), " is not in GPU memory");
    if (device_ && device_ != device) Refuse("the arrays are on GPUs ", *device_, " and ", *device);
    device_ = device;
    return array;
  }

  std::vector<Array> Borrow(const Objects& objects) {
    std::vector<Array> arrays;
    for (const pybind11::object& object : objects) arrays.push_back(Borrow(object));
    return arrays;
  }

  uintptr_t stream_;
  Objects capsules_;
  std::optional<int> device_;
  CUctx_st* context_ = nullptr;
  Job job_;
  Sums* sums_ = nullptr;
  std::shared_ptr<void> scratch_;  // last, so that it waits for the GPU before the arrays go
};

template <Phase kPhase>
void DefineBinder(pybind11::module_& module, const char* name, const char* doc) {
  module.def(
      name,
      [](const std::string& plan, const Objects& state, const Objects& inputs,
         const Objects& settings, const py::object& sums,
         uintptr_t stream) { return GpuCall(kPhase, plan, state, inputs, settings, sums, stream); },
      doc, py::arg("plan"), py::arg("state"), py::arg("inputs"), py::arg("settings"),
      py::arg("sums"), py::kw_only(), py::arg("stream") = 0);
}

inline void DefineGpuCalls(pybind11::module_ module) {
  module.def("device_count", &cuda::DeviceCount, "0 if there is no usable driver.");
  // On demand, because importing the module must not start the driver.
  module.def("__getattr__", [](const std::string& name) {
    if (name != "emulated") throw py::attribute_error("tf_optim_kernels.cuda has no " + name);
    return cuda::DeviceCount() > 0 && cuda::GetDriver().emulated;
  });
  pybind11::class_<GpuCall>(module, "Call")
      .def("enqueue", &GpuCall::Enqueue, "Adds the call to its stream, and does not wait.");
  DefineBinder<Phase::kMeasure>(module, "bind_measure", "A Call that only fills `sums`.");
  DefineBinder<Phase::kApply>(module, "bind_apply", "A Call that updates the state in place.");
}

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_GPU_CALL_H_
