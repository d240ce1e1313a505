// A bundle's members within a custom call. TensorFlow's headers clash with XLA's FFI, so this hides
// them.
#ifndef TF_OPTIM_OPS_XLA_MEMBERS_H_
#define TF_OPTIM_OPS_XLA_MEMBERS_H_

#include <memory>
#include <vector>

#include "cc/host/array.h"

namespace tf_optim {

class Members {
 public:
  // Locks them until this object ends, and appends them to `state`. Throws if it cannot.
  void Open(uint64_t key, std::vector<Array>& state);

  // `given`, unless a bundle kept XLA from knowing the size.
  void* Scratch(int64_t bytes, void* given);

 private:
  struct Held;
  std::shared_ptr<Held> held_;
};

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_XLA_MEMBERS_H_
