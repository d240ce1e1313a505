// What runs kernels for the driver. A build links one engine: ../ptx interprets what NVIDIA's
// compilers emit, and ../host runs a kernel's source as compiled for the host.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_ENGINE_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_ENGINE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace simulated_gpu {

struct Geometry {
  std::array<uint32_t, 3> grid, block;
  size_t dynamic_shared_bytes;
};

struct Range {
  uint64_t start, size;
};

// The methods of both classes throw std::runtime_error.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // Where each parameter lies in the bytes that `Run` takes.
  virtual std::vector<Range> Parameters() const = 0;
  virtual void Run(const Geometry& geometry, const std::vector<char>& parameters) const = 0;
};

class Module {
 public:
  virtual ~Module() = default;
  // Null if there is none of that name. It lives as long as the module.
  virtual const Kernel* FindKernel(const std::string& name) = 0;
  virtual std::optional<Range> FindGlobal(const std::string&) { return std::nullopt; }

  // What the image was compiled for and by, where it says so.
  struct Target {
    bool is_machine_code;
    int architecture;
    int version;
  };
  std::optional<Target> target;
};

// The engine defines this.
Module* LoadModule(const void* image);

}  // namespace simulated_gpu

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_ENGINE_H_
