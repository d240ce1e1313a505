// One copy of NVRTC, NVIDIA's compiler as a library. Like driver.h, this declares what it uses.
#ifndef TF_OPTIM_CUDA_NVRTC_H_
#define TF_OPTIM_CUDA_NVRTC_H_

#include <cstddef>
#include <string>
#include <vector>

struct _nvrtcProgram;

namespace tf_optim::cuda {

// Each returns 0 or an error.
#define TF_OPTIM_NVRTC_FUNCTIONS(F)                                                       \
  F(nvrtcCompileProgram, _nvrtcProgram*, int count, const char* const* options)           \
  F(nvrtcCreateProgram, _nvrtcProgram**, const char* source, const char* name, int count, \
    const char* const* headers, const char* const* header_names)                          \
  F(nvrtcDestroyProgram, _nvrtcProgram**)                                                 \
  F(nvrtcGetCUBIN, _nvrtcProgram*, char*)                                                 \
  F(nvrtcGetCUBINSize, _nvrtcProgram*, size_t*)                                           \
  F(nvrtcGetNumSupportedArchs, int*)                                                      \
  F(nvrtcGetPTX, _nvrtcProgram*, char*)                                                   \
  F(nvrtcGetPTXSize, _nvrtcProgram*, size_t*)                                             \
  F(nvrtcGetProgramLog, _nvrtcProgram*, char*)                                            \
  F(nvrtcGetProgramLogSize, _nvrtcProgram*, size_t*)                                      \
  F(nvrtcGetSupportedArchs, int*)                                                         \
  F(nvrtcVersion, int* major, int* minor)

struct SourceFile {
  const char* name;
  const char* text;
};

struct Binary {
  std::string image;  // a cubin, or PTX
  std::string log;
};

// Failures throw std::runtime_error.
class Nvrtc {
 public:
  // `name` is a path, or a name for the system's loader.
  explicit Nvrtc(const std::string& name);

  Binary Compile(const std::string& source, const std::vector<SourceFile>& headers,
                 const std::vector<std::string>& options, bool ptx) const;

  int version;
  std::string path;
  size_t file_bytes;               // tells apart patch releases, which report the same version
  std::vector<int> architectures;  // ascending; 90 is sm_90

 private:
  void Check(int status, const std::string& log = "") const;

#define TF_OPTIM_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  TF_OPTIM_NVRTC_FUNCTIONS(TF_OPTIM_DECLARE)
#undef TF_OPTIM_DECLARE
  const char* (*nvrtcGetErrorString)(int error);
};

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_NVRTC_H_
