// The CPU and GPU kernels of the step ops.
#include "cc/ops/devices.h"
#include "cc/ops/locked_variables.h"
#include "cc/ops/scalars_kernel.h"

namespace tf_optim {
namespace {

template <class Device, Phase kPhase>
class StepKernel : public tf::OpKernel {
 public:
  explicit StepKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    std::string plan;
    OP_REQUIRES_OK(context, context->GetAttr("plan", &plan));
    OP_REQUIRES_OK(context, context->GetAttr("N", &state_count_));
    OP_REQUIRES_OK(context, context->GetAttr("S", &setting_count_));
    OP_REQUIRES_OK(context, Guarded([&] { plan_ = ParsePlan(plan); }));
  }

  void Compute(tf::OpKernelContext* context) override {
    LockedVariables state;
    OP_REQUIRES_OK(context, state.Acquire(context, state_count_));
    if (kPhase == Phase::kApply) OP_REQUIRES_OK(context, CopySharedBuffers(context, state));

    Job job;
    OP_REQUIRES_OK(context, Guarded([&] { job = MakeJob(plan_, kPhase, Gather(context, state)); }));
    tf::Tensor scratch, *sums;
    OP_REQUIRES_OK(context, context->allocate_temp(tf::DT_UINT8, {job.scratch_bytes}, &scratch));
    OP_REQUIRES_OK(context, context->allocate_output(0, {job.id_count, kSumCount}, &sums));
    OP_REQUIRES_OK(context, Guarded([&] {
                     Device::Run(context, job, scratch.data(), static_cast<Sums*>(sums->data()));
                   }));
  }

 private:
  // Copy-on-write: a value that was read earlier shares the variable's buffer, and must not change.
  static absl::Status CopySharedBuffers(tf::OpKernelContext* context, LockedVariables& state) {
    for (int k = 0; k < state.size(); ++k) {
      tf::Tensor& value = state[k];
      const bool will_be_refused = DTypeOf(value.dtype()) == DType::kOther;
      if (value.RefCountIsOne() || value.NumElements() == 0 || will_be_refused) continue;
      tf::AllocatorAttributes attributes;
      attributes.set_gpu_compatible(true);
      attributes.set_nic_compatible(true);
      tf::Tensor copy;
      TF_RETURN_IF_ERROR(context->allocate_temp(value.dtype(), value.shape(), &copy, attributes));
      TF_RETURN_IF_ERROR(
          Guarded([&] { Device::Copy(context, copy.data(), value.data(), value.TotalBytes()); }));
      value = std::move(copy);
    }
    return absl::OkStatus();
  }

  Operands Gather(tf::OpKernelContext* context, const LockedVariables& state) const {
    Operands operands;
    operands.state.reserve(state.size());
    for (int k = 0; k < state.size(); ++k) operands.state.push_back(ArrayOf(state[k]));
    const int first_setting = context->num_inputs() - setting_count_;
    for (int k = state_count_; k < context->num_inputs(); ++k) {
      auto& list = k < first_setting ? operands.inputs : operands.settings;
      list.push_back(ArrayOf(context->input(k)));
    }
    return operands;
  }

  Plan plan_;
  int state_count_ = 0;
  int setting_count_ = 0;
};

}  // namespace

REGISTER_KERNEL_BUILDER(Name("TfOptimMeasure").Device(tf::DEVICE_CPU),
                        StepKernel<OnCpu, Phase::kMeasure>);
REGISTER_KERNEL_BUILDER(Name("TfOptimApply").Device(tf::DEVICE_CPU),
                        StepKernel<OnCpu, Phase::kApply>);
REGISTER_KERNEL_BUILDER(Name("TfOptimScalars").Device(tf::DEVICE_CPU), ScalarsKernel<OnCpu>);
#ifdef TF_OPTIM_CUDA
REGISTER_KERNEL_BUILDER(Name("TfOptimScalars").Device(tf::DEVICE_GPU), ScalarsKernel<OnGpu>);
REGISTER_KERNEL_BUILDER(Name("TfOptimMeasure").Device(tf::DEVICE_GPU).HostMemory("state"),
                        StepKernel<OnGpu, Phase::kMeasure>);
REGISTER_KERNEL_BUILDER(Name("TfOptimApply").Device(tf::DEVICE_GPU).HostMemory("state"),
                        StepKernel<OnGpu, Phase::kApply>);
#endif

}  // namespace tf_optim
