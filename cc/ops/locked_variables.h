// Holds an op's resource variables, locked, for the length of a call.
#ifndef TF_OPTIM_OPS_LOCKED_VARIABLES_H_
#define TF_OPTIM_OPS_LOCKED_VARIABLES_H_

#include <vector>

#include "cc/ops/bundle.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_optim {

class LockedVariables {
 public:
  LockedVariables() = default;
  LockedVariables(const LockedVariables&) = delete;
  LockedVariables& operator=(const LockedVariables&) = delete;
  ~LockedVariables();

  // Looks up and locks the variables behind the first `count` inputs, each a handle or a vector
  // of handles. The last may be a bundle. Fails if a variable is listed twice or has no value.
  absl::Status Acquire(tf::OpKernelContext* context, int count);

  int size() const { return static_cast<int>(variables_.size()); }
  tf::Tensor& operator[](int index) const { return *variables_[index]->tensor(); }

 private:
  absl::Status LockAll();

  Variables variables_;
  std::vector<tf::mutex*> locked_;
};

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_LOCKED_VARIABLES_H_
