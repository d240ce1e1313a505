// Compiled kernels on disk. Any number of threads, processes and machines may share a folder.
#ifndef TF_OPTIM_CUDA_CACHE_H_
#define TF_OPTIM_CUDA_CACHE_H_

#include <optional>

#include "cc/cuda/nvrtc.h"

namespace tf_optim::cuda {

// TF_OPTIM_CACHE, or else tf_optim in the user's cache folder. Empty if the user has none.
std::string CacheFolder();

// `key` is everything that the binary depends on.
class CacheEntry {
 public:
  explicit CacheEntry(const std::string& key);

  // Nothing if the entry is absent or damaged.
  std::optional<Binary> Read() const;

  // False if it could not be written.
  bool Write(const Binary& binary) const;

  const std::string& path() const { return path_; }

 private:
  std::string name_;
  std::string path_;
};

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_CACHE_H_
