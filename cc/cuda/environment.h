// Environment variables.
#ifndef TF_OPTIM_CUDA_ENVIRONMENT_H_
#define TF_OPTIM_CUDA_ENVIRONMENT_H_

#include <cstdlib>

namespace tf_optim::cuda {

// Null if it is unset or empty.
inline const char* Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_ENVIRONMENT_H_
