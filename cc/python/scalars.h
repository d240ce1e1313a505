// Scalar programs on plain arrays, with uint8 for bool. cc/host/scalars.h describes them.
#ifndef TF_OPTIM_PYTHON_SCALARS_H_
#define TF_OPTIM_PYTHON_SCALARS_H_

#include "cc/host/scalars.h"
#include "cc/python/host_arrays.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/scalars.h"
#include "cc/python/one_gpu.h"
#endif

namespace tf_optim {

inline void ScalarsOnCpu(const std::string& text, const Objects& inputs, const Objects& outputs) {
  const ScalarProgram program =
      BindScalars(ParseScalars(text), HostArrays(inputs, false), HostArrays(outputs, true));
  RunScalars(program, std::vector<Cell>(program.cell_count).data());
}

inline void DefineScalars(py::module_& module) {
  module.def("scalars", &ScalarsOnCpu, "Runs a scalar program.", py::arg("program"),
             py::arg("inputs"), py::arg("outputs"));
  module.attr("instructions_per_launch") = Passage::kCapacity;
}

#ifdef TF_OPTIM_CUDA
inline void ScalarsOnGpu(const std::string& text, const Objects& inputs, const Objects& outputs,
                         uintptr_t stream) {
  OneGpu gpu(stream);
  const ScalarProgram program =
      BindScalars(ParseScalars(text), gpu.Borrow(inputs), gpu.Borrow(outputs));
  gpu.Run([&](CUctx_st* context, void* on) {
    cuda::RunScalars(program, cuda::Allocate(context, program.ScratchBytes()).get(), on);
  });
}

inline void DefineGpuScalars(py::module_& module) {
  module.def("scalars", &ScalarsOnGpu, "Runs a scalar program, and waits for it.",
             py::arg("program"), py::arg("inputs"), py::arg("outputs"), py::kw_only(),
             py::arg("stream") = 0);
}
#endif

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_SCALARS_H_
