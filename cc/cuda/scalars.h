// Runs a scalar program on a CUDA device.
#ifndef TF_OPTIM_CUDA_SCALARS_H_
#define TF_OPTIM_CUDA_SCALARS_H_

#include "cc/host/scalars.h"

namespace tf_optim::cuda {

// Enqueues a bound program on `stream`, as the functions of run.h do: one launch for each Passage.
void RunScalars(const ScalarProgram& program, void* scratch, void* stream);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_SCALARS_H_
