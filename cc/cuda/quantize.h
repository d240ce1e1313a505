// Rounds an array to a simulated format on a CUDA device.
#ifndef TF_OPTIM_CUDA_QUANTIZE_H_
#define TF_OPTIM_CUDA_QUANTIZE_H_

#include "cc/host/quantize.h"

namespace tf_optim::cuda {

// Enqueues the work on `stream`, as the functions of run.h do.
void Quantize(const QuantizeCall& call, void* stream);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_QUANTIZE_H_
