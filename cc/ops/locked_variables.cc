#include "cc/ops/locked_variables.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tf_optim {
namespace {

// The key of the last variable, if that is a bundle.
std::optional<uint64_t> KeyOf(const Variables& variables) {
  if (variables.empty()) return std::nullopt;
  const tf::tf_shared_lock lock(*variables.back()->mu());
  const tf::Tensor& value = *variables.back()->tensor();
  const bool is_key = value.dtype() == kBundleType && value.dims() == 0 && value.IsInitialized();
  if (!is_key) return std::nullopt;
  return *static_cast<const uint64_t*>(value.data());
}

}  // namespace

LockedVariables::~LockedVariables() {
  for (tf::mutex* mutex : locked_) mutex->unlock();
}

absl::Status LockedVariables::Acquire(tf::OpKernelContext* context, int count) {
  for (int k = 0; k < count; ++k) {
    const tf::Tensor& handles = context->input(k);
    if (handles.dtype() != tf::DT_RESOURCE || handles.dims() > 1) {
      return absl::InvalidArgumentError(absl::StrCat("state input ", k, " holds no variables"));
    }
    for (int64_t at = 0; at < handles.NumElements(); ++at) {
      const absl::Status found = tf::LookupResource(
          context, handles.unaligned_flat<tf::ResourceHandle>()(at), &variables_.emplace_back());
      if (!found.ok()) {
        return absl::FailedPreconditionError(
            absl::StrCat("state[", size() - 1,
                         "] is not an initialised variable on this device: ", found.message()));
      }
    }
  }
  const bool on_cpu = context->device()->attributes().device_type() == tf::DEVICE_CPU;
  if (const std::optional<uint64_t> key = on_cpu ? KeyOf(variables_) : std::nullopt) {
    const tf::core::RefCountPtr<tf::Var> bundle = std::move(variables_.back());
    variables_.pop_back();
    TF_RETURN_IF_ERROR(AppendMembers(*key, variables_));
  }
  return LockAll();
}

absl::Status LockedVariables::LockAll() {
  std::vector<tf::mutex*> mutexes;
  for (const auto& variable : variables_) mutexes.push_back(variable->mu());
  // TensorFlow's own ops also lock in the order of addresses, so no two calls can deadlock.
  std::sort(mutexes.begin(), mutexes.end());
  if (std::adjacent_find(mutexes.begin(), mutexes.end()) != mutexes.end()) {
    return absl::InvalidArgumentError("a variable is listed twice in one call");
  }
  for (tf::mutex* mutex : mutexes) {
    mutex->lock();
    locked_.push_back(mutex);
  }

  for (int k = 0; k < size(); ++k) {
    if (!variables_[k]->is_initialized || !(*this)[k].IsInitialized()) {
      return absl::FailedPreconditionError(absl::StrCat("state[", k, "] is uninitialised"));
    }
  }
  return absl::OkStatus();
}

}  // namespace tf_optim
