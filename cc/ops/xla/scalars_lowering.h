// Lowers TfOptimScalars to a custom call. scalars_handler.h is the other end.
//
// A step that is traced for XLA has no such op. But XLA may be handed a trace that was made for
// another caller, or cluster one by itself. step_lowering.cc registers this, like the rounding.
#ifndef TF_OPTIM_OPS_XLA_SCALARS_LOWERING_H_
#define TF_OPTIM_OPS_XLA_SCALARS_LOWERING_H_

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cc/ops/scalars_attributes.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace tf_optim {

class ScalarsLowering : public tf::XlaOpKernel {
 public:
  explicit ScalarsLowering(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, attributes_.Read(context));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, Lower(context));
  }

 private:
  struct Side {
    std::vector<xla::Shape> shapes;
    std::vector<Array> arrays;

    absl::Status Add(tf::DataType type, const tf::TensorShape& shape) {
      arrays.push_back(CellsOf(nullptr, type, shape));
      return tf::TensorShapeToXLAShape(type, shape, &shapes.emplace_back());
    }
  };

  // The results are the scratch buffer and then the outputs.
  absl::Status Lower(tf::XlaOpKernelContext* context) const {
    Side in, out;
    std::vector<xla::XlaOp> values;
    for (int k = 0; k < context->num_inputs(); ++k) {
      TF_RETURN_IF_ERROR(in.Add(context->input_type(k), context->InputShape(k)));
      values.push_back(context->Input(k));
    }
    out.shapes = {
        xla::ShapeUtil::MakeShapeWithDescendingLayout(xla::S64, {attributes_.program.cell_count})};
    for (int k = 0; k < context->num_outputs(); ++k) {
      TF_RETURN_IF_ERROR(out.Add(context->expected_output_dtype(k), attributes_.shapes[k]));
    }
    TF_RETURN_IF_ERROR(Guarded([&] { BindScalars(attributes_.program, in.arrays, out.arrays); }));
    // A program that parses holds no quote or backslash.
    const std::string text = absl::StrReplaceAll(attributes_.text, {{"\n", "\\n"}});
    const xla::XlaOp call = xla::CustomCallWithLayout(
        context->builder(), "tf_optim_scalars", values, xla::ShapeUtil::MakeTupleShape(out.shapes),
        in.shapes, absl::StrCat("{program = \"", text, "\"}"), /*has_side_effect=*/false,
        /*output_operand_aliasing=*/{}, /*literal=*/nullptr, xla::CustomCallSchedule::SCHEDULE_NONE,
        xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);
    for (int k = 0; k < context->num_outputs(); ++k) {
      context->SetOutput(k, xla::GetTupleElement(call, 1 + k));
    }
    return absl::OkStatus();
  }

  ScalarsAttributes attributes_;
};

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_XLA_SCALARS_LOWERING_H_
