// Loading and launching kernels.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tests/simulated_gpu/driver/engine.h"
#include "tests/simulated_gpu/driver/state.h"

using namespace simulated_gpu;

struct CUmod_st {
  unsigned long long context_id;
  Module* module;
};

struct CUfunc_st {
  unsigned long long context_id;
  const Kernel* kernel;
  std::string name;
};

namespace {

constexpr int kMostThreads = 1024;

CUresult CheckTarget(const Module::Target& target) {
  const int gpu = CurrentContext()->architecture, driver = GetSettings().version;
  if (target.version / 1000 > driver / 1000) return CUDA_ERROR_INVALID_IMAGE;
  const bool other_family = target.architecture / 10 != gpu / 10;
  if (target.architecture > gpu || (target.is_machine_code && other_family)) {
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  const bool too_new = !target.is_machine_code && target.version > driver;
  return too_new ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION : CUDA_SUCCESS;
}

size_t ParameterBytes(const Kernel& kernel) {
  const std::vector<Range> parameters = kernel.Parameters();
  return parameters.empty() ? 0 : parameters.back().start + parameters.back().size;
}

size_t MostParameterBytes(const Module& module) {
  const int driver = GetSettings().version;
  return std::min(driver, module.target ? module.target->version : driver) >= 12010 ? 32764 : 4096;
}

// Arguments come one by one, or packed as the first value of `extra`. The copy has just their
// size, so that a sanitizer sees a kernel that reads beyond it.
std::vector<char> Pack(const Kernel& kernel, void** arguments, void** extra) {
  std::vector<char> packed(ParameterBytes(kernel));
  if (arguments != nullptr) {
    for (auto [start, size] : kernel.Parameters()) std::memcpy(&packed[start], *arguments++, size);
  } else if (!packed.empty()) {
    std::memcpy(packed.data(), extra[1], packed.size());
  }
  return packed;
}

bool IsValid(const Geometry& geometry) {
  const auto& [grid, block, shared_bytes] = geometry;
  const uint64_t threads = uint64_t{block[0]} * block[1] * block[2];
  return threads > 0 && threads <= kMostThreads && grid[0] > 0 && grid[0] <= 0x7fffffff &&
         std::min(grid[1], grid[2]) > 0 && std::max(grid[1], grid[2]) <= 65535;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  ENTER(kContext);
  Module* module = nullptr;
  const auto load = [&] { module = LoadModule(image); };
  if (CUresult error = Try("load a module", CUDA_ERROR_INVALID_IMAGE, load)) return error;
  if (CUresult error = module->target ? CheckTarget(*module->target) : CUDA_SUCCESS) return error;
  *loaded = new CUmod_st{CurrentContext()->id, module};
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadFatBinary(CUmodule* loaded, const void* image) {
  return cuModuleLoadData(loaded, image);
}

CUresult cuModuleLoadDataEx(CUmodule* loaded, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  // Callers cut their logs to the size that is written back.
  for (unsigned k = 0; k < count; ++k) {
    if (options[k] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        options[k] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
      values[k] = reinterpret_cast<void*>(1);
    }
  }
  return cuModuleLoadData(loaded, image);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* name) {
  ENTER(kContext);
  const Kernel* kernel = nullptr;
  const auto find = [&] { kernel = loaded->module->FindKernel(name); };
  if (CUresult error = Try("read a kernel", CUDA_ERROR_INVALID_IMAGE, find)) return error;
  if (kernel == nullptr) return CUDA_ERROR_NOT_FOUND;
  if (ParameterBytes(*kernel) > MostParameterBytes(*loaded->module)) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  *function = new CUfunc_st{loaded->context_id, kernel, name};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule loaded, const char* name) {
  ENTER(kContext);
  const std::optional<Range> global = loaded->module->FindGlobal(name);
  if (!global) return CUDA_ERROR_NOT_FOUND;
  if (address) *address = global->start;
  if (bytes) *bytes = global->size;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  ENTER(kContext);
  const CUctx_st* context = CurrentContext();
  if (ContextOf(stream) != context || function->context_id != context->id) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  const Geometry geometry = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
  if (!IsValid(geometry) || (arguments && extra)) return CUDA_ERROR_INVALID_VALUE;
  const std::string where = " on GPU " + std::to_string(context->ordinal);
  Count("launch" + where);
  Count(function->name + where);
  if (GetSettings().trace) {
    std::fprintf(stderr, "simulated GPU: launch %.150s%s, %u x %u\n", function->name.c_str(),
                 where.c_str(), grid_x, block_x);
  }
  const Kernel& kernel = *function->kernel;
  return Try(("run " + function->name.substr(0, 200)).c_str(), CUDA_ERROR_LAUNCH_FAILED,
             [&] { kernel.Run(geometry, Pack(kernel, arguments, extra)); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMostThreads
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 1;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t,
                                                              unsigned) {
  *blocks = 1;
  return CUDA_SUCCESS;
}
