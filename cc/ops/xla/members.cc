#include "cc/ops/xla/members.h"

#include "cc/ops/locked_variables.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace tf_optim {

struct Members::Held {
  LockedVariables variables;
  tf::Tensor scratch;
};

void Members::Open(uint64_t key, std::vector<Array>& state) {
  held_ = std::make_shared<Held>();
  const absl::Status status = held_->variables.AcquireMembers(key);
  if (!status.ok()) Refuse(std::string(status.message()));
  for (int k = 0; k < held_->variables.size(); ++k) {
    tf::Tensor& value = held_->variables[k];
    if (!value.RefCountIsOne()) value = tf::tensor::DeepCopy(value);  // someone has read it
    state.push_back(ArrayOf(value));
  }
}

void* Members::Scratch(int64_t bytes, void* given) {
  if (!held_) return given;
  held_->scratch = tf::Tensor(tf::DT_UINT8, {bytes});
  if (!held_->scratch.IsInitialized()) throw std::bad_alloc();
  return held_->scratch.data();
}

}  // namespace tf_optim
