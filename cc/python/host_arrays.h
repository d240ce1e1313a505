// Views NumPy arrays as Arrays.
#ifndef TF_OPTIM_PYTHON_HOST_ARRAYS_H_
#define TF_OPTIM_PYTHON_HOST_ARRAYS_H_

#include <pybind11/numpy.h>

#include "cc/host/array.h"

namespace tf_optim {

namespace py = ::pybind11;

using Objects = std::vector<py::object>;

// uint16 stands for the bits of bfloat16, which NumPy itself lacks.
inline DType DTypeNamed(const std::string& name) {
  if (name == "uint16") return DType::kBFloat16;
  for (int k = 0; k < static_cast<int>(DType::kOther); ++k) {
    if (name == Describe(static_cast<DType>(k))) return static_cast<DType>(k);
  }
  return DType::kOther;
}

// The array is used where it lies, never converted, since the kernels write in place.
inline Array HostArray(py::handle object, bool written) {
  if (!py::isinstance<py::array>(object)) {
    Refuse("expected a NumPy array, got ", std::string(py::str(py::type::of(object))));
  }
  const auto array = py::reinterpret_borrow<py::array>(object);
  const bool aligned = array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  if (!(array.flags() & py::array::c_style) || !aligned) {
    Refuse("arrays must be C-contiguous and aligned");
  }
  if (written && !array.writeable()) Refuse("an array that would be written is read-only");
  return {const_cast<void*>(array.data()), DTypeNamed(py::str(array.dtype())),
          Shape(array.shape(), array.shape() + array.ndim())};
}

inline std::vector<Array> HostArrays(const Objects& objects, bool written) {
  std::vector<Array> arrays;
  for (const py::object& object : objects) arrays.push_back(HostArray(object, written));
  return arrays;
}

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_HOST_ARRAYS_H_
