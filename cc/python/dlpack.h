// Views any array that has a __dlpack__ method as an Array.
#ifndef TF_OPTIM_PYTHON_DLPACK_H_
#define TF_OPTIM_PYTHON_DLPACK_H_

#include <pybind11/pybind11.h>

#include <cstdint>

#include "cc/host/array.h"

namespace tf_optim::dlpack {

namespace py = ::pybind11;

enum TypeCode : uint8_t { kSigned = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4 };
constexpr int kCpu = 1;

struct ElementType {
  uint8_t code, bits;
  uint16_t lanes;
};

// What a "dltensor" capsule points to begins with these fields. DLPack's ABI fixes their layout.
struct Exported {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  ElementType dtype;
  int64_t* shape;
  int64_t* strides;  // in elements, or null for a row-major array
  uint64_t byte_offset;
};

// uint16 stands for the bits of bfloat16, as it does in host_arrays.h.
inline DType DTypeOf(ElementType type) {
  const auto is = [&](TypeCode code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kFloat, 16)) return DType::kFloat16;
  if (is(kFloat, 32)) return DType::kFloat32;
  if (is(kFloat, 64)) return DType::kFloat64;
  if (is(kBrainFloat, 16) || is(kUnsigned, 16)) return DType::kBFloat16;
  if (is(kUnsigned, 8)) return DType::kUInt8;
  if (is(kSigned, 16)) return DType::kInt16;
  return is(kSigned, 64) ? DType::kInt64 : DType::kOther;
}

inline bool IsRowMajor(const Exported& array) {
  int64_t stride = 1;
  for (int k = array.ndim - 1; k >= 0 && array.strides != nullptr; --k) {
    if (array.shape[k] != 1 && array.strides[k] != stride) return false;
    stride *= array.shape[k];
  }
  return true;
}

// Asks the producer to make the array ready for work on `stream`. The memory stays valid for as
// long as the capsule lives.
inline py::object Export(py::handle object, uintptr_t stream) {
  if (!py::hasattr(object, "__dlpack__") || !py::hasattr(object, "__dlpack_device__")) {
    Refuse("expected an array that supports DLPack, got ",
           std::string(py::str(py::type::of(object))));
  }
  const py::tuple device = object.attr("__dlpack_device__")();
  if (device[0].cast<int>() == kCpu) return object.attr("__dlpack__")();
  try {
    // DLPack calls CUDA's default stream 1.
    return object.attr("__dlpack__")(py::arg("stream") = stream == 0 ? 1 : stream);
  } catch (const py::error_already_set& error) {
    // TensorFlow takes no stream. It waits for its own instead, which serves any.
    if (!error.matches(PyExc_RuntimeError)) throw;
    return object.attr("__dlpack__")();
  }
}

// Producers refuse to put a read-only array into a capsule of this name.
inline Array ArrayIn(const py::object& capsule) {
  const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (managed == nullptr) throw py::error_already_set();
  const auto* exported = static_cast<const Exported*>(managed);
  const uintptr_t address = reinterpret_cast<uintptr_t>(exported->data) + exported->byte_offset;
  Array array = {reinterpret_cast<void*>(address), DTypeOf(exported->dtype),
                 Shape(exported->shape, exported->shape + exported->ndim)};
  if (array.dtype == DType::kOther || ElementCount(array.shape) == 0) return array;
  if (!IsRowMajor(*exported) || address % (exported->dtype.bits / 8) != 0) {
    Refuse("arrays must be C-contiguous and aligned");
  }
  return array;
}

}  // namespace tf_optim::dlpack

#endif  // TF_OPTIM_PYTHON_DLPACK_H_
