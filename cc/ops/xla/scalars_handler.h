// Runs the custom call that scalars_lowering.h emits. step_handlers.cc registers it.
#ifndef TF_OPTIM_OPS_XLA_SCALARS_HANDLER_H_
#define TF_OPTIM_OPS_XLA_SCALARS_HANDLER_H_

#include "cc/host/scalars.h"
#include "cc/ops/xla/ffi.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/scalars.h"
#endif

namespace tf_optim::scalars_handler {

inline void Run(ffi::ThreadPool&, const ScalarProgram& program, void* scratch) {
  RunScalars(program, scratch);
}

#ifdef TF_OPTIM_CUDA
inline void Run(CUstream_st* stream, const ScalarProgram& program, void* scratch) {
  cuda::RunScalars(program, scratch, stream);
}
#endif

inline Array CellsOf(const ffi::AnyBuffer& buffer) {
  Array array = ArrayOf(buffer);
  if (buffer.element_type() == ffi::DataType::PRED) array.dtype = DType::kUInt8;
  return array;
}

template <class Device>
ffi::Error Handle(Device device, ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> scratch,
                  ffi::RemainingRets results, std::string_view text) {
  return GuardedForXla([&] {
    std::vector<Array> inputs, outputs;
    for (size_t k = 0; k < arguments.size(); ++k) {
      inputs.push_back(CellsOf(arguments.get<ffi::AnyBuffer>(k).value()));
    }
    for (size_t k = 0; k < results.size(); ++k) {
      outputs.push_back(CellsOf(*results.get<ffi::AnyBuffer>(k).value()));
    }
    Run(device, BindScalars(ParseScalars(text), inputs, outputs), scratch->untyped_data());
  });
}

template <class Context>
auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .RemainingRets()
      .template Attr<std::string_view>("program");
}

}  // namespace tf_optim::scalars_handler

#endif  // TF_OPTIM_OPS_XLA_SCALARS_HANDLER_H_
