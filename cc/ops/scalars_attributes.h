// What the kernels and the XLA lowering of TfOptimScalars have in common.
#ifndef TF_OPTIM_OPS_SCALARS_ATTRIBUTES_H_
#define TF_OPTIM_OPS_SCALARS_ATTRIBUTES_H_

#include "cc/host/scalars.h"
#include "cc/ops/convert.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_optim {

inline Array CellsOf(void* data, tf::DataType type, const tf::TensorShape& shape) {
  return ArrayOf(data, type == tf::DT_BOOL ? tf::DT_UINT8 : type, shape);
}

struct ScalarsAttributes {
  std::string text;
  ScalarProgram program;
  std::vector<tf::TensorShape> shapes;

  absl::Status Read(tf::OpKernelConstruction* context) {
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

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_SCALARS_ATTRIBUTES_H_
