// The engine for what the stand-in in nvrtc.cc compiles, which also describes an image.
#include "tests/simulated_gpu/driver/engine.h"

#include <dlfcn.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "tests/simulated_gpu/host/device.h"

namespace simulated_gpu {
namespace {

// An image holds one kernel, with one parameter.
class HostModule : public Module, Kernel {
 public:
  explicit HostModule(const char* image) {
    std::istringstream lines(image);
    std::string kind, path;
    int architecture = 0, version = 0;
    std::getline(lines >> kind >> architecture >> version >> std::ws, path);
    library_ = lines ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    if (library_ == nullptr) throw std::runtime_error("the image names no library that loads");
    target = {kind == "sm", architecture, version};
    for (int byte; lines >> byte; lines.ignore()) signature_.push_back(byte);
  }

  const Kernel* FindKernel(const std::string& name) override {
    function_ = reinterpret_cast<fibers::Kernel>(dlsym(library_, name.c_str()));
    return function_ ? this : nullptr;
  }

 private:
  std::vector<Range> Parameters() const override {
    return {{0, *static_cast<const size_t*>(dlsym(library_, "argument_bytes"))}};
  }

  void Run(const Geometry& geometry, const std::vector<char>& parameters) const override {
    const auto& [grid, block, shared_bytes] = geometry;
    if (grid[1] * grid[2] * block[1] * block[2] != 1 || block[0] % 32 != 0 || shared_bytes != 0) {
      throw std::runtime_error("it needs one dimension, whole warps and static shared memory");
    }
    std::copy(signature_.begin(), signature_.end(), fibers::signature);
    if (!fibers::RunGrid(dim3(grid[0]), dim3(block[0]), function_, parameters.data())) {
      throw std::runtime_error("the threads of a block diverged at a barrier or a shuffle");
    }
  }

  void* library_;
  fibers::Kernel function_ = nullptr;
  std::vector<uint8_t> signature_;
};

}  // namespace

Module* LoadModule(const void* image) { return new HostModule(static_cast<const char*>(image)); }

}  // namespace simulated_gpu
