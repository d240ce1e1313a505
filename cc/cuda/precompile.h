// What it takes to compile kernels ahead of their use. None of it needs a GPU.
#ifndef TF_OPTIM_CUDA_PRECOMPILE_H_
#define TF_OPTIM_CUDA_PRECOMPILE_H_

#include "cc/cuda/compile.h"
#include "cc/cuda/device.h"

namespace tf_optim::cuda {

// The specialised kernels of a step's two calls.
inline std::vector<Program> ProgramsOfStep(const Plan& plan, const Operands& operands) {
  std::vector<Program> programs;
  for (Phase phase : {Phase::kMeasure, Phase::kApply}) {
    for (const Program& program : ProgramsOf(MakeJob(plan, phase, operands))) {
      if (program.kind == Program::kSweep) programs.push_back(program);
    }
  }
  return programs;
}

// Those that are the same for every plan.
inline std::vector<Program> CommonPrograms() {
  return {{Program::kTotals}, {Program::kQuantize}, {Program::kScalars}};
}

// Where there is a driver, the choice is the one that a GPU of this machine would get.
inline Toolchain ToolchainFor(int architecture) {
  const bool has_gpu = DeviceCount() > 0;
  return FindToolchain(architecture, has_gpu ? std::optional(GetDriver().version) : std::nullopt);
}

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_PRECOMPILE_H_
