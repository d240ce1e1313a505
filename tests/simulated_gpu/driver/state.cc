// Nothing static is ever destroyed in this library: TensorFlow's threads still call in during exit.
#include "tests/simulated_gpu/driver/state.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>

namespace simulated_gpu {
namespace {

const char* Variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

Settings ReadSettings() {
  Settings settings;
  std::istringstream list(Variable("SIMULATED_GPU_ARCHITECTURES", "90"));
  for (int architecture; list >> architecture;) settings.architectures.push_back(architecture);
  settings.version = std::atoi(Variable("SIMULATED_GPU_DRIVER", "12080"));
  settings.trace = std::atoi(Variable("SIMULATED_GPU_TRACE", "0"));
  settings.host_arrays = std::atoi(Variable("SIMULATED_GPU_HOST_ARRAYS", "0"));
  return settings;
}

auto& counts = *new std::map<std::string, int>;
auto& planned_failures = *new std::map<std::string, CUresult>;

}  // namespace

const Settings& GetSettings() {
  static const auto& settings = *new Settings(ReadSettings());
  return settings;
}

std::recursive_mutex& Mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

std::vector<CUctx_st>& Contexts() {
  static auto& contexts = *new std::vector<CUctx_st>;
  return contexts;
}

std::vector<CUctx_st*>& ContextStack() {
  thread_local auto& stack = *new std::vector<CUctx_st*>;
  return stack;
}

CUctx_st* CurrentContext() { return ContextStack().empty() ? nullptr : ContextStack().back(); }

CUctx_st* ContextOf(CUstream stream) {
  const bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return is_default ? CurrentContext() : stream->context;
}

// A handle differs from its ordinal, so that mixing them up shows. XLA does mix them up, so they
// are the same where TensorFlow can run.
CUdevice HandleOf(int ordinal) { return ordinal + (GetSettings().host_arrays ? 100 : 0); }

CUctx_st* ContextOfDevice(CUdevice device) {
  const size_t ordinal = device - HandleOf(0);
  return ordinal < Contexts().size() ? &Contexts()[ordinal] : nullptr;
}

void Count(const std::string& event) { ++counts[event]; }

CUresult Try(const char* action, CUresult error, const std::function<void()>& work) {
  const std::lock_guard lock(Mutex());
  try {
    work();
    return CUDA_SUCCESS;
  } catch (const std::exception& fault) {
    Count("fault");
    std::fprintf(stderr, "simulated GPU: could not %s: %s\n", action, fault.what());
    return error;
  }
}

CUresult Enter(const char* function, Needs needs) {
  Count(function);
  const auto planned = planned_failures.find(function);
  if (planned != planned_failures.end() && planned->second) return planned->second;
  if (needs != kNothing && Contexts().empty()) return CUDA_ERROR_NOT_INITIALIZED;
  return needs == kContext && !CurrentContext() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

// These are for the tests, which call them through controls.py.
extern "C" {

// cc/cuda looks for this name, and reports it as `tf_optim_kernels.cuda.emulated`.
void tf_optim_emulated_driver() {}

int simulated_gpu_count(const char* event) {
  const std::lock_guard lock(Mutex());
  return counts[event];
}

void simulated_gpu_fail(const char* function, CUresult error) {
  const std::lock_guard lock(Mutex());
  planned_failures[function] = error;
}

int simulated_gpu_context_depth() { return static_cast<int>(ContextStack().size()); }

CUstream simulated_gpu_new_stream(int ordinal) { return new CUstream_st{&Contexts().at(ordinal)}; }

void simulated_gpu_reset(int ordinal) { Contexts().at(ordinal).id += Contexts().size(); }

}  // extern "C"

}  // namespace simulated_gpu
