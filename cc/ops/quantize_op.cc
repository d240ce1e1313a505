// The op that rounds to a simulated format, with its CPU and GPU kernels. It has no state: the
// caller owns the range and counts the calls.
#include "cc/cpu/quantize.h"
#include "cc/ops/devices.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/quantize.h"
#endif

namespace tf_optim {
namespace {

absl::Status ReadFormat(tf::OpKernelConstruction* context, QuantizeFormat* format) {
  int64_t ebits, fbits, key;
  bool denorm, stochastic;
  TF_RETURN_IF_ERROR(context->GetAttr("ebits", &ebits));
  TF_RETURN_IF_ERROR(context->GetAttr("fbits", &fbits));
  TF_RETURN_IF_ERROR(context->GetAttr("denorm", &denorm));
  TF_RETURN_IF_ERROR(context->GetAttr("stochastic", &stochastic));
  TF_RETURN_IF_ERROR(context->GetAttr("key", &key));
  return Guarded([&] { *format = MakeQuantizeFormat(ebits, fbits, denorm, stochastic, key); });
}

void Run(OnCpu, tf::OpKernelContext* context, const QuantizeCall& call) {
  cpu::Quantize(call, OnCpu::Threads(context));
}

#ifdef TF_OPTIM_CUDA
void Run(OnGpu, tf::OpKernelContext* context, const QuantizeCall& call) {
  cuda::Quantize(call, OnGpu::Stream(context));
}
#endif

template <class Device>
class QuantizeKernel : public tf::OpKernel {
 public:
  explicit QuantizeKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, ReadFormat(context, &format_));
  }

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& x = context->input(0);
    tf::Tensor* y;
    OP_REQUIRES_OK(context, context->forward_input_or_allocate_output({0}, 0, x.shape(), &y));
    OP_REQUIRES_OK(context, Guarded([&] {
                     Run(Device{}, context,
                         MakeQuantizeCall(format_, ArrayOf(x), ArrayOf(context->input(1)),
                                          ArrayOf(context->input(2)), y->data()));
                   }));
  }

 private:
  QuantizeFormat format_ = {};
};

}  // namespace

REGISTER_OP("TfOptimQuantize")
    .Input("x: T")
    .Input("emax: int64")
    .Input("count: int64")
    .Output("y: T")
    .Attr("T: {float, bfloat16}")
    .Attr("ebits: int")
    .Attr("fbits: int")
    .Attr("denorm: bool")
    .Attr("stochastic: bool")
    .Attr("key: int")
    .SetShapeFn(tf::shape_inference::UnchangedShape)
    .Doc("Rounds to a float of few bits whose top exponent is `emax`.");

REGISTER_KERNEL_BUILDER(Name("TfOptimQuantize").Device(tf::DEVICE_CPU), QuantizeKernel<OnCpu>);
#ifdef TF_OPTIM_CUDA
REGISTER_KERNEL_BUILDER(Name("TfOptimQuantize").Device(tf::DEVICE_GPU), QuantizeKernel<OnGpu>);
#endif

}  // namespace tf_optim
