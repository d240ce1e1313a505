// Lowers the step ops to custom calls that update XLA's buffers in place.
//
// Operands: the state, the inputs and the settings. Results: the sums, a scratch buffer, and when
// applying, the state again, each aliased to its operand. step_handlers.cc is the other end.
// A bundle comes here when a trace that was made without XLA is called from one that is compiled.
// Its members are unknown until the call runs, so the handler checks the job and finds its scratch.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cc/ops/bundle.h"
#include "cc/ops/xla/quantize_lowering.h"
#include "cc/ops/xla/scalars_lowering.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "xla/hlo/builder/lib/constants.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace tf_optim {
namespace {

// A custom call cannot take a dimension that is only known at run time, such as the number of rows
// that `unique` leaves. This extends each to its bound, with kPaddingRow in ids and otherwise 0.
xla::XlaOp PadToBounds(xla::XlaOp value, const xla::Shape& shape) {
  xla::XlaBuilder* builder = value.builder();
  for (int axis = 0; axis < static_cast<int>(shape.dimensions().size()); ++axis) {
    if (!shape.is_dynamic_dimension(axis)) continue;
    const xla::XlaOp size = xla::GetDimensionSize(value, axis);
    const xla::XlaOp index =
        xla::Iota(builder, xla::ShapeUtil::MakeShape(xla::S32, shape.dimensions()), axis);
    const xla::XlaOp padding = shape.element_type() == xla::S64
                                   ? xla::ConstantR0(builder, kPaddingRow)
                                   : xla::Zero(builder, shape.element_type());
    value = xla::Select(xla::Lt(index, size), xla::RemoveDynamicDimension(value, axis),
                        xla::Broadcast(padding, shape.dimensions()));
  }
  return value;
}

template <Phase kPhase>
class StepLowering : public tf::XlaOpKernel {
 public:
  explicit StepLowering(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("plan", &plan_));
    OP_REQUIRES_OK(context, context->GetAttr("N", &state_count_));
    OP_REQUIRES_OK(context, context->GetAttr("S", &setting_count_));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, Lower(context));
  }

 private:
  absl::Status Lower(tf::XlaOpKernelContext* context) const {
    const int count = context->num_inputs(), first_setting = count - setting_count_;
    std::vector<xla::XlaOp> values(count);
    std::vector<tf::DataType> types(count);
    std::vector<xla::Shape> shapes(count);
    Operands operands;
    for (int k = 0; k < count; ++k) {
      tf::TensorShape shape;
      if (k < state_count_) {
        TF_RETURN_IF_ERROR(context->GetVariableTypeAndShape(k, &types[k], &shape));
        TF_RETURN_IF_ERROR(context->ReadVariableInput(k, types[k], &shape, &values[k]));
      } else {
        types[k] = context->input_type(k);
        if (DTypeOf(types[k]) == DType::kOther) {
          return absl::InvalidArgumentError(absl::StrCat("input ", k, " has an unsupported dtype"));
        }
        shape = context->InputShape(k);
        const absl::StatusOr<xla::Shape> bounded = context->builder()->GetShape(context->Input(k));
        TF_RETURN_IF_ERROR(bounded.status());
        values[k] = PadToBounds(context->Input(k), *bounded);
      }
      // This shape is row-major. Without a layout, XLA may hand over a transposed gradient.
      TF_RETURN_IF_ERROR(tf::TensorShapeToXLAShape(types[k], shape, &shapes[k]));
      auto& list = k < state_count_    ? operands.state
                   : k < first_setting ? operands.inputs
                                       : operands.settings;
      list.push_back(ArrayOf(nullptr, types[k], shape));
    }
    TF_RETURN_IF_ERROR(RefuseRepeatedState(context));
    Job job{};
    const bool bundled = types[state_count_ - 1] == kBundleType;
    TF_RETURN_IF_ERROR(Guarded([&] {
      const Plan plan = ParsePlan(plan_);
      job.id_count = plan.id_count;
      if (!bundled) job = MakeJob(plan, kPhase, operands);
    }));

    std::vector<xla::Shape> results = {
        xla::ShapeUtil::MakeShapeWithDescendingLayout(xla::F64, {job.id_count, kSumCount}),
        xla::ShapeUtil::MakeShapeWithDescendingLayout(xla::U8, {job.scratch_bytes})};
    const int first_state = static_cast<int>(results.size());
    const int written = kPhase == Phase::kApply ? state_count_ - bundled : 0;
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    for (int k = 0; k < written; ++k) {
      results.push_back(shapes[k]);
      aliases.push_back({{first_state + k}, {k, {}}});
    }
    // A plan that parses holds no quote or backslash.
    const std::string attributes = absl::StrCat(
        "{plan = \"", absl::StrReplaceAll(plan_, {{"\n", "\\n"}}),
        "\", apply = ", kPhase == Phase::kApply ? "true" : "false",
        ", state_count = ", state_count_, " : i64, setting_count = ", setting_count_, " : i64}");
    const xla::XlaOp call = xla::CustomCallWithLayout(
        context->builder(), "tf_optim_step", values, xla::ShapeUtil::MakeTupleShape(results),
        shapes, attributes, /*has_side_effect=*/bundled, aliases, /*literal=*/nullptr,
        xla::CustomCallSchedule::SCHEDULE_NONE, xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);

    context->SetOutput(0, xla::GetTupleElement(call, 0));
    for (int k = 0; k < written; ++k) {
      TF_RETURN_IF_ERROR(
          context->AssignVariable(k, types[k], xla::GetTupleElement(call, first_state + k)));
    }
    return absl::OkStatus();
  }

  absl::Status RefuseRepeatedState(tf::XlaOpKernelContext* context) const {
    absl::flat_hash_set<tf::XlaResource*> seen;
    for (int k = 0; k < state_count_; ++k) {
      tf::XlaResource* resource;
      TF_RETURN_IF_ERROR(context->GetResourceInput(k, &resource));
      if (!seen.insert(resource).second) {
        return absl::InvalidArgumentError("a variable is listed twice in one call");
      }
    }
    return absl::OkStatus();
  }

  std::string plan_;
  int state_count_ = 0;
  int setting_count_ = 0;
};

}  // namespace

// Only devices that have a handler get a lowering.
#define TF_OPTIM_REGISTER_LOWERINGS(device)                                              \
  REGISTER_XLA_OP(Name("TfOptimQuantize").Device(device), QuantizeLowering);             \
  REGISTER_XLA_OP(Name("TfOptimScalars").Device(device), ScalarsLowering);               \
  REGISTER_XLA_OP(Name("TfOptimMeasure").Device(device), StepLowering<Phase::kMeasure>); \
  REGISTER_XLA_OP(Name("TfOptimApply").Device(device), StepLowering<Phase::kApply>)

TF_OPTIM_REGISTER_LOWERINGS(tf::DEVICE_CPU_XLA_JIT);
#ifdef TF_OPTIM_CUDA
TF_OPTIM_REGISTER_LOWERINGS(tf::DEVICE_GPU_XLA_JIT);
#endif

}  // namespace tf_optim
