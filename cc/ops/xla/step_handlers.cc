// Runs the custom call that step_lowering.cc emits.
#include "cc/cpu/run.h"
#include "cc/ops/xla/ffi.h"
#include "cc/ops/xla/members.h"
#include "cc/ops/xla/scalars_handler.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/run.h"
#endif

namespace tf_optim {
namespace {

void Run(ffi::ThreadPool& pool, const Job& job, void* scratch, Sums* sums) {
  cpu::Run(job, scratch, sums, ThreadsOf(pool));
}

#ifdef TF_OPTIM_CUDA
void Run(CUstream_st* stream, const Job& job, void* scratch, Sums* sums) {
  cuda::Run(job, scratch, sums, stream);
}
#endif

// A custom call must not fail on data: XLA has by then given it the buffers of other variables. So
// row ids are not checked here, and the kernels ignore those that are out of range.
//
// The state's results alias its operands, so writing through the operands is writing the results.
template <class Device>
ffi::Error Step(Device device, ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> sums,
                ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets, std::string_view plan,
                bool apply, int64_t state_count, int64_t setting_count) {
  return GuardedForXla([&] {
    const int64_t count = static_cast<int64_t>(arguments.size());
    Operands operands;
    Members members;
    for (int64_t k = 0; k < count; ++k) {
      const auto buffer = arguments.get<ffi::AnyBuffer>(k);
      if (!buffer.has_value()) Refuse("operand ", k, " is not an array");
      const bool is_key = buffer->element_type() == ffi::DataType::U64 && buffer->size_bytes() == 8;
      if (std::is_same_v<Device, ffi::ThreadPool> && k == state_count - 1 && is_key) {
        members.Open(*static_cast<const uint64_t*>(buffer->untyped_data()), operands.state);
        continue;
      }
      auto& list = k < state_count             ? operands.state
                   : k < count - setting_count ? operands.inputs
                                               : operands.settings;
      list.push_back(ArrayOf(*buffer));
    }
    const Job job = MakeJob(ParsePlan(plan), apply ? Phase::kApply : Phase::kMeasure, operands);
    void* space = members.Scratch(job.scratch_bytes, scratch->untyped_data());
    Run(device, job, space, static_cast<Sums*>(sums->untyped_data()));
  });
}

template <class Context>
auto BindStep() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .RemainingRets()
      .template Attr<std::string_view>("plan")
      .template Attr<bool>("apply")
      .template Attr<int64_t>("state_count")
      .template Attr<int64_t>("setting_count");
}

XLA_FFI_DEFINE_HANDLER(kStepOnHost, Step<ffi::ThreadPool>, BindStep<ffi::ThreadPool>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "tf_optim_step", "Host", kStepOnHost);
XLA_FFI_DEFINE_HANDLER(kScalarsOnHost, scalars_handler::Handle<ffi::ThreadPool>,
                       scalars_handler::Bind<ffi::ThreadPool>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "tf_optim_scalars", "Host", kScalarsOnHost);

#ifdef TF_OPTIM_CUDA
XLA_FFI_DEFINE_HANDLER(kStepOnCuda, Step<CUstream_st*>,
                       BindStep<ffi::PlatformStream<CUstream_st*>>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "tf_optim_step", "CUDA", kStepOnCuda);
XLA_FFI_DEFINE_HANDLER(kScalarsOnCuda, scalars_handler::Handle<CUstream_st*>,
                       scalars_handler::Bind<ffi::PlatformStream<CUstream_st*>>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "tf_optim_scalars", "CUDA", kScalarsOnCuda);
#endif

}  // namespace
}  // namespace tf_optim
