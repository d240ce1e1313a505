#include "cc/cuda/driver.h"

#include "cc/cuda/shared_library.h"

namespace tf_optim::cuda {
namespace {

constexpr char kCure[] = "Install NVIDIA's driver, release 525 or newer.";

SharedLibrary OpenDriver() {
  try {
    return SharedLibrary("libcuda.so.1");
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("there is no CUDA driver (") + error.what() + "). " +
                             kCure);
  }
}

Driver LoadDriver() {
  const SharedLibrary library = OpenDriver();
  Driver driver = {};
  // The version comes before the other functions, because an old driver lacks some of them.
  library.Bind("cuInit", driver.cuInit);
  library.Bind("cuDriverGetVersion", driver.cuDriverGetVersion);
  library.Bind("cuGetErrorString", driver.cuGetErrorString);
  driver.Check(driver.cuInit(0), "start");
  driver.Check(driver.cuDriverGetVersion(&driver.version), "tell the driver's version");
  if (driver.version < kOldestCuda) {
    throw std::runtime_error("the driver supports CUDA " + VersionText(driver.version) +
                             ", and the GPU kernels need " + VersionText(kOldestCuda) + ". " +
                             kCure);
  }
#define TF_OPTIM_BIND(name, ...) library.Bind(#name, driver.name);
  TF_OPTIM_DRIVER_FUNCTIONS(TF_OPTIM_BIND)
#undef TF_OPTIM_BIND
  driver.emulated = library.Has("tf_optim_emulated_driver");
  return driver;
}

}  // namespace

std::string Driver::Explain(int status, const char* action) const {
  const char* text = nullptr;
  if (cuGetErrorString(status, &text) != 0 || text == nullptr) text = "unknown error";
  return std::string("CUDA could not ") + action + ": " + text + " (error " +
         std::to_string(status) + ")";
}

void Driver::Check(int status, const char* action) const {
  if (status != 0) throw std::runtime_error(Explain(status, action));
}

const Driver& GetDriver() {
  static const Driver driver = LoadDriver();  // tried again after a failure
  return driver;
}

CUctx_st* ContextOf(CUstream_st* stream) {
  CUctx_st* context = nullptr;
  GetDriver().Check(GetDriver().cuStreamGetCtx(stream, &context), "find the GPU of a stream");
  return context;
}

ScopedContext::ScopedContext(CUctx_st* context) {
  GetDriver().Check(GetDriver().cuCtxPushCurrent_v2(context), "select a GPU");
}

ScopedContext::~ScopedContext() {
  CUctx_st* popped;
  GetDriver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace tf_optim::cuda
