// Compiles the CUDA kernels ahead of their use, and describes the tools. None of it needs a GPU.
#ifndef TF_OPTIM_PYTHON_GPU_COMPILE_H_
#define TF_OPTIM_PYTHON_GPU_COMPILE_H_

#include <pybind11/stl.h>

#include "cc/cuda/cache.h"
#include "cc/cuda/launch.h"
#include "cc/cuda/precompile.h"
#include "cc/cuda/shared_library.h"
#include "cc/python/host_arrays.h"

namespace tf_optim {

inline std::vector<cuda::Program> ProgramsOfStep(const std::string& plan, const Objects& state,
                                                 const Objects& inputs, const Objects& settings) {
  return cuda::ProgramsOfStep(ParsePlan(plan), {HostArrays(state, false), HostArrays(inputs, false),
                                                HostArrays(settings, false)});
}

inline void DefineToolchain(py::module_& module) {
  using cuda::Toolchain;
  py::class_<Toolchain>(module, "Toolchain", "A copy of NVRTC, and what it is to compile for.")
      .def(py::init(&cuda::ToolchainFor), py::arg("architecture"))
      .def_property_readonly("version",
                             [](const Toolchain& t) { return cuda::VersionText(t.nvrtc->version); })
      .def_property_readonly("path", [](const Toolchain& t) { return t.nvrtc->path; })
      .def_property_readonly("known", [](const Toolchain& t) { return t.nvrtc->architectures; })
      .def_readonly("architecture", &Toolchain::architecture)
      .def_readonly("ptx", &Toolchain::ptx)
      .def_readonly("table_bytes", &Toolchain::table_bytes);
  module.def("driver_version", [] { return cuda::VersionText(cuda::GetDriver().version); });
  module.def(
      "architecture", [](int device) { return cuda::ArchitectureOf(cuda::DeviceAt(device)); },
      "90 for sm_90.", py::arg("device"));
  module.def("cache_folder", &cuda::CacheFolder);
  module.def("search_for_nvrtc", &cuda::SetSearch, "Sets Python's folders to look in.",
             py::arg("packages"));

  std::vector<std::string> packages;
  for (py::handle folder : py::module_::import("sys").attr("path")) {
    if (!py::isinstance<py::str>(folder) || py::len(folder) == 0) continue;
    packages.push_back(py::module_::import("os").attr("fsencode")(folder).cast<std::string>());
  }
  cuda::SetSearch(packages);
}

inline void DefineGpuCompile(py::module_& module) {
  using cuda::Compiled, cuda::Program;
  DefineToolchain(module);
  py::class_<Compiled>(module, "Compiled")
      .def_property_readonly("image", [](const Compiled& c) { return py::bytes(c.binary.image); })
      .def_property_readonly("log", [](const Compiled& c) { return c.binary.log; })
      .def_readonly("from_cache", &Compiled::from_cache)
      .def_readonly("path", &Compiled::path, "Empty if the cache could not be written.");
  py::class_<Program>(module, "Program", "One kernel, before it is compiled.")
      .def_property_readonly("description", &Program::Description)
      .def_property_readonly(
          "source",
          [](const Program& p) { return p.Source(kLargeTableBytes, p.ResidentBlocks()[0]); })
      .def_property_readonly("entry_bytes",
                             [](const Program& p) { return p.EntryWords() * sizeof(Word); })
      .def("compile", &cuda::Compile, py::arg("toolchain"),
           py::call_guard<py::gil_scoped_release>());
  module.def("programs", &ProgramsOfStep,
             "The specialised kernels of both calls, given NumPy arrays like the GPU's.",
             py::arg("plan"), py::arg("state"), py::arg("inputs"), py::arg("settings"));
  module.def("common_programs", &cuda::CommonPrograms,
             "The kernels that are the same for every plan.");
}

}  // namespace tf_optim

#endif  // TF_OPTIM_PYTHON_GPU_COMPILE_H_
