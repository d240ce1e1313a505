// The real NVRTC, which SIMULATED_GPU_NVRTC names, except that it hands over its PTX when asked for
// machine code.
#include "cc/cuda/nvrtc.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

namespace {

void* Find(const char* name) {
  static void* library = dlopen(std::getenv("SIMULATED_GPU_NVRTC"), RTLD_NOW);
  if (library == nullptr) {
    std::fprintf(stderr, "simulated GPU: could not load NVRTC: %s\n", dlerror());
    std::abort();
  }
  return dlsym(library, name);
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&name)>(Find(#name))

extern "C" {

#define DECLARE(name, ...) int name(__VA_ARGS__);
TF_OPTIM_NVRTC_FUNCTIONS(DECLARE)

// The PTX for compute_90 is that for sm_90, and making no machine code from it saves time.
int nvrtcCompileProgram(_nvrtcProgram* program, int count, const char* const* options) {
  std::vector<const char*> changed(options, options + count);
  std::string virtual_target;
  for (const char*& option : changed) {
    if (int number; std::sscanf(option, "--gpu-architecture=sm_%d", &number) == 1) {
      virtual_target = "--gpu-architecture=compute_" + std::to_string(number);
      option = virtual_target.c_str();
    }
  }
  return REAL(nvrtcCompileProgram)(program, count, changed.data());
}

int nvrtcGetCUBIN(_nvrtcProgram* p, char* to) { return nvrtcGetPTX(p, to); }
int nvrtcGetCUBINSize(_nvrtcProgram* p, size_t* to) { return nvrtcGetPTXSize(p, to); }

// The rest only pass the call on.

int nvrtcCreateProgram(_nvrtcProgram** program, const char* source, const char* name, int count,
                       const char* const* headers, const char* const* names) {
  return REAL(nvrtcCreateProgram)(program, source, name, count, headers, names);
}

int nvrtcDestroyProgram(_nvrtcProgram** p) { return REAL(nvrtcDestroyProgram)(p); }
int nvrtcGetPTX(_nvrtcProgram* p, char* to) { return REAL(nvrtcGetPTX)(p, to); }
int nvrtcGetPTXSize(_nvrtcProgram* p, size_t* to) { return REAL(nvrtcGetPTXSize)(p, to); }
int nvrtcGetProgramLog(_nvrtcProgram* p, char* to) { return REAL(nvrtcGetProgramLog)(p, to); }
int nvrtcGetProgramLogSize(_nvrtcProgram* p, size_t* to) {
  return REAL(nvrtcGetProgramLogSize)(p, to);
}
int nvrtcGetNumSupportedArchs(int* count) { return REAL(nvrtcGetNumSupportedArchs)(count); }
int nvrtcGetSupportedArchs(int* numbers) { return REAL(nvrtcGetSupportedArchs)(numbers); }
int nvrtcVersion(int* major, int* minor) { return REAL(nvrtcVersion)(major, minor); }
const char* nvrtcGetErrorString(int error) { return REAL(nvrtcGetErrorString)(error); }

}  // extern "C"
