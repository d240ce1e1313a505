// Hands the handlers of XLA's custom call to JAX, which reaches GPUs that TensorFlow cannot.
#define TF_OPTIM_TENSORFLOW_MINOR 22
#include "cc/ops/xla_handler.cc"

extern "C" {

__attribute__((visibility("default"))) XLA_FFI_Error* step_on_cpu(XLA_FFI_CallFrame* frame) {
  return tf_optim::xla_handler::Handle<tf_optim::xla_handler::RunOnHost>(frame);
}

__attribute__((visibility("default"))) XLA_FFI_Error* step_on_gpu(XLA_FFI_CallFrame* frame) {
  return tf_optim::xla_handler::Handle<tf_optim::xla_handler::RunOnCuda>(frame);
}
}
