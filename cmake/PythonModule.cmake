# tf_optim_kernels: the pybind11 module.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT pybind11_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(tf_optim_kernels NO_EXTRAS cc/python/module.cc)
target_link_libraries(tf_optim_kernels PRIVATE tf_optim_core)
set_target_properties(tf_optim_kernels PROPERTIES
  INSTALL_RPATH "$ORIGIN/tf_optim/_backends/native" LIBRARY_OUTPUT_DIRECTORY "${TF_OPTIM_OUTPUT_DIR}")
