#include "cc/cuda/quantize.h"

#include "cc/cuda/launch.h"

namespace tf_optim::cuda {

void Quantize(const QuantizeCall& call, void* handle) {
  if (call.size == 0) return;
  const ActiveStream stream(handle);
  stream.Launch(stream.Load({Program::kQuantize}), DivideUp(TileCount(call), kWarps), &call);
}

}  // namespace tf_optim::cuda
