// All that differs between an op's CPU and GPU kernels.
#ifndef TF_OPTIM_OPS_DEVICES_H_
#define TF_OPTIM_OPS_DEVICES_H_

#include <cstring>

#include "cc/cpu/run.h"
#include "cc/ops/convert.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/run.h"
#include "xla/stream_executor/stream.h"
#endif

namespace tf_optim {

struct OnCpu {
  static cpu::Threads Threads(tf::OpKernelContext* context) {
    const auto* pool = context->device()->tensorflow_cpu_worker_threads();
    return {pool->num_threads,
            [pool](std::function<void()> work) { pool->workers->Schedule(std::move(work)); }};
  }

  static void Copy(tf::OpKernelContext*, void* target, const void* source, size_t bytes) {
    std::memcpy(target, source, bytes);
  }

  static void Run(tf::OpKernelContext* context, const Job& job, void* scratch, Sums* sums) {
    CheckRowIds(job);
    cpu::Run(job, scratch, sums, Threads(context));
  }
};

#ifdef TF_OPTIM_CUDA
struct OnGpu {
  static void* Stream(tf::OpKernelContext* context) {
    return context->op_device_context()->stream()->platform_specific_handle().stream;
  }

  static void Copy(tf::OpKernelContext* context, void* target, const void* source, size_t bytes) {
    cuda::Copy(target, source, bytes, Stream(context));
  }

  static void Run(tf::OpKernelContext* context, const Job& job, void* scratch, Sums* sums) {
    cuda::Run(job, scratch, sums, Stream(context));
  }
};
#endif

}  // namespace tf_optim

#endif  // TF_OPTIM_OPS_DEVICES_H_
