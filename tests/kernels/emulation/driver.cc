// A stand-in for libcuda.so.1. It runs what the stand-in in nvrtc.cc compiles, on the emulated
// grid.
//
// Device memory is host memory, and all work is done by the time that a call returns. It refuses
// what NVIDIA's reference says that a driver refuses: work outside a context, a kernel or stream of
// another context, an image for another GPU, and too large an argument. These set it up:
//
//   EMULATED_DRIVER   its version, 12080 by default
//   EMULATED_GPUS     their architectures, "90" by default
//   EMULATED_OWNER    the GPU that every pointer belongs to, 0 by default; -1 is the host
//   EMULATED_FAILURE  "function error": the first returns the second
#include "cc/cuda/driver.h"

#include <dlfcn.h>

#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "cc/cuda/environment.h"
#include "tests/kernels/emulation/device.h"

struct CUstream_st {
  CUctx_st* context;
};

struct CUctx_st {
  int device;
  int architecture;
  unsigned long long id;
  CUstream_st stream;
};

struct CUfunc_st {
  unsigned long long context_id;
  emulation::Kernel kernel;
  size_t argument_bytes;
  std::vector<uint8_t> signature;
};

struct CUmod_st : CUfunc_st {
  void* library;
};

namespace {

using tf_optim::cuda::DevicePointer;
using tf_optim::cuda::Variable;

enum Error {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kUnsupportedPtx = 222,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailed = 719,
};

// A device's handle differs from its number, so that mixing them up shows.
constexpr int kFirstHandle = 100;

std::mutex mutex;  // held in every call
std::map<std::string, int> calls;
std::deque<CUctx_st> contexts;
unsigned long long last_id = 0;
thread_local std::vector<CUctx_st*> current;

int Setting(const char* name, int otherwise) {
  return Variable(name) ? std::atoi(Variable(name)) : otherwise;
}

int Version() { return Setting("EMULATED_DRIVER", 12080); }

enum Needs { kNothing, kInit, kContext };

int Enter(const std::string& function, Needs needs) {
  ++calls[function];
  std::istringstream failure(Variable("EMULATED_FAILURE") ? Variable("EMULATED_FAILURE") : "");
  std::string name;
  int error = 0;
  if (failure >> name >> error && name == function) return error;
  if (needs != kNothing && contexts.empty()) return kNotInitialized;
  return needs == kContext && current.empty() ? kInvalidContext : 0;
}

#define ENTER(needs)                 \
  const std::lock_guard lock(mutex); \
  if (const int error = Enter(__func__, needs)) return error

CUctx_st* ContextOfHandle(int device) {
  const size_t ordinal = device - kFirstHandle;
  return ordinal < contexts.size() ? &contexts[ordinal] : nullptr;
}

bool IsForeign(CUstream_st* stream) { return stream && stream->context != current.back(); }

}  // namespace

