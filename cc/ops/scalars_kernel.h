// The CPU and GPU kernels of TfOptimScalars.
//
// step_kernels.cc registers them, because TensorFlow's headers are slow to compile for each file.
#ifndef TF_OPTIM_OPS_SCALARS_KERNEL_H_
#define TF_OPTIM_OPS_SCALARS_KERNEL_H_

#include "cc/host/scalars.h"
#include "cc/ops/devices.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/scalars.h"
#endif

namespace tf_optim {

inline Array CellsOf(void* data, tf::DataType type, const tf::TensorShape& shape) {
  return ArrayOf(data, type == tf::DT_BOOL ? tf::DT_UINT8 : type, shape);
}

struct ScalarsAttributes {
  ScalarProgram program;
  std::vector<tf::TensorShape> shapes;

  absl::Status Read(tf::OpKernelConstruction* context) {
    std::string text;
    TF_RETURN_IF_ERROR(context->GetAttr("program", &text));
    TF_RETURN_IF_ERROR(context->GetAttr("shapes", &shapes));
    return Guarded([&] {
      if (static_cast<int>(shapes.size()) != context->num_outputs()) {
        Refuse("there are ", context->num_outputs(), " outputs, but ", shapes.size(), " shapes");
      }
      for (const tf::TensorShape& shape : shapes) {
        if (shape.num_elements() > kMaxCount) Refuse("an output has over ", kMaxCount, " elements");
      }
      program = ParseScalars(text);
    });
  }
};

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
