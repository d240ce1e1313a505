#include "cc/cuda/launch.h"

#include "cc/cuda/compile.h"
#include "cc/cuda/once.h"
#include "cc/cuda/shared_library.h"

namespace tf_optim::cuda {
namespace {

// Nothing is ever unloaded: a kernel may be running, and its context frees it in the end.
struct Loaded {
  OncePerKey<unsigned long long, Toolchain> toolchains;                    // by context
  OncePerKey<std::pair<unsigned long long, Program>, CUfunc_st*> kernels;  // likewise
  // GPUs of one kind share an image, even where the cache cannot be written.
  OncePerKey<std::tuple<const Nvrtc*, int, bool, Program>, std::string> images;
};

Loaded& TheLoaded() {
  static Loaded& loaded = *new Loaded;  // threads may outlive the destructors of statics
  return loaded;
}

}  // namespace

int ArchitectureOf(int device) {
  const Driver& driver = GetDriver();
  const auto attribute = [&](int which) {
    int value = 0;
    driver.Check(driver.cuDeviceGetAttribute(&value, which, device), "describe a GPU");
    return value;
  };
  return 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
}

ActiveStream::ActiveStream(void* stream)
    : driver_(GetDriver()),
      stream_(static_cast<CUstream_st*>(stream)),
      context_(ContextOf(stream_)),
      current_(context_) {
  driver_.Check(driver_.cuCtxGetId(context_, &context_id_), "identify a context");
}

const Toolchain& ActiveStream::GetToolchain() const {
  return TheLoaded().toolchains.Get(context_id_, [&] {
    int device = 0;
    driver_.Check(driver_.cuCtxGetDevice(&device), "find the current GPU");
    return FindToolchain(ArchitectureOf(device), driver_.version);
  });
}

int ActiveStream::TableBytes() const { return GetToolchain().table_bytes; }

CUfunc_st* ActiveStream::Load(const Program& program) const {
  return TheLoaded().kernels.Get({context_id_, program}, [&] {
    const Toolchain& tools = GetToolchain();
    const std::string& image =
        TheLoaded().images.Get({tools.nvrtc, tools.architecture, tools.ptx, program},
                               [&] { return Compile(program, tools).binary.image; });
    CUmod_st* module = nullptr;
    CUfunc_st* kernel = nullptr;
    int status = driver_.cuModuleLoadData(&module, image.c_str());
    if (status == 0)
      status = driver_.cuModuleGetFunction(&kernel, module, program.Symbol().c_str());
    if (status == 0) return kernel;
    throw std::runtime_error(
        driver_.Explain(status, "load a tf_optim kernel") + ". NVRTC " +
        VersionText(tools.nvrtc->version) + " compiled it for sm_" +
        std::to_string(tools.architecture) + ", and the driver supports CUDA " +
        VersionText(driver_.version) + ". " +
        (status == kOutOfMemory
             ? "Leave some of the GPU's memory free, as TF_FORCE_GPU_ALLOW_GROWTH=true does."
             : "Update the driver, or install an NVRTC that is no newer than it."));
  });
}

void ActiveStream::Launch(CUfunc_st* kernel, int64_t blocks, const void* argument) const {
  if (blocks > kMaxBlocks) throw std::runtime_error("an array is too large for one CUDA grid");
  void* arguments[] = {const_cast<void*>(argument)};
  driver_.Check(driver_.cuLaunchKernel(kernel, static_cast<unsigned>(blocks), 1, 1, kThreads, 1, 1,
                                       0, stream_, arguments, nullptr),
                "launch a tf_optim kernel");
}

void ActiveStream::Clear(void* target, size_t bytes) const {
  driver_.Check(driver_.cuMemsetD8Async(AddressOf(target), 0, bytes, stream_), "clear the sums");
}

void ActiveStream::Copy(void* target, const void* source, size_t bytes) const {
  driver_.Check(driver_.cuMemcpyDtoDAsync_v2(AddressOf(target), AddressOf(source), bytes, stream_),
                "copy a variable");
}

}  // namespace tf_optim::cuda
