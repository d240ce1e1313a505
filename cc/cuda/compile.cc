#include "cc/cuda/compile.h"

#include "cc/cuda/cache.h"
#include "cc/cuda/shared_library.h"

namespace tf_optim::cuda {
namespace {

// NVRTC has no standard headers. It does have the functions of <math.h>, and memcpy.
constexpr char kIntegerTypes[] = R"(#pragma once
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
)";

std::vector<SourceFile> Headers() {
  std::vector<SourceFile> headers = EmbeddedSources();
  headers.insert(headers.end(), {{"cstdint", kIntegerTypes}, {"math.h", ""}, {"string.h", ""}});
  return headers;
}

std::vector<std::string> Options(const Toolchain& toolchain) {
  std::vector<std::string> options = {
      std::string("--gpu-architecture=") + (toolchain.ptx ? "compute_" : "sm_") +
          std::to_string(toolchain.architecture),
      "--std=c++17", "--device-as-default-execution-space",
      // No contraction into FMA, and denormals flushed: the same arithmetic as the CPU kernels.
      "--fmad=false", "--ftz=true",
      // This puts the registers and spills in the log.
      "--ptxas-options=-v"};
  // These versions would otherwise start the driver, to keep a second cache.
  if (toolchain.nvrtc->version >= VersionNumber(12, 9)) options.push_back("--no-cache");
  return options;
}

bool Spills(const Binary& binary) {
  const size_t at = binary.log.find(" bytes spill stores");
  return at != binary.log.npos && binary.log.find(" 0 bytes spill stores") != at - 2;
}

}  // namespace

Compiled Compile(const Program& program, const Toolchain& toolchain) {
  const Nvrtc& nvrtc = *toolchain.nvrtc;
  std::vector<std::string> sources;
  for (int blocks : program.ResidentBlocks()) {
    sources.push_back(program.Source(toolchain.table_bytes, blocks));
  }
  // The driver would not tell of spills, so it gets no limit.
  if (toolchain.ptx && sources.size() > 1) sources = {program.Source(toolchain.table_bytes, 0)};
  const std::vector<SourceFile> headers = Headers();
  const std::vector<std::string> options = Options(toolchain);

  std::string key = VersionText(nvrtc.version) + " " + std::to_string(nvrtc.file_bytes);
  for (const std::string& source : sources) key += '\0' + source;
  for (const std::string& option : options) key += '\0' + option;
  for (const SourceFile& header : headers) ((key += '\0') += header.name) += header.text;
  const CacheEntry entry(key);
  if (std::optional<Binary> found = entry.Read()) return {*std::move(found), true, entry.path()};
  Binary binary;
  for (const std::string& source : sources) {
    binary = nvrtc.Compile(source, headers, options, toolchain.ptx);
    if (!Spills(binary)) break;
  }
  return {binary, false, entry.Write(binary) ? entry.path() : ""};
}

}  // namespace tf_optim::cuda
