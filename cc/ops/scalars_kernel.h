// The CPU and GPU kernels of TfOptimScalars.
//
// step_kernels.cc registers them, because TensorFlow's headers are slow to compile for each file.
#ifndef TF_OPTIM_OPS_SCALARS_KERNEL_H_
#define TF_OPTIM_OPS_SCALARS_KERNEL_H_

#include "cc/ops/devices.h"
#include "cc/ops/scalars_attributes.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/scalars.h"
#endif

namespace tf_optim {

template <class Device>
class ScalarsKernel : public tf::OpKernel {
 public:
  explicit ScalarsKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, attributes_.Read(context));
  }

  // So the executor does not wake another thread for it.
  bool IsExpensive() override { return false; }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<Array> inputs, outputs;
    for (int k = 0; k < context->num_inputs(); ++k) {
      const tf::Tensor& input = context->input(k);
      inputs.push_back(CellsOf(input.data(), input.dtype(), input.shape()));
    }
    for (int k = 0; k < context->num_outputs(); ++k) {
      tf::Tensor* output;
      OP_REQUIRES_OK(context, context->allocate_output(k, attributes_.shapes[k], &output));
      outputs.push_back(CellsOf(output->data(), output->dtype(), output->shape()));
    }
    const ScalarProgram& program = attributes_.program;
    tf::Tensor scratch;
    OP_REQUIRES_OK(context,
                   context->allocate_temp(tf::DT_UINT8, {program.ScratchBytes()}, &scratch));
    OP_REQUIRES_OK(context, Guarded([&] {
                     Run(Device{}, context, BindScalars(program, inputs, outputs), scratch.data());
                   }));
  }

 private:
  static void Run(OnCpu, tf::OpKernelContext*, const ScalarProgram& program, void* scratch) {
    RunScalars(program, scratch);
  }

#ifdef TF_OPTIM_CUDA
  static void Run(OnGpu, tf::OpKernelContext* context, const ScalarProgram& program,
                  void* scratch) {
    cuda::RunScalars(program, scratch, OnGpu::Stream(context));
  }
#endif

  ScalarsAttributes attributes_;
};

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_SCALARS_KERNEL_H_
