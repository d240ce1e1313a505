// The definitions of the ops of a step. cc/host/plan.h and cc/host/job.h describe their inputs.
#include "cc/ops/convert.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_optim {
namespace {

absl::Status SumsShape(tf::shape_inference::InferenceContext* context) {
  std::string plan;
  TF_RETURN_IF_ERROR(context->GetAttr("plan", &plan));
  return Guarded(
      [&] { context->set_output(0, context->Matrix(ParsePlan(plan).id_count, int{kSumCount})); });
}

absl::Status ScalarsShapes(tf::shape_inference::InferenceContext* context) {
  std::vector<tf::PartialTensorShape> shapes;
  TF_RETURN_IF_ERROR(context->GetAttr("shapes", &shapes));
  if (static_cast<int>(shapes.size()) != context->num_outputs()) {
    return absl::InvalidArgumentError("there must be as many shapes as outputs");
  }
  return tf::shape_inference::ExplicitShapes(context);
}

}  // namespace

#define TF_OPTIM_REGISTER_STEP_OP(name) \
  REGISTER_OP(name)                     \
      .Input("state: N * resource")     \
      .Input("inputs: T")               \
      .Input("settings: S * double")    \
      .Output("sums: double")           \
      .Attr("plan: string")             \
      .Attr("N: int >= 1")              \
      .Attr("T: list(type) >= 1")       \
      .Attr("S: int >= 1")              \
      .SetIsStateful()                  \
      .SetShapeFn(SumsShape)

TF_OPTIM_REGISTER_STEP_OP("TfOptimMeasure")
    .Doc("Returns sums over the gradients of a step, and changes nothing.");

TF_OPTIM_REGISTER_STEP_OP("TfOptimApply")
    .Doc("Skips, accumulates or applies the gradients of all the given variables, in place.");

REGISTER_OP("TfOptimScalars")
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("program: string")
    .Attr("Tin: list({double, float, int64, bool}) >= 1")
    .Attr("Tout: list({double, float, int64, bool}) >= 1")
    .Attr("shapes: list(shape)")
    .SetShapeFn(ScalarsShapes)
    .Doc("Runs the small arithmetic around a step. cc/host/scalars.h describes the program.");

}  // namespace tf_optim
