// Runs a job on the CPU.
#ifndef TF_OPTIM_CPU_RUN_H_
#define TF_OPTIM_CPU_RUN_H_

#include "cc/cpu/dispatch.h"
#include "cc/cpu/parallel.h"
#include "cc/host/job.h"

namespace tf_optim::cpu {

// `scratch` has job.scratch_bytes, aligned for double, and `sums` has job.id_count entries.
// A row id that is out of range is ignored. CheckRowIds reports it, where a caller can fail safely.
void Run(const Job& job, void* scratch, Sums* sums, const Threads& threads,
         const CpuKernels& kernels = KernelsFor());

}  // namespace tf_optim::cpu

#endif  // TF_OPTIM_CPU_RUN_H_
