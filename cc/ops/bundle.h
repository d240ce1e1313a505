// A bundle is one variable that stands for many, since a function pays for each that it captures.
//
// It is a uint64 scalar whose value is a key to its members, and it keeps them alive.
#ifndef TF_OPTIM_OPS_BUNDLE_H_
#define TF_OPTIM_OPS_BUNDLE_H_

#include <cstdint>
#include <vector>

#include "cc/ops/convert.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_optim {

using Variables = std::vector<tf::core::RefCountPtr<tf::Var>>;

constexpr tf::DataType kBundleType = tf::DT_UINT64;

absl::Status AppendMembers(uint64_t key, Variables& variables);

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_BUNDLE_H_
