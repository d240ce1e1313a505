// Runs a kernel once, on arrays that some other Python library keeps on one GPU.
#ifndef TF_OPTIM_PYTHON_ONE_GPU_H_
#define TF_OPTIM_PYTHON_ONE_GPU_H_

#include "cc/cuda/device.h"
#include "cc/python/dlpack.h"
#include "cc/python/host_arrays.h"

namespace tf_optim {

class OneGpu {
 public:
  explicit OneGpu(uintptr_t stream) : stream_(stream) {}

  std::vector<Array> Borrow(const Objects& objects) {
    const size_t before = arrays_.size();
    for (const py::object& object : objects) {
      arrays_.push_back(dlpack::ArrayIn(capsules_.emplace_back(dlpack::Export(object, stream_))));
    }
    return {arrays_.begin() + before, arrays_.end()};
  }

  // Calls enqueue(context, stream), in the context of the arrays, of which there must be some.
  template <class Enqueue>
  void Run(Enqueue&& enqueue) const {
    const std::optional<int> device = cuda::DeviceOf(arrays_.at(0).data);
    for (const Array& array : arrays_) {
      if (!device || cuda::DeviceOf(array.data) != device) Refuse("all arrays must be on one GPU");
    }
    const py::gil_scoped_release release;
    CUctx_st* context = cuda::PrimaryContext(*device);
    cuda::CheckStream(reinterpret_cast<void*>(stream_), context);
    const cuda::ScopedContext current(context);
    enqueue(context, reinterpret_cast<void*>(stream_));
  }

 private:
  uintptr_t stream_;
  Objects capsules_;
  std::vector<Array> arrays_;
};

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_ONE_GPU_H_
