// Loads kernels into a stream's context, and launches them. Failures throw std::runtime_error.
//
// Note [Contexts]
// A loaded kernel belongs to one context, and so to one GPU. The context is always taken from the
// stream, never from the thread, because TensorFlow and XLA run any GPU's work on any thread. Only
// the null stream has none of its own: its caller makes one current first.
#ifndef TF_OPTIM_CUDA_LAUNCH_H_
#define TF_OPTIM_CUDA_LAUNCH_H_

#include "cc/cuda/driver.h"
#include "cc/cuda/programs.h"
#include "cc/cuda/toolchain.h"

namespace tf_optim::cuda {

constexpr int64_t kMaxBlocks = 0x7fffffff;

// 90 for sm_90.
int ArchitectureOf(int device);

// A stream, whose context is current on this thread for as long as the object lives.
class ActiveStream {
 public:
  explicit ActiveStream(void* stream);

  // The first use of a program in a process may compile it, which takes seconds.
  CUfunc_st* Load(const Program& program) const;

  // The size of the argument of a sweep's kernel.
  int TableBytes() const;

  // The driver copies as much of `argument` as the kernel declares.
  void Launch(CUfunc_st* kernel, int64_t blocks, const void* argument) const;

  void Clear(void* target, size_t bytes) const;
  void Copy(void* target, const void* source, size_t bytes) const;

 private:
  const Toolchain& GetToolchain() const;

  const Driver& driver_;
  CUstream_st* stream_;
  CUctx_st* context_;
  ScopedContext current_;
  unsigned long long context_id_ = 0;  // unlike its address, it is never used again
};

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_LAUNCH_H_
