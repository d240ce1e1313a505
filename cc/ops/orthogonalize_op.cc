// The op that makes Muon's directions from gradients and momenta. It has only a CPU kernel.
#include "cc/muon/newton_schulz.h"
#include "cc/ops/devices.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_optim {
namespace {

class OrthogonalizeKernel : public tf::OpKernel {
 public:
  explicit OrthogonalizeKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("rows", &rows_));
    OP_REQUIRES_OK(context, context->GetAttr("columns", &columns_));
    OP_REQUIRES_OK(context, context->GetAttr("spans", &spans_));
    OP_REQUIRES_OK(context, context->GetAttr("scales", &scales_));
  }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<tf::Tensor*> results(context->num_outputs());
    for (int k = 0; k < context->num_outputs(); ++k) {
      OP_REQUIRES_OK(context, context->allocate_output(k, context->input(k).shape(), &results[k]));
    }
    OP_REQUIRES_OK(context, Guarded([&] {
                     muon::Orthogonalize(MatricesOf(context, results), OnCpu::Threads(context));
                   }));
  }

 private:
  std::vector<muon::Matrix> MatricesOf(tf::OpKernelContext* context,
                                       const std::vector<tf::Tensor*>& results) const {
    const int64_t count = results.size();
    const tf::Tensor &weights = context->input(2 * count), &rounds = context->input(2 * count + 1);
    for (const size_t size : {rows_.size(), columns_.size(), spans_.size(), scales_.size()}) {
      if (size != results.size()) Refuse("each attribute needs an entry for each gradient");
    }
    if (weights.shape() != tf::TensorShape({count, 2})) Refuse("the weights must be N x 2");
    if (rounds.dims() != 2 || rounds.dim_size(1) != 3) Refuse("a round needs 3 coefficients");
    const auto* first = static_cast<const muon::Quintic*>(rounds.data());
    const auto weight = weights.matrix<float>();
    std::vector<muon::Matrix> matrices;
    for (int k = 0; k < count; ++k) {
      const tf::Tensor &gradient = context->input(k), &momentum = context->input(count + k);
      const int64_t size = gradient.NumElements(), rows = rows_[k], columns = columns_[k];
      if (momentum.shape() != gradient.shape()) Refuse("gradient ", k, " has the wrong shape");
      if (size == 0) continue;
      if (rows < 1 || columns < 1 || size % rows != 0 || size / rows % columns != 0) {
        Refuse("gradient ", k, " is not made of matrices of ", rows, " x ", columns);
      }
      if (spans_[k] < 1) Refuse("a span must be at least 1");
      for (int64_t at = 0; at < size; at += rows * columns) {
        matrices.push_back({Values(gradient) + at,
                            Values(momentum) + at,
                            weight(k, 0),
                            weight(k, 1),
                            Values(*results[k]) + at,
                            scales_[k],
                            rows,
                            columns,
                            {first, first + rounds.dim_size(0)},
                            spans_[k]});
      }
    }
    return matrices;
  }

  static float* Values(const tf::Tensor& tensor) { return static_cast<float*>(tensor.data()); }

  std::vector<int64_t> rows_, columns_;
  std::vector<int32_t> spans_;
  std::vector<float> scales_;
};

}  // namespace

REGISTER_OP("TfOptimOrthogonalize")
    .Input("gradients: N * float")
    .Input("momenta: N * float")
    .Input("weights: float")
    .Input("rounds: float")
    .Output("directions: N * float")
    .Attr("N: int")
    .Attr("rows: list(int)")
    .Attr("columns: list(int)")
    .Attr("spans: list(int)")
    .Attr("scales: list(float)")
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      for (int k = 0; k < c->num_outputs(); ++k) c->set_output(k, c->input(k));
      return absl::OkStatus();
    })
    .Doc("Orthogonalises a weighted sum of each gradient and its momentum, and scales the result.");

REGISTER_KERNEL_BUILDER(Name("TfOptimOrthogonalize").Device(tf::DEVICE_CPU), OrthogonalizeKernel);

}  // namespace tf_optim
