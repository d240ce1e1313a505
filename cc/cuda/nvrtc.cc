#include "cc/cuda/nvrtc.h"

#include <algorithm>
#include <filesystem>
#include <memory>

#include "cc/cuda/shared_library.h"

namespace tf_optim::cuda {

Nvrtc::Nvrtc(const std::string& name) : version(0), path(name) {
  const SharedLibrary library(name);
#define TF_OPTIM_BIND(name, ...) library.Bind(#name, name);
  TF_OPTIM_NVRTC_FUNCTIONS(TF_OPTIM_BIND)
  TF_OPTIM_BIND(nvrtcGetErrorString, )
#undef TF_OPTIM_BIND
  int major = 0, minor = 0, count = 0;
  Check(nvrtcVersion(&major, &minor));
  version = VersionNumber(major, minor);
  Check(nvrtcGetNumSupportedArchs(&count));
  architectures.resize(count);
  Check(nvrtcGetSupportedArchs(architectures.data()));
  std::sort(architectures.begin(), architectures.end());

  Dl_info found;
  if (dladdr(reinterpret_cast<void*>(nvrtcVersion), &found) != 0) path = found.dli_fname;
  std::error_code ignored;
  file_bytes = std::filesystem::file_size(path, ignored);
  // NVRTC opens this library by its bare name, which not every pip package lets the loader find.
  const std::string builtins = "libnvrtc-builtins.so." + VersionText(version);
  dlopen(std::filesystem::path(path).replace_filename(builtins).c_str(), RTLD_NOW | RTLD_LOCAL);
}

void Nvrtc::Check(int status, const std::string& log) const {
  if (status == 0) return;
  throw std::runtime_error("NVRTC " + VersionText(version) + " at " + path + " failed with " +
                           nvrtcGetErrorString(status) + (log.empty() ? "" : ": ") + log);
}

Binary Nvrtc::Compile(const std::string& source, const std::vector<SourceFile>& headers,
                      const std::vector<std::string>& options, bool ptx) const {
  std::vector<const char*> names, texts, words;
  for (const SourceFile& header : headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  for (const std::string& option : options) words.push_back(option.c_str());

  _nvrtcProgram* program = nullptr;
  Check(nvrtcCreateProgram(&program, source.c_str(), "tf_optim.cu", static_cast<int>(names.size()),
                           texts.data(), names.data()));
  const std::unique_ptr<_nvrtcProgram*, int (*)(_nvrtcProgram**)> owner(&program,
                                                                        nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    Check(get_size(program, &size));
    std::string bytes(size, '\0');
    Check(get(program, bytes.data()));
    return bytes;
  };
  const int status = nvrtcCompileProgram(program, static_cast<int>(words.size()), words.data());
  const std::string log = fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str();
  Check(status, log);
  return {ptx ? fetch(nvrtcGetPTXSize, nvrtcGetPTX) : fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN), log};
}

}  // namespace tf_optim::cuda
