#include "cc/cuda/toolchain.h"

#include <algorithm>
#include <filesystem>

#include "cc/cuda/environment.h"
#include "cc/cuda/kernels/table.h"
#include "cc/cuda/once.h"
#include "cc/cuda/shared_library.h"

namespace tf_optim::cuda {
namespace {

using std::to_string;

constexpr int kOldestArchitecture = 70;  // the first with __grid_constant__
constexpr int kLargeTablesSince = VersionNumber(12, 1);

struct Search {
  std::mutex mutex;
  std::vector<std::string> packages;
  OncePerKey<std::string, Nvrtc> opened;
};

Search& TheSearch() {
  static Search& search = *new Search;  // threads may outlive the destructors of statics
  return search;
}

// What to hand to the loader, best first.
std::vector<std::string> Candidates() {
  if (const char* chosen = Variable("TF_OPTIM_NVRTC")) return {chosen};
  Search& search = TheSearch();
  const std::lock_guard lock(search.mutex);
  std::vector<std::string> names;
  for (int major : {12, 13}) {
    const std::string file = "libnvrtc.so." + to_string(major);
    const auto look_in = [&](const std::string& folder) {
      std::error_code ignored;
      if (std::filesystem::exists(folder + file, ignored)) names.push_back(folder + file);
    };
    for (const std::string& folder : search.packages) {
      look_in(folder + "/nvidia/cuda_nvrtc/lib/");
      look_in(folder + "/nvidia/cu" + to_string(major) + "/lib/");
    }
    names.push_back(file);
    for (const char* toolkit : {Variable("CUDA_HOME"), Variable("CUDA_PATH"), "/usr/local/cuda"}) {
      if (toolkit != nullptr) look_in(std::string(toolkit) + "/lib64/");
    }
  }
  return names;
}

// Returns why `nvrtc` cannot serve, or nothing once `chosen` is filled in.
std::string Match(const Nvrtc& nvrtc, int architecture, std::optional<int> driver,
                  Toolchain& chosen) {
  if (nvrtc.version < kOldestCuda) return "is older than " + VersionText(kOldestCuda);
  if (driver && MajorOf(nvrtc.version) > MajorOf(*driver)) return "is too new for the driver";
  const std::vector<int>& known = nvrtc.architectures;
  // The machine code of a Tegra chip runs on no other GPU.
  const auto found = std::find_if(known.rbegin(), known.rend(), [&](int candidate) {
    const bool tegra = candidate == 72 || candidate == 87 || candidate == 101;
    return tegra ? candidate == architecture : candidate <= architecture;
  });
  if (found == known.rend()) return "no longer supports that GPU";
  // Machine code also runs on the later GPUs of its family, and under the earlier drivers of its
  // major version. PTX runs on any later GPU, but only under a driver that is as new as it.
  const int nearest = *found;
  const bool ptx = nearest / 10 != architecture / 10;
  if (ptx && driver && nvrtc.version > *driver) return "does not know that GPU";
  const bool large = std::min(nvrtc.version, driver.value_or(nvrtc.version)) >= kLargeTablesSince;
  chosen = {&nvrtc, nearest, ptx, large ? kLargeTableBytes : kSmallTableBytes};
  return "";
}

}  // namespace

void SetSearch(std::vector<std::string> packages) {
  Search& search = TheSearch();
  const std::lock_guard lock(search.mutex);
  search.packages = std::move(packages);
}

Toolchain FindToolchain(int architecture, std::optional<int> driver_version) {
  const std::string gpu = "sm_" + to_string(architecture);
  if (architecture < kOldestArchitecture) {
    throw std::runtime_error("the GPU kernels need sm_" + to_string(kOldestArchitecture) +
                             " (Volta) or newer, got " + gpu + ".");
  }
  std::optional<Toolchain> through_ptx;
  std::string findings;
  for (const std::string& name : Candidates()) {
    std::string finding;
    try {
      const Nvrtc& nvrtc = TheSearch().opened.Get(name, [&] { return Nvrtc(name); });
      Toolchain chosen = {};
      const std::string objection = Match(nvrtc, architecture, driver_version, chosen);
      if (objection.empty() && !chosen.ptx) return chosen;
      if (objection.empty() && !through_ptx) through_ptx = chosen;
      finding = "NVRTC " + VersionText(nvrtc.version) + " at " + nvrtc.path + " " + objection;
    } catch (const std::runtime_error& error) {
      finding = error.what();
    }
    findings += (findings.empty() ? "" : "; ") + finding;
  }
  if (through_ptx) return *through_ptx;
  // Any driver that is accepted runs what NVRTC 12 makes, and NVRTC 12.9 knows Volta to Blackwell.
  throw std::runtime_error(
      "there is no usable NVRTC to compile the GPU kernels for " + gpu +
      (driver_version ? " and a driver that supports CUDA " + VersionText(*driver_version) : "") +
      " (" + findings + "). Run `pip install nvidia-cuda-nvrtc-cu12`" +
      (Variable("TF_OPTIM_NVRTC") ? ", and unset TF_OPTIM_NVRTC." : "."));
}

}  // namespace tf_optim::cuda
