#include "cc/cpu/dispatch.h"

#include <cstdlib>

#include "cc/host/array.h"

namespace tf_optim {

// Each is defined by one compilation of kernels.cc.
namespace baseline {
extern const CpuKernels kKernels;
}
#ifdef __x86_64__
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace avx512 {
extern const CpuKernels kKernels;
}
#endif

namespace cpu {
namespace {

struct Target {
  const char* name;
  const CpuKernels* kernels;
};

const std::vector<Target>& Targets() {
  static const std::vector<Target> targets = [] {
    std::vector<Target> found = {{"baseline", &baseline::kKernels}};
#ifdef __x86_64__
    // These also check that the operating system saves the wider registers.
    // Every processor with AVX2 has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back({"avx2", &avx2::kKernels});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &avx512::kKernels});
    }
#endif
    return found;
  }();
  return targets;
}

const Target& Find(std::string_view name) {
  std::string known;
  for (const Target& target : Targets()) {
    if (name == target.name) return target;
    (known += known.empty() ? "" : ", ") += target.name;
  }
  Refuse("this machine cannot run the instruction set '", name, "'; TF_OPTIM_ISA may be: ", known);
}

const Target& Default() {
  static const Target& target = []() -> const Target& {
    const char* forced = std::getenv("TF_OPTIM_ISA");
    return forced != nullptr && *forced != '\0' ? Find(forced) : Targets().back();
  }();
  return target;
}

}  // namespace

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (const Target& target : Targets()) names.push_back(target.name);
  return names;
}

std::string DefaultInstructionSet() { return Default().name; }

const CpuKernels& KernelsFor(std::string_view instruction_set) {
  return *(instruction_set.empty() ? Default() : Find(instruction_set)).kernels;
}

}  // namespace cpu
}  // namespace tf_optim
