// A stand-in for NVRTC. It hands the source and headers that it is given to compile.sh, which
// builds them for the fibers of grid.cc. The file nvrtc.txt beside it holds its version, and then
// the architectures that it knows: "12 5 70 80 90".
//
// The source is built as it stands, unless SIMULATED_GPU_GENERAL is set. Then the signature is
// taken out of it and read at run time, so that one build serves the thousands that random plans
// have.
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
#include <map>
#include <mutex>
#include <sstream>

namespace fs = std::filesystem;

struct _nvrtcProgram {
  std::string source;
  std::map<std::string, std::string> headers;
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

// Returns the line that names the library, or nothing if the log has an error.
std::string Build(_nvrtcProgram& program) {
  std::string pattern = BUILD_FOLDER "/program-XXXXXX";
  const fs::path folder = mkdtemp(pattern.data());
  std::ofstream(folder / "main.cc") << program.source;
  for (const auto& [name, text] : program.headers) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  }
  const std::string command = "cd '" + folder.string() + "' && sh ../compile.sh >library 2>log";
  const std::string library = std::system(command.c_str()) == 0 ? Contents(folder / "library") : "";
  program.log = Contents(folder / "log");
  fs::remove_all(folder);
  return library;
}

// Starting compile.sh takes longer than most tests take to run their kernel.
std::string BuildOnce(_nvrtcProgram& program) {
  static std::mutex mutex;
  static std::map<std::string, std::string> libraries;
  const std::lock_guard lock(mutex);
  std::string& library = libraries[program.source];
  if (library.empty()) library = Build(program);
  return library;
}

// Makes the source general, and returns the bytes that it had as constants.
std::string TakeSignature(std::string& source) {
  const std::string definition = "#define TF_OPTIM_SIGNATURE ";
  std::istringstream lines(source);
  std::string signature;
  source.clear();
  for (std::string line; std::getline(lines, line);) {
    const auto has = [&](const std::string& part) { return line.find(part) != line.npos; };
    if (has("TF_OPTIM_COMPILED_PARTS") || has("TF_OPTIM_BLOCKS")) continue;
    if (has(definition)) {
      signature = line.substr(definition.size());
      line = definition;
      for (int k = 0; k <= std::count(signature.begin(), signature.end(), ','); ++k) {
        line += "fibers::signature[" + std::to_string(k) + "],";
      }
    }
    source += line + "\n";
  }
  return signature;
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
  *program = new _nvrtcProgram{source, {}, "", ""};
  for (int k = 0; k < count; ++k) {
    // The host has its own standard headers.
    if (std::strchr(names[k], '/')) (*program)->headers[names[k]] = headers[k];
  }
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
  const bool general = std::getenv("SIMULATED_GPU_GENERAL") != nullptr;
  const std::string signature = general ? TakeSignature(program->source) : "";
  const std::string library = general ? BuildOnce(*program) : Build(*program);
  program->image = kind + (" " + std::to_string(architecture)) + " " +
                   std::to_string(1000 * known[0] + 10 * known[1]) + "\n" + library + signature;
  return library.empty() ? kCompilationFailed : 0;
}

int nvrtcDestroyProgram(_nvrtcProgram** program) {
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
