// A file is a checksum, the compiler's log, a zero byte and the image. The checksum also covers the
// file's name. A file is written under another name and then renamed, so no reader sees half of it.
#include "cc/cuda/cache.h"

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "cc/cuda/environment.h"

namespace tf_optim::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;

std::string Digest(const std::string& bytes) {
  char digits[kDigits + 1];
  std::snprintf(digits, sizeof digits, "%016zx", std::hash<std::string>{}(bytes));
  return digits;
}

}  // namespace

std::string CacheFolder() {
  if (const char* chosen = Variable("TF_OPTIM_CACHE")) return chosen;
  if (const char* caches = Variable("XDG_CACHE_HOME")) return fs::path(caches) / "tf_optim";
  if (const char* home = Variable("HOME")) return fs::path(home) / ".cache" / "tf_optim";
  return "";
}

CacheEntry::CacheEntry(const std::string& key) : name_(Digest(key) + ".kernel") {
  const std::string folder = CacheFolder();
  if (!folder.empty()) path_ = fs::path(folder) / name_;
}

std::optional<Binary> CacheEntry::Read() const {
  std::error_code ignored;
  if (!fs::is_regular_file(path_, ignored)) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(path_, std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  const size_t end_of_log = bytes.find('\0', kDigits);
  if (end_of_log == bytes.npos) return std::nullopt;
  if (bytes.substr(0, kDigits) != Digest(name_ + bytes.substr(kDigits))) return std::nullopt;
  return Binary{bytes.substr(end_of_log + 1), bytes.substr(kDigits, end_of_log - kDigits)};
}

bool CacheEntry::Write(const Binary& binary) const {
  if (path_.empty()) return false;
  std::error_code error;
  fs::create_directories(fs::path(path_).parent_path(), error);
  // Process ids repeat between containers.
  std::random_device random;
  const std::string draft = path_ + "." + std::to_string(uint64_t{random()} << 32 | random());
  const std::string body = binary.log + '\0' + binary.image;
  std::ofstream file(draft, std::ios::binary);
  file << Digest(name_ + body) << body;
  file.close();
  if (file && std::rename(draft.c_str(), path_.c_str()) == 0) return true;
  fs::remove(draft, error);
  return false;
}

}  // namespace tf_optim::cuda
