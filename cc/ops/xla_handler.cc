// Runs the custom call that _backends/native/xla_call.py emits. It uses XLA's C interface, which
// TensorFlow ships since 2.17, and nothing else of XLA.
#if __has_include("xla/ffi/api/c_api.h")

#include <cstring>
#include <memory>

#include "cc/cpu/run.h"
#include "xla/ffi/api/c_api.h"

#if TF_OPTIM_TENSORFLOW_MINOR < 19
#include "tensorflow/core/platform/cpu_info.h"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/threadpool.h"
#endif

#ifdef TF_OPTIM_CUDA
#include "cc/cuda/run.h"
#endif

namespace tf_optim::xla_handler {
namespace {

template <class Arguments>
Arguments Blank(size_t struct_size) {
  Arguments arguments = {};
  arguments.struct_size = struct_size;
  return arguments;
}
#define TF_OPTIM_BLANK(name) Blank<name>(name##_STRUCT_SIZE)

// Whether a call to XLA succeeded.
bool Succeeded(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  auto arguments = TF_OPTIM_BLANK(XLA_FFI_Error_Destroy_Args);
  arguments.error = error;
  api->XLA_FFI_Error_Destroy(&arguments);
  return false;
}

XLA_FFI_Error* ErrorOf(const XLA_FFI_Api* api, XLA_FFI_Error_Code code, const char* message) {
  auto arguments = TF_OPTIM_BLANK(XLA_FFI_Error_Create_Args);
  arguments.errc = code;
  arguments.message = message;
  return api->XLA_FFI_Error_Create(&arguments);
}

DType DTypeOf(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_F32:
      return DType::kFloat32;
    case XLA_FFI_DataType_F16:
      return DType::kFloat16;
    case XLA_FFI_DataType_BF16:
      return DType::kBFloat16;
    case XLA_FFI_DataType_F64:
      return DType::kFloat64;
    case XLA_FFI_DataType_U8:
      return DType::kUInt8;
    case XLA_FFI_DataType_S16:
      return DType::kInt16;
    case XLA_FFI_DataType_S64:
      return DType::kInt64;
    default:
      return DType::kOther;
  }
}

Array ArrayOf(const void* operand) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(operand);
  return {buffer.data, DTypeOf(buffer.dtype), Shape(buffer.dims, buffer.dims + buffer.rank)};
}

const void* Attribute(const XLA_FFI_Attrs& attributes, std::string_view name,
                      XLA_FFI_AttrType type) {
  for (int64_t k = 0; k < attributes.size; ++k) {
    const std::string_view found(attributes.names[k]->ptr, attributes.names[k]->len);
    if (found == name && attributes.types[k] == type) return attributes.attrs[k];
  }
  Refuse("the custom call lacks the attribute ", name);
}

std::string_view Text(const XLA_FFI_Attrs& attributes, std::string_view name) {
  const auto* text =
      static_cast<const XLA_FFI_ByteSpan*>(Attribute(attributes, name, XLA_FFI_AttrType_STRING));
  return {text->ptr, text->len};
}

int64_t Integer(const XLA_FFI_Attrs& attributes, std::string_view name) {
  const auto* scalar =
      static_cast<const XLA_FFI_Scalar*>(Attribute(attributes, name, XLA_FFI_AttrType_SCALAR));
  if (scalar->dtype != XLA_FFI_DataType_S64) Refuse("the attribute ", name, " must be an i64");
  return *static_cast<const int64_t*>(scalar->value);
}

#if TF_OPTIM_TENSORFLOW_MINOR >= 19
// Only the caller, if XLA runs this without a pool.
cpu::Threads ThreadsOf(const XLA_FFI_CallFrame& frame) {
  int64_t count = 1;
  auto query = TF_OPTIM_BLANK(XLA_FFI_ThreadPool_NumThreads_Args);
  query.ctx = frame.ctx;
  query.num_threads = &count;
  if (!Succeeded(frame.api, frame.api->XLA_FFI_ThreadPool_NumThreads(&query))) return {};
  return {static_cast<int>(count), [&frame](std::function<void()> work) {
            using Work = std::function<void()>;
            auto task = TF_OPTIM_BLANK(XLA_FFI_ThreadPool_Schedule_Args);
            task.ctx = frame.ctx;
            task.data = new Work(std::move(work));
            task.task = [](void* data) { (*std::unique_ptr<Work>(static_cast<Work*>(data)))(); };
            if (!Succeeded(frame.api, frame.api->XLA_FFI_ThreadPool_Schedule(&task))) {
              task.task(task.data);
            }
          }};
}
#else
// These versions do not say how many threads XLA has.
cpu::Threads ThreadsOf(const XLA_FFI_CallFrame&) {
  static auto* pool = new tensorflow::thread::ThreadPool(tensorflow::Env::Default(), "tf_optim",
                                                         tensorflow::port::MaxParallelism());
  return {pool->NumThreads(), [](std::function<void()> work) { pool->Schedule(std::move(work)); }};
}
#endif

