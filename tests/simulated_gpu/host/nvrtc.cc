// A stand-in for NVRTC. It hands the source and headers that it is given to compile.sh, which
// builds them for the fibers of grid.cc. The file nvrtc.txt beside it holds its version, and then
// the architectures that it knows: "12 5 70 80 90".
//
// An image is text: "sm" or "compute", the architecture and this version; on the next line the
// library that holds the kernel; and on the last the bytes of a general kernel's signature.
#include "cc/cuda/nvrtc.h"

#include <dlfcn.h>
#include <stdlib.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace fs = std::filesystem;

struct _nvrtcProgram {
  fs::path folder;
  std::string image;
  std::string log;
};

namespace {

constexpr int kInvalidOption = 5, kCompilationFailed = 6;

std::vector<int> Description() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&Description), &self);
  std::ifstream file(fs::path(self.dli_fname).replace_filename("nvrtc.txt"));
  return {std::istream_iterator<int>(file), {}};
}

std::string Contents(const fs::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// A cubin cannot be had from a program that was compiled to PTX.
std::string Cubin(const _nvrtcProgram* program) {
  return program->image.rfind("sm", 0) == 0 ? program->image + '\0' : "";
}

int Give(const std::string& bytes, char* target) {
  std::memcpy(target, bytes.data(), bytes.size());
  return 0;
}

int Give(const std::string& bytes, size_t* size) {
  *size = bytes.size();
  return 0;
}

}  // namespace

extern "C" {

#define DECLARE(name, ...) int name(__VA_ARGS__);
TF_OPTIM_NVRTC_FUNCTIONS(DECLARE)

const char* nvrtcGetErrorString(int error) {
  return error == kInvalidOption ? "NVRTC_ERROR_INVALID_OPTION" : "NVRTC_ERROR_COMPILATION";
}

int nvrtcVersion(int* major, int* minor) {
  *major = Description().at(0);
  *minor = Description().at(1);
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = static_cast<int>(Description().size()) - 2;
  return 0;
}

int nvrtcGetSupportedArchs(int* architectures) {
  const std::vector<int> numbers = Description();
  std::copy(numbers.begin() + 2, numbers.end(), architectures);
  return 0;
}

int nvrtcCreateProgram(_nvrtcProgram** program, const char* source, const char*, int count,
                       const char* const* headers, const char* const* names) {
  std::string pattern = BUILD_FOLDER "/program-XXXXXX";
  const fs::path folder = mkdtemp(pattern.data());
  std::ofstream(folder / "main.cc") << source;
  for (int k = 0; k < count; ++k) {
    if (std::strchr(names[k], '/') == nullptr) continue;  // the host has its own standard headers
    fs::create_directories((folder / names[k]).parent_path());
    std::ofstream(folder / names[k]) << headers[k];
  }
  *program = new _nvrtcProgram{folder, "", ""};
  return 0;
}

int nvrtcCompileProgram(_nvrtcProgram* program, int count, const char* const* options) {
  const std::vector<int> known = Description();
  char kind[8];
  int architecture = 0;
  for (int k = 0; k < count; ++k) {
    std::sscanf(options[k], "--gpu-architecture=%7[a-z]_%d", kind, &architecture);
  }
  if (!std::count(known.begin() + 2, known.end(), architecture)) return kInvalidOption;
  const std::string command =
      "cd '" + program->folder.string() + "' && sh ../compile.sh >image 2>log";
  const int status = std::system(command.c_str());
  program->log = Contents(program->folder / "log");
  program->image = kind + (" " + std::to_string(architecture)) + " " +
                   std::to_string(1000 * known[0] + 10 * known[1]) + "\n" +
                   Contents(program->folder / "image");
  return status == 0 ? 0 : kCompilationFailed;
}

int nvrtcDestroyProgram(_nvrtcProgram** program) {
  fs::remove_all((*program)->folder);
  delete *program;
  return 0;
}

int nvrtcGetCUBIN(_nvrtcProgram* p, char* to) { return Give(Cubin(p), to); }
int nvrtcGetCUBINSize(_nvrtcProgram* p, size_t* to) { return Give(Cubin(p), to); }
int nvrtcGetPTX(_nvrtcProgram* p, char* to) { return Give(p->image + '\0', to); }
int nvrtcGetPTXSize(_nvrtcProgram* p, size_t* to) { return Give(p->image + '\0', to); }
int nvrtcGetProgramLog(_nvrtcProgram* p, char* to) { return Give(p->log + '\0', to); }
int nvrtcGetProgramLogSize(_nvrtcProgram* p, size_t* to) { return Give(p->log + '\0', to); }

}  // extern "C"
