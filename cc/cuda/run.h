// Runs a job on a CUDA device.
#ifndef TF_OPTIM_CUDA_RUN_H_
#define TF_OPTIM_CUDA_RUN_H_

#include "cc/host/job.h"

namespace tf_optim::cuda {

// `stream` is a CUstream or cudaStream_t; see Note [Contexts] in launch.h. All pointers are device
// memory. These throw std::runtime_error if a kernel cannot be compiled, or CUDA refuses the work.

// Compiles and loads the job's kernels, which Run would otherwise do.
void Prepare(const Job& job, void* stream);

// The other two enqueue work on the stream, and return without waiting.

// `scratch` has job.scratch_bytes, aligned for double, and `sums` has job.id_count entries.
void Run(const Job& job, void* scratch, Sums* sums, void* stream);

void Copy(void* target, const void* source, size_t bytes, void* stream);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_RUN_H_