void RunOnHost(const XLA_FFI_CallFrame& frame, const Job& job, void* scratch, Sums* sums) {
  cpu::Run(job, scratch, sums, ThreadsOf(frame));
}

#ifdef TF_OPTIM_CUDA
void RunOnCuda(const XLA_FFI_CallFrame& frame, const Job& job, void* scratch, Sums* sums) {
  auto query = TF_OPTIM_BLANK(XLA_FFI_Stream_Get_Args);
  query.ctx = frame.ctx;
  if (!Succeeded(frame.api, frame.api->XLA_FFI_Stream_Get(&query))) {
    throw std::runtime_error("XLA gave the step no CUDA stream");
  }
  cuda::Run(job, scratch, sums, query.stream);
}
#endif

// XLA first calls a handler only to ask for the version of the interface that it was built for.
bool AnswersQuery([[maybe_unused]] const XLA_FFI_CallFrame& frame) {
#if TF_OPTIM_TENSORFLOW_MINOR >= 18
  if (frame.extension_start && frame.extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
    metadata = Blank<XLA_FFI_Metadata>(metadata.struct_size);
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    return true;
  }
#endif
  return false;
}

using Runner = void(const XLA_FFI_CallFrame&, const Job&, void*, Sums*);

// A custom call must not fail on data: XLA has by then given it the buffers of other variables. So
// row ids are not checked here, and the kernels ignore those that are out of range.
//
// The state's results alias its operands, so writing through the operands is writing the results.
void Step(const XLA_FFI_CallFrame& frame, Runner run) {
  const int64_t state_count = Integer(frame.attrs, "state_count");
  const int64_t first_setting = frame.args.size - Integer(frame.attrs, "setting_count");
  Operands operands;
  for (int64_t k = 0; k < frame.args.size; ++k) {
    auto& list = k < state_count     ? operands.state
                 : k < first_setting ? operands.inputs
                                     : operands.settings;
    list.push_back(ArrayOf(frame.args.args[k]));
  }
  const Phase phase = Integer(frame.attrs, "apply") ? Phase::kApply : Phase::kMeasure;
  const Job job = MakeJob(ParsePlan(Text(frame.attrs, "plan")), phase, operands);
  if (frame.rets.size < 2) Refuse("the custom call needs results for the sums and for scratch");
  const Array sums = ArrayOf(frame.rets.rets[0]), scratch = ArrayOf(frame.rets.rets[1]);
  if (sums.dtype != DType::kFloat64 || sums.shape != Shape{job.id_count, kSumCount} ||
      ElementCount(scratch.shape) < job.scratch_bytes) {
    Refuse("the custom call's results are too small");
  }
  run(frame, job, scratch.data, static_cast<Sums*>(sums.data));
}

template <Runner kRun>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  try {
    if (!AnswersQuery(*frame)) Step(*frame, kRun);
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return ErrorOf(frame->api, XLA_FFI_Error_Code_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return ErrorOf(frame->api, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

bool Register(const XLA_FFI_Api* api, const char* platform, XLA_FFI_Handler* handler) {
  const auto set = [](XLA_FFI_ByteSpan& span, const char* text) {
    span.ptr = text;
    span.len = std::strlen(text);
  };
  auto arguments = TF_OPTIM_BLANK(XLA_FFI_Handler_Register_Args);
  set(arguments.name, "tf_optim_step");
  set(arguments.platform, platform);
  arguments.bundle.execute = handler;
  return Succeeded(api, api->XLA_FFI_Handler_Register(&arguments));
}

}  // namespace

// Returns whether XLA took the handlers. The caller is _backends/native/library.py.
extern "C" __attribute__((visibility("default"))) bool tf_optim_register_with_xla(
    const XLA_FFI_Api* api) {
#ifdef TF_OPTIM_CUDA
  if (!Register(api, "CUDA", Handle<RunOnCuda>)) return false;
#endif
  return Register(api, "Host", Handle<RunOnHost>);
}

}  // namespace tf_optim::xla_handler

#endif
