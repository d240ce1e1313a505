// A library that is opened at run time, so that ours loads on a machine that lacks it.
#ifndef TF_OPTIM_CUDA_SHARED_LIBRARY_H_
#define TF_OPTIM_CUDA_SHARED_LIBRARY_H_

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tf_optim::cuda {

// It is never closed, since other threads may call into it until the process ends. Failures throw
// std::runtime_error.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  bool Has(const char* symbol) const { return dlsym(handle_, symbol) != nullptr; }

  template <class Function>
  void Bind(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) throw std::runtime_error(name_ + " lacks " + symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

// CUDA writes version 12.5 as 12050.
constexpr int VersionNumber(int major, int minor) { return 1000 * major + 10 * minor; }
constexpr int MajorOf(int version) { return version / 1000; }
inline std::string VersionText(int version) {
  return std::to_string(MajorOf(version)) + "." + std::to_string(version % 1000 / 10);
}

// Of both the driver and NVRTC. Every TensorFlow that tf_optim supports needs as much.
constexpr int kOldestCuda = VersionNumber(12, 0);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_SHARED_LIBRARY_H_