extern "C" {

// Declaring them as cc/cuda does makes any difference an error.
#define DECLARE(name, ...) int name(__VA_ARGS__);
TF_OPTIM_DRIVER_FUNCTIONS(DECLARE)

// For the tests.

void tf_optim_emulated_driver() {}
int emulated_calls(const char* function) { return calls[function]; }
int emulated_context_depth() { return static_cast<int>(current.size()); }
CUstream_st* emulated_stream(int ordinal) { return &contexts.at(ordinal).stream; }
// As cudaDeviceReset: the context keeps its address, and loses its kernels.
void emulated_reset(int ordinal) { contexts.at(ordinal).id = ++last_id; }

int cuDriverGetVersion(int* version) {
  ENTER(kInit);
  *version = Version();
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  static const std::map<int, const char*> texts = {
      {kOutOfMemory, "out of memory"},
      {kNoDevice, "no CUDA-capable device is detected"},
      {kLaunchFailed, "the threads of a block diverged at a barrier or a shuffle"}};
  *text = texts.count(error) ? texts.at(error) : nullptr;
  return *text ? 0 : kInvalidValue;
}

int cuInit(unsigned flags) {
  ENTER(kNothing);
  if (flags != 0) return kInvalidValue;
  if (!contexts.empty()) return 0;
  std::istringstream list(Variable("EMULATED_GPUS") ? Variable("EMULATED_GPUS") : "90");
  for (int architecture; list >> architecture;) {
    contexts.push_back({kFirstHandle + int(contexts.size()), architecture, ++last_id, {}});
    contexts.back().stream.context = &contexts.back();
  }
  return contexts.empty() ? kNoDevice : 0;
}

int cuDeviceGetCount(int* count) {
  ENTER(kInit);
  *count = static_cast<int>(contexts.size());
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  ENTER(kInit);
  *device = kFirstHandle + ordinal;
  return ContextOfHandle(*device) ? 0 : kInvalidDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER(kInit);
  const CUctx_st* context = ContextOfHandle(device);
  if (context == nullptr) return kInvalidDevice;
  *value = attribute == 75 ? context->architecture / 10 : context->architecture % 10;
  return attribute == 75 || attribute == 76 ? 0 : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(CUctx_st** context, int device) {
  ENTER(kInit);
  return (*context = ContextOfHandle(device)) ? 0 : kInvalidDevice;
}

int cuCtxPushCurrent_v2(CUctx_st* context) {
  ENTER(kInit);
  if (context == nullptr) return kInvalidContext;
  current.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(CUctx_st** context) {
  ENTER(kContext);
  *context = current.back();
  current.pop_back();
  return 0;
}

int cuCtxGetDevice(int* device) {
  ENTER(kContext);
  *device = current.back()->device;
  return 0;
}

int cuCtxGetId(CUctx_st* context, unsigned long long* id) {
  ENTER(context ? kInit : kContext);
  *id = (context ? context : current.back())->id;
  return 0;
}

int cuCtxSynchronize() {
  ENTER(kContext);
  return 0;
}

int cuStreamGetCtx(CUstream_st* stream, CUctx_st** context) {
  ENTER(stream ? kInit : kContext);
  *context = stream ? stream->context : current.back();
  return 0;
}

int cuPointerGetAttributes(unsigned count, int* attributes, void** values, DevicePointer) {
  ENTER(kInit);
  const int owner = Setting("EMULATED_OWNER", 0);
  for (unsigned k = 0; k < count; ++k) {
    if (attributes[k] != 2 && attributes[k] != 9) return kInvalidValue;
    *static_cast<int*>(values[k]) = attributes[k] == 9 ? owner : owner < 0 ? 0 : 2;
  }
  return 0;
}

// New memory is full of NaNs, so that reading it shows.
int cuMemAlloc_v2(DevicePointer* address, size_t bytes) {
  ENTER(kContext);
  if (bytes == 0) return kInvalidValue;
  void* data = std::malloc(bytes);
  if (data == nullptr) return kOutOfMemory;
  *address = reinterpret_cast<DevicePointer>(std::memset(data, 0xff, bytes));
  return 0;
}

int cuMemFree_v2(DevicePointer address) {
  ENTER(kContext);
  std::free(reinterpret_cast<void*>(address));
  return 0;
}

int cuMemsetD8Async(DevicePointer target, unsigned char value, size_t bytes, CUstream_st* stream) {
  ENTER(kContext);
  if (IsForeign(stream)) return kInvalidHandle;
  std::memset(reinterpret_cast<void*>(target), value, bytes);
  return 0;
}

int cuMemcpyDtoDAsync_v2(DevicePointer target, DevicePointer source, size_t bytes,
                         CUstream_st* stream) {
  ENTER(kContext);
  if (IsForeign(stream)) return kInvalidHandle;
  std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes);
  return 0;
}

// nvrtc.cc describes an image.
int cuModuleLoadData(CUmod_st** module, const void* image) {
  ENTER(kContext);
  std::istringstream lines(static_cast<const char*>(image));
  std::string kind, path;
  int architecture = 0, version = 0;
  std::getline(lines >> kind >> architecture >> version >> std::ws, path);
  void* library = lines ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  if (library == nullptr || version / 1000 > Version() / 1000) return kInvalidImage;
  const int gpu = current.back()->architecture;
  if (architecture > gpu || (kind == "sm" && architecture / 10 != gpu / 10)) return kNoBinaryForGpu;
  if (kind == "compute" && version > Version()) return kUnsupportedPtx;
  const size_t bytes = *static_cast<size_t*>(dlsym(library, "argument_bytes"));
  if (bytes > (std::min(version, Version()) >= 12010 ? 32764u : 4096u)) return kInvalidImage;
  *module = new CUmod_st{{current.back()->id, nullptr, bytes, {}}, library};
  for (int byte; lines >> byte; lines.ignore()) (*module)->signature.push_back(byte);
  return 0;
}

int cuModuleGetFunction(CUfunc_st** function, CUmod_st* module, const char* name) {
  ENTER(kContext);
  module->kernel = reinterpret_cast<emulation::Kernel>(dlsym(module->library, name));
  *function = module;
  return module->kernel ? 0 : kNotFound;
}

int cuLaunchKernel(CUfunc_st* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   CUstream_st* stream, void** arguments, void** extra) {
  ENTER(kContext);
  if (IsForeign(stream) || function->context_id != current.back()->id) return kInvalidHandle;
  if (grid_x == 0 || grid_x > 0x7fffffff || block_x == 0 || block_x > 1024 || block_x % 32 != 0 ||
      grid_y * grid_z * block_y * block_z != 1 || shared_bytes != 0 || extra != nullptr) {
    return kInvalidValue;
  }
  // A copy of just that size, so that a sanitizer sees a kernel that reads beyond it.
  const char* first = static_cast<const char*>(arguments[0]);
  const std::vector<char> argument(first, first + function->argument_bytes);
  std::copy(function->signature.begin(), function->signature.end(), emulation::signature);
  return emulation::RunGrid(dim3(grid_x), dim3(block_x), function->kernel, argument.data())
             ? 0
             : kLaunchFailed;
}

}  // extern "C"
