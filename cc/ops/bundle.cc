#include "cc/ops/bundle.h"

#include <unordered_map>

#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/random.h"

namespace tf_optim {
namespace {

struct Directory {
  tf::mutex mutex;
  std::unordered_map<uint64_t, const Variables*> members;
};

Directory& TheDirectory() {
  static Directory* directory = new Directory;  // a bundle may outlive static objects
  return *directory;
}

// The memory of a bundle's value, which lists the members for as long as it lives.
class Key : public tf::TensorBuffer {
 public:
  explicit Key(Variables members) : TensorBuffer(&value_), members_(std::move(members)) {
    const tf::mutex_lock lock(TheDirectory().mutex);
    TheDirectory().members[value_] = &members_;
  }

  ~Key() override {
    const tf::mutex_lock lock(TheDirectory().mutex);
    TheDirectory().members.erase(value_);
  }

  size_t size() const override { return sizeof value_; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tf::AllocationDescription*) const override {}

 private:
  // Random, so that a value that was copied from another process names nothing here.
  alignas(tf::Allocator::kAllocatorAlignment) uint64_t value_ = tf::random::New64();
  Variables members_;
};

class BundleKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    Variables members(context->num_inputs());
    for (int k = 0; k < context->num_inputs(); ++k) {
      const tf::Tensor& handle = context->input(k);
      OP_REQUIRES(context, handle.dims() == 0,
                  absl::InvalidArgumentError("each member of a bundle is one variable"));
      OP_REQUIRES_OK(
          context, tf::LookupResource(context, handle.scalar<tf::ResourceHandle>()(), &members[k]));
    }
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    const tf::core::RefCountPtr<Key> key(new Key(std::move(members)));
    auto* bundle = new tf::Var(kBundleType);
    *bundle->tensor() = tf::Tensor(kBundleType, tf::TensorShape(), key.get());
    bundle->is_initialized = true;
    tf::ResourceHandle& handle = output->scalar<tf::ResourceHandle>()();
    handle = tf::ResourceHandle::MakeRefCountingHandle(bundle, context->device()->name(),
                                                       {{kBundleType, tf::TensorShape()}});
  }
};

}  // namespace

absl::Status AppendMembers(uint64_t key, Variables& variables) {
  Directory& directory = TheDirectory();
  const tf::mutex_lock lock(directory.mutex);
  const auto found = directory.members.find(key);
  if (found == directory.members.end()) {
    return absl::InvalidArgumentError("the state has a uint64 variable that is not a bundle");
  }
  for (const auto& member : *found->second) {
    member->Ref();
    variables.emplace_back(member.get());
  }
  return absl::OkStatus();
}

REGISTER_OP("TfOptimBundle")
    .Input("members: N * resource")
    .Output("bundle: resource")
    .Attr("N: int >= 1")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape)
    .Doc("Returns a variable that stands for all of these, as the last of a step's state.");

REGISTER_KERNEL_BUILDER(Name("TfOptimBundle").Device(tf::DEVICE_CPU), BundleKernel);

}  // namespace tf_optim
