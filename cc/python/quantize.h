// The rounding to simulated formats, on plain arrays.
#ifndef TF_OPTIM_PYTHON_QUANTIZE_H_
#define TF_OPTIM_PYTHON_QUANTIZE_H_

#include "cc/cpu/quantize.h"
#include "cc/python/host_arrays.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/quantize.h"
#include "cc/python/one_gpu.h"
#endif

namespace tf_optim {

inline QuantizeCall BindQuantize(const QuantizeFormat& format, const Array& x, const Array& y,
                                 const Array& emax, const Array& count) {
  if (y.dtype != x.dtype || y.shape != x.shape) Refuse("y must have the dtype and shape of x");
  return MakeQuantizeCall(format, x, emax, count, y.data);
}

inline void QuantizeOnCpu(const QuantizeFormat& format, const py::object& x, const py::object& y,
                          const py::object& emax, const py::object& count,
                          const std::string& instruction_set) {
  const QuantizeCall call = BindQuantize(format, HostArray(x, false), HostArray(y, true),
                                         HostArray(emax, false), HostArray(count, false));
  const py::gil_scoped_release release;
  cpu::Quantize(call, {}, cpu::KernelsFor(instruction_set));
}

inline void DefineQuantize(py::module_& module) {
  py::class_<QuantizeFormat>(module, "Format")
      .def(py::init(&MakeQuantizeFormat), py::arg("ebits"), py::arg("fbits"), py::arg("denorm"),
           py::arg("stochastic"), py::arg("key"));
  module.def("quantize", &QuantizeOnCpu, "Rounds `x` into `y`.", py::arg("format"), py::arg("x"),
             py::arg("y"), py::arg("emax"), py::arg("count"), py::kw_only(),
             py::arg("instruction_set") = "");
}

#ifdef TF_OPTIM_CUDA
inline void QuantizeOnGpu(const QuantizeFormat& format, const py::object& x, const py::object& y,
                          const py::object& emax, const py::object& count, uintptr_t stream) {
  OneGpu gpu(stream);
  const std::vector<Array> arrays = gpu.Borrow({x, y, emax, count});
  const QuantizeCall call = BindQuantize(format, arrays[0], arrays[1], arrays[2], arrays[3]);
  if (call.size > 0) gpu.Run([&](CUctx_st*, void* on) { cuda::Quantize(call, on); });
}

inline void DefineGpuQuantize(py::module_& module) {
  module.def("quantize", &QuantizeOnGpu, "Enqueues the rounding. Keep the arrays until it is done.",
             py::arg("format"), py::arg("x"), py::arg("y"), py::arg("emax"), py::arg("count"),
             py::kw_only(), py::arg("stream") = 0);
}
#endif

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_QUANTIZE_H_
