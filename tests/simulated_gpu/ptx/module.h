// The engine for PTX. Loading only finds where each function is. A kernel is decoded when it is
// first asked for, since TensorFlow's modules hold very many.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_PTX_MODULE_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_PTX_MODULE_H_

#include <map>

#include "tests/simulated_gpu/ptx/program.h"

namespace simulated_gpu::ptx {

class PtxModule : public Module {
 public:
  explicit PtxModule(const std::string& source);

  const Kernel* FindKernel(const std::string& name) override;
  // Allocates it on first use.
  std::optional<Range> FindGlobal(const std::string& name) override;

  struct Function {
    std::string head;  // what follows `.entry` or `.func`
    std::string_view body;
  };

  std::map<std::string, Function> functions;
  std::map<std::string, std::string> declarations;

 private:
  void AddFunction(const std::string& head, std::string_view body);

  std::string text_;
  std::map<std::string, Range> globals_;
  std::map<std::string, Program> programs_;
};

// In decode.cc.
Program Decode(PtxModule& module, const std::string& kernel);

// In fatbin.cc. The image is PTX itself, or a fatbin that holds some.
std::string PtxIn(const void* image);

}  // namespace simulated_gpu::ptx

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_PTX_MODULE_H_
