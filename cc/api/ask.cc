// What Python asks the core through ctypes, so that one wheel serves every version of Python.
// _backends/native/core.py is the other end. A question and its answer are each a list of texts.
#include <functional>
#include <map>

#include "cc/cpu/dispatch.h"
#include "cc/host/job.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/cache.h"
#include "cc/cuda/device.h"
#include "cc/cuda/launch.h"
#include "cc/cuda/precompile.h"
#include "cc/cuda/shared_library.h"
#endif

namespace tf_optim {
namespace {

using Texts = std::vector<std::string>;
using std::to_string;

// Each line is a dtype's name and a shape.
std::vector<Array> ArraysOf(const std::string& text) {
  std::vector<Array> arrays;
  std::istringstream lines(text);
  for (std::string line, name; std::getline(lines, line);) {
    std::istringstream words(line);
    words >> name;
    Array& array = arrays.emplace_back(Array{nullptr, DType::kOther, {}});
    for (int k = 0; k < static_cast<int>(DType::kOther); ++k) {
      if (name == Describe(static_cast<DType>(k))) array.dtype = static_cast<DType>(k);
    }
    for (int64_t extent; words >> extent;) array.shape.push_back(extent);
  }
  return arrays;
}

Operands OperandsOf(const Texts& texts, size_t first) {
  return {ArraysOf(texts.at(first)), ArraysOf(texts.at(first + 1)), ArraysOf(texts.at(first + 2))};
}

// The set in use, and then all that this machine runs.
Texts InstructionSets(const Texts&) {
  Texts names = cpu::InstructionSets();
  names.insert(names.begin(), cpu::DefaultInstructionSet());
  return names;
}

// Of a phase, a plan and its operands.
Texts ScratchBytes(const Texts& call) {
  const Phase phase = call.at(0) == "apply" ? Phase::kApply : Phase::kMeasure;
  return {to_string(MakeJob(ParsePlan(call.at(1)), phase, OperandsOf(call, 2)).scratch_bytes)};
}

Texts CoefficientCount(const Texts& rule) {
  for (const RuleInfo& each : AllRules()) {
    if (each.name == rule.at(0)) return {to_string(each.coefficients)};
  }
  Refuse("there is no rule ", rule.at(0));
}

#ifdef TF_OPTIM_CUDA
Texts SearchForNvrtc(const Texts& packages) {
  cuda::SetSearch(packages);
  return {};
}

Texts Architectures(const Texts&) {
  Texts found;
  for (int k = 0; k < cuda::DeviceCount(); ++k) {
    found.push_back(to_string(cuda::ArchitectureOf(cuda::DeviceAt(k))));
  }
  return found;
}

Texts DriverVersion(const Texts&) { return {cuda::VersionText(cuda::GetDriver().version)}; }

Texts CacheFolder(const Texts&) { return {cuda::CacheFolder()}; }

Texts Toolchain(const Texts& architecture) {
  const cuda::Toolchain found = cuda::ToolchainFor(std::stoi(architecture.at(0)));
  return {to_string(found.architecture), found.ptx ? "ptx" : "",
          cuda::VersionText(found.nvrtc->version), found.nvrtc->path};
}

// Takes an architecture, and a plan and its operands, or none for the kernels that all plans share.
// Answers with four texts for each kernel.
Texts Compile(const Texts& call) {
  const cuda::Toolchain toolchain = cuda::ToolchainFor(std::stoi(call.at(0)));
  Texts kernels;
  for (const cuda::Program& program :
       call.size() == 1 ? cuda::CommonPrograms()
                        : cuda::ProgramsOfStep(ParsePlan(call[1]), OperandsOf(call, 2))) {
    const cuda::Compiled done = cuda::Compile(program, toolchain);
    kernels.insert(kernels.end(), {program.Description(), done.from_cache ? "cached" : "compiled",
                                   done.path, done.binary.log});
  }
  return kernels;
}
#endif

Texts Answer(const std::string& question, const Texts& arguments) {
  static const std::map<std::string, Texts (*)(const Texts&)> answers = {
      {"instruction_sets", InstructionSets},
      {"scratch_bytes", ScratchBytes},
      {"coefficient_count", CoefficientCount},
#ifdef TF_OPTIM_CUDA
      {"search_for_nvrtc", SearchForNvrtc},
      {"architectures", Architectures},
      {"driver_version", DriverVersion},
      {"cache_folder", CacheFolder},
      {"toolchain", Toolchain},
      {"compile", Compile},
#endif
  };
  return answers.at(question)(arguments);
}

}  // namespace

// Returns 0 after it has said the answer. Otherwise it says the error, and returns 1 for bad input
// and 2 for any other.
extern "C" __attribute__((visibility("default"))) int tf_optim_ask(const char* question,
                                                                   const char* const* arguments,
                                                                   int count,
                                                                   void (*say)(const char*)) {
  try {
    for (const std::string& text : Answer(question, {arguments, arguments + count})) {
      say(text.c_str());
    }
    return 0;
  } catch (const std::exception& error) {
    say(error.what());
    return dynamic_cast<const std::invalid_argument*>(&error) ? 1 : 2;
  }
}

}  // namespace tf_optim
